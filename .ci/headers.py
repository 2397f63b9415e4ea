"""headers.py JOBS COMPILER...: checks that each header of the library compiles alone.

If a header includes another, putting that other first adds nothing to what it sees. So one file
checks a whole chain of headers, each of which includes the one before it.
"""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[1] / "include"


@cache
def included_by(header: str) -> frozenset[str]:
    text = re.sub(r"#if.*?#endif", "", (INCLUDE / header).read_text(), flags=re.DOTALL)
    direct = re.findall(r"#include <(shardlib/.*\.hpp)>", text)
    return frozenset(direct).union(*map(included_by, direct))


def chains() -> list[list[str]]:
    """Longest first, which leaves few for the short ones."""
    left = {str(path.relative_to(INCLUDE)) for path in INCLUDE.rglob("*.hpp")}
    found = []
    while left:
        longest: dict[str, list[str]] = {}
        for header in sorted(left, key=lambda name: (len(included_by(name)), name)):
            inner = [longest[name] for name in sorted(included_by(header) & left)]
            longest[header] = [*max(inner, key=len, default=[]), header]
        found.append(max(longest.values(), key=len))
        left -= set(found[-1])
    return found


def compiles(chain: list[str]) -> bool:
    text = "".join(f"#include <{header}>\n" for header in chain)
    command = [*sys.argv[2:], f"-I{INCLUDE}", "-fsyntax-only", "-xc++", "-"]
    return subprocess.run(command, input=text, text=True, check=False).returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(int(sys.argv[1])) as pool:
        results = list(pool.map(compiles, chains()))
    sys.exit(0 if results and all(results) else 1)
