"""Builds the programs, and knows which of them are up to date."""

import importlib.util
import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from machine import CORES, ROOT, Machine
from process import Deadline, run
from results import Outcome, Result, Results, digest, write_whole

SOURCE_FOLDERS = ("cmake", "include", "tests", "examples", "bench", ".cache/packages")
FILE_API = ".cmake/api/v1"
SETTINGS = ("CXX", "CUDACXX", "CUDAHOSTCXX", "NCCL_ROOT", "CUBLAS_ROOT")


def sources() -> list[Path]:
    paths = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    files = (path for path in paths if path.is_file() and path.suffix not in (".md", ".py", ".pyc"))
    return [ROOT / "CMakeLists.txt", *sorted(files)]


def wheel_hints() -> list[str]:
    """NCCL and cuBLAS may be there only as the wheels that PyTorch brings."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(folder) for folder in wheels.submodule_search_locations or ()] if wheels else []
    return [
        f"-D{variable}={header.parents[1]}"
        for variable, name in (("NCCL_ROOT", "nccl.h"), ("CUBLAS_ROOT", "cublas_v2.h"))
        for folder in folders
        for header in folder.glob(f"*/include/{name}")
        if variable not in os.environ
    ]


def quick_suites() -> list[str]:
    """The suites compile far longer than they run. The other programs test optimised kernels."""
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    is_offered = nvcc and "--Ofast-compile" in subprocess.check_output([nvcc, "--help"], text=True)
    return ["-DSHARDLIB_GPU_SUITE_FLAGS=-Ofc=max"] if is_offered else []


def configure_command(machine: Machine) -> list[object]:
    is_new = not (machine.folder / "CMakeCache.txt").exists()
    architectures = ";".join(f"{each}-real" for each in sorted(set(machine.capabilities)))
    return [
        *("cmake", "-S", ROOT, "-B", machine.folder, "-DSHARDLIB_BUILD_GPU_TESTS=ON"),
        *(("-G", "Ninja") if is_new and shutil.which("ninja") else ()),
        f"-DCMAKE_CUDA_ARCHITECTURES={architectures}",
        *quick_suites(),
        *wheel_hints(),
    ]


def targets_in(folder: Path) -> set[str]:
    (reply,) = (folder / FILE_API).glob("reply/codemodel-v2-*.json")
    return {each["name"] for each in json.loads(reply.read_text())["configurations"][0]["targets"]}


def target_of(program: Path) -> str:
    return program.stem.removeprefix("lib") if program.suffix == ".so" else program.name


def build_command(folder: Path, programs: Sequence[Path]) -> list[object]:
    keep_going = ("-k", "0") if (folder / "build.ninja").exists() else ("-k",)
    targets = [target_of(program) for program in programs]
    return [
        "cmake",
        "--build",
        folder,
        "--parallel",
        CORES,
        "--target",
        *targets,
        "--",
        *keep_going,
    ]


class Builder:
    """Each program is a step, build/NAME. A rehearsal takes the programs that tests/run built."""

    def __init__(self, machine: Machine, results: Results, deadline: Deadline) -> None:
        self._machine = machine
        self._results = results
        self._deadline = deadline
        self._inputs = digest([*machine.capabilities, *map(os.environ.get, SETTINGS)], sources())
        # It is not kept, so that the next command tries again.
        self._configuration = Result(Outcome.PENDING)

    def result_of(self, program: Path) -> Result:
        if self._machine.is_double:
            if program.exists():
                return Result(Outcome.PASSED, "from tests/run")
            return Result(Outcome.FAILED, f"{program} is missing. Run tests/run first.")
        kept = self._results.get(f"build/{program.name}", self._inputs)
        if kept.outcome is Outcome.PASSED and not program.exists():
            kept = Result(Outcome.PENDING)
        if kept.outcome is Outcome.PENDING and self._configuration.outcome is Outcome.FAILED:
            return replace(self._configuration, note="CMake could not configure")
        return kept

    def build(self, programs: Sequence[Path]) -> None:
        """All at once. One that fails, or is cut short, does not hold back the others."""
        folder = self._machine.folder
        if self._configuration.outcome is Outcome.PENDING:
            write_whole(folder / FILE_API / "query/codemodel-v2", "")
            self._configuration = run(configure_command(self._machine), self._deadline)
        if self._configuration.outcome is not Outcome.PASSED:
            return
        # One unknown target would stop the whole build.
        targets = targets_in(folder)
        known = [program for program in programs if target_of(program) in targets]
        left_out = Result(Outcome.FAILED, "CMake left it out", output=self._configuration.output)
        made = self._make(known) if known else {}
        for program in programs:
            self._results.put(f"build/{program.name}", self._inputs, made.get(program, left_out))

    def _make(self, programs: Sequence[Path]) -> dict[Path, Result]:
        # Then one that exists afterwards is up to date, however the build ended.
        for program in programs:
            program.unlink(missing_ok=True)
        build = run(build_command(self._machine.folder, programs), self._deadline)
        present = Result(Outcome.PASSED, seconds=build.seconds)
        absent = build
        if build.outcome is not Outcome.PENDING:
            absent = replace(build, outcome=Outcome.FAILED, note="the build did not make it")
        return {p: present if os.access(p, os.X_OK) else absent for p in programs}
