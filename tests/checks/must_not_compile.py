"""must_not_compile.py BUILD: reads the first error of each case of wrong_policies.cpp."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().with_name("wrong_policies.cpp")


def compiler_and_flags(build: Path) -> list[str]:
    entries = json.loads((build / "compile_commands.json").read_text())
    words = next(shlex.split(e["command"]) for e in entries if e["file"].endswith(SOURCE.name))
    return words[: words.index("-o")]


def main() -> None:
    command = compiler_and_flags(Path(sys.argv[1]))
    cases = re.findall(r"CASE == (\d+) +// (.*)", SOURCE.read_text())
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        header = shutil.copy(SOURCE.with_suffix(".hpp"), folder)
        subprocess.run([*command, "-xc++-header", header, "-o", f"{header}.gch"], check=True)
        command += ["-include", header, "-fsyntax-only", "-Wfatal-errors", SOURCE]
        subprocess.run(command, check=True)
        for number, words in cases:
            done = subprocess.run([*command, f"-DCASE={number}"], capture_output=True, text=True)
            first = next((line for line in done.stderr.splitlines() if "error: " in line), "none")
            if words not in first:
                faults.append(f"case {number} should say: {words}\nIts first error is: {first}")
    sys.exit("\n".join(faults) if faults or not cases else 0)


if __name__ == "__main__":
    main()
