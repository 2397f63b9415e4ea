"""headers.py JOBS COMPILER...: checks that each header compiles alone, in both modes.

If a header includes another, putting that other first adds nothing to what it sees. So one file
checks a whole chain of headers, each of which includes the one before it. That needs includes to
have no cycle, which tests/checks/layers.py checks.
"""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[1] / "include"
CONDITIONAL = re.compile(r"#if.*?#endif", re.DOTALL)


@cache
def included_by(header: str, with_bodies: bool) -> frozenset[str]:
    path = INCLUDE / header
    files = [path, path.with_suffix(".ipp")] if with_bodies else [path]
    text = "".join(CONDITIONAL.sub("", file.read_text()) for file in files if file.exists())
    direct = {*re.findall(r"#include <(shardlib/.*\.hpp)>", text)} - {header}
    return frozenset(direct).union(*(included_by(name, with_bodies) for name in direct))


def chains(headers: set[str], with_bodies: bool) -> list[list[str]]:
    """Longest first, which leaves few for the short ones."""
    inside = {header: included_by(header, with_bodies) for header in headers}
    left, found = set(headers), []
    while left:
        longest: dict[str, list[str]] = {}
        for header in sorted(left, key=lambda name: (len(inside[name]), name)):
            inner = [longest[name] for name in sorted(inside[header] & left)]
            longest[header] = [*max(inner, key=len, default=[]), header]
        found.append(max(longest.values(), key=len))
        left -= set(found[-1])
    return found


def compiles(chain: list[str], flags: list[str]) -> bool:
    text = "".join(f"#include <{header}>\n" for header in chain)
    command = [*sys.argv[2:], *flags, f"-I{INCLUDE}", "-fsyntax-only", "-xc++", "-"]
    return subprocess.run(command, input=text, text=True, check=False).returncode == 0


def main() -> None:
    names = {str(path.relative_to(INCLUDE)) for path in INCLUDE.rglob("*.hpp")}
    headers = {name for name in names if not name.startswith("shardlib/implementation")}
    # A header with no .ipp only sees more in header-only mode, so the other mode settles it.
    with_ipp = {name for name in headers if (INCLUDE / name).with_suffix(".ipp").exists()}
    work: list[tuple[list[str], list[str]]] = [(chain, []) for chain in chains(with_ipp, True)]
    work += [(chain, ["-DSHARDLIB_COMPILED"]) for chain in chains(headers, False)]
    with ThreadPoolExecutor(int(sys.argv[1])) as pool:
        results = list(pool.map(lambda each: compiles(*each), work))
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
