"""headers.py FLAG...: checks that each header compiles alone, in both modes.

Each header is made a submodule of one clang module. With local visibility, a submodule sees only
what it includes, just as a file of its own would, yet the compiler reads each header only once.
The standard library's headers are submodules too, or each of ours would read them anew.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CLANG = "clang++-19"
INCLUDE = Path(__file__).resolve().parents[1] / "include"
MODES: tuple[list[str], ...] = [], ["-DSHARDLIB_COMPILED"]
AS_MODULE = ["-fmodules", "-fno-implicit-module-maps", "-fmodule-name=headers", "-xc++"]
AS_MODULE += ["-Xclang", "-emit-module", "-Xclang", "-fmodules-local-submodule-visibility"]


def standard_headers() -> list[Path]:
    """Those that the library includes."""
    listing = subprocess.check_output([CLANG, "-xc++", "-M", "-"], input=b"#include <version>")
    (version,) = re.findall(r"\S+/version\b", listing.decode())
    text = "".join(path.read_text() for path in INCLUDE.rglob("*.[hi]pp"))
    names = {*re.findall(r"^#include <(\w+)>", text, re.MULTILINE)}
    return sorted(Path(version).with_name(name) for name in names)


def submodule(header: Path, attribute: str = "") -> str:
    return f'  module "{header}" {attribute} {{ header "{header}" export * }}\n'


def module_map() -> str:
    submodules = [submodule(header, "[system]") for header in standard_headers()]
    submodules += [
        submodule(header)
        for header in sorted(INCLUDE.rglob("*.hpp"))
        if not str(header.relative_to(INCLUDE)).startswith("shardlib/implementation")
    ]
    return f"module headers {{\n{''.join(submodules)}}}\n"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "module.modulemap")
        source.write_text(module_map())
        command = [CLANG, *sys.argv[1:], f"-I{INCLUDE}", *AS_MODULE, "-c", str(source)]
        failures = [subprocess.call([*command, *mode, "-o", os.devnull]) for mode in MODES]
    sys.exit(any(failures))


if __name__ == "__main__":
    main()
