"""headers.py FLAG...: checks that each header compiles alone, in both modes.

Each header is made a submodule of one clang module. With local visibility, a submodule sees only
what it includes, just as a file of its own would, yet the compiler reads each header only once.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[1] / "include"
MODES: tuple[list[str], ...] = [], ["-DSHARDLIB_COMPILED"]
AS_MODULE = ["-fmodules", "-fno-implicit-module-maps", "-fmodule-name=headers", "-xc++"]
AS_MODULE += ["-Xclang", "-emit-module", "-Xclang", "-fmodules-local-submodule-visibility"]


def module_map() -> str:
    names = sorted(str(path.relative_to(INCLUDE)) for path in INCLUDE.rglob("*.hpp"))
    submodules = [
        f'  module "{name}" {{ header "{INCLUDE / name}" export * }}\n'
        for name in names
        if not name.startswith("shardlib/implementation")
    ]
    return f"module headers {{\n{''.join(submodules)}}}\n"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "module.modulemap")
        source.write_text(module_map())
        command = ["clang++-19", *sys.argv[1:], f"-I{INCLUDE}", *AS_MODULE, "-c", str(source)]
        failures = [subprocess.call([*command, *mode, "-o", os.devnull]) for mode in MODES]
    sys.exit(any(failures))


if __name__ == "__main__":
    main()
