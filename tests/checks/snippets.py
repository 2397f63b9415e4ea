"""Checks that each block of code in the manual is part of an example that is built and run."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SUFFIXES = {".c", ".cpp", ".cu", ".hpp", ".py"}


def squeezed(code: str) -> str:
    return " ".join(code.split())


def main() -> None:
    sources = [
        squeezed(path.read_text())
        for path in (ROOT / "examples").rglob("*.*")
        if path.suffix in SUFFIXES
    ]
    blocks = [
        (page.name, block)
        for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
        for block in re.findall(r"```(?:c|cpp|python)\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    faults = [
        f"{page} shows code that is in no file of examples/:\n{block}"
        for page, block in blocks
        if not any(squeezed(block) in source for source in sources)
    ]
    sys.exit("\n".join(faults) if faults or not blocks else 0)


if __name__ == "__main__":
    main()
