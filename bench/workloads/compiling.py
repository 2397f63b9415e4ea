"""The workload that times the compiler."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from runner import Figures, Runner, output_of
from table import Row, digits

ROOT = Path(__file__).resolve().parents[2]


def build(_runner: Runner) -> tuple[list[Row], Figures]:
    def seconds(source: Path, *flags: str) -> float:
        command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O2", f"-I{ROOT}/include", *flags]
        began = time.perf_counter()
        output_of([*command, "-c", source, "-o/dev/null"])
        return time.perf_counter() - began

    rows: list[Row] = [("seconds at -O2", "header-only", "compiled mode")]
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as folder:
        umbrella = Path(folder, "umbrella.cpp")
        umbrella.write_text("#include <shardlib/shardlib.hpp>\n")
        for source in ROOT / "examples" / "minimal.cpp", umbrella:
            plain, compiled = (
                statistics.median(seconds(source, *flags) for _ in range(3))
                for flags in ([], ["-DSHARDLIB_COMPILED"])
            )
            rows.append((source.stem, digits(plain), digits(compiled)))
            figures |= {f"{source.stem}_s": plain, f"{source.stem}_compiled_s": compiled}
    library = seconds(ROOT / "include/shardlib/implementation/all.cpp", "-DSHARDLIB_COMPILED")
    rows.append(("implementation, once", "", digits(library)))
    return rows, figures | {"implementation_s": library}
