"""report.py OUT_DIR: the work of tests/run-gpu. A failure ends only its own step."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "gpu"
PROGRAMS = BUILD / "tests" / "gpu"
TRAINER = BUILD / "examples" / "train_gpt_cuda"
DEADLINE = time.monotonic() + 470
# Most of a test's time is the start of CUDA and NCCL, so several run at once.
WORKERS = max(1, min(6, (os.cpu_count() or 1) // 3))

Command = list[object]


@dataclass
class Step:
    name: str
    outcome: str
    seconds: float = 0
    output: str = ""


def run(name: str, command: Command, limit: float = 150) -> Step:
    began = time.monotonic()
    limit = min(limit, DEADLINE - began)
    if limit < 1:
        return Step(name, "FAILED: no time was left")
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
            outcome = f"FAILED: status {process.returncode}" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            outcome = f"FAILED: stopped after {limit:.0f} s"
        except OSError as error:
            outcome = f"FAILED: {error}"
        log.seek(0)
        step = Step(name, outcome, time.monotonic() - began, log.read()[-8000:])
    print(f"{step.outcome}: {name}", flush=True)
    return step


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


def build() -> list[Step]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    gpus = run("GPUs", [*query])
    kinds = {line.rpartition(" ")[2].replace(".", "") for line in gpus.output.splitlines()}
    architectures = ";".join(f"{kind}-real" for kind in sorted(kinds))
    options = ["-DSHARDLIB_BUILD_GPU_TESTS=ON", f"-DCMAKE_CUDA_ARCHITECTURES={architectures}"]
    has_ninja = shutil.which("ninja") is not None
    generator = ["-G", "Ninja" if has_ninja else "Unix Makefiles"]
    keep_going = ["-k", "0"] if has_ninja else ["-k"]
    configure = ["cmake", "-S", ROOT, "-B", BUILD, *generator, *options, *wheel_hints()]
    make = ["cmake", "--build", BUILD, "--parallel", os.cpu_count(), "--target", "gpu_tests"]
    return [
        gpus,
        run("configure", configure),
        run("build", [*make, TRAINER.name, "--", *keep_going], limit=400),
    ]


def test_cases(program: Path) -> list[tuple[str, Command]]:
    try:
        listing = subprocess.check_output([program, "--list-test-cases"], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return [(program.name, [program])]
    names = [line for line in listing.splitlines() if not line.startswith(("[doctest]", "==="))]
    return [
        (f"{program.name}: {name}", [program, f"--first={i}", f"--last={i}"])
        for i, name in enumerate(names, 1)
    ]


def checks(gpus: Step) -> list[Step]:
    sharing = ["--share-gpu"] if len(gpus.output.splitlines()) < 2 else []
    small = ["--text", ROOT / "README.md", "--layers", 2, "--heads", 3, "--width", 48, "--steps", 3]
    briefly = [TRAINER, *small, "--param-dtype", "bfloat16", "--sample-tokens", 2]
    comparison = [sys.executable, ROOT / "tests/examples/compare_with_pytorch.py", TRAINER]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    has_torch = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))
    optional = [
        ("the trainer follows PyTorch", [*comparison, "--max-ranks=2", *sharing], has_torch),
        ("compute-sanitizer", [*sanitizer, *briefly], shutil.which(sanitizer[0])),
    ]
    work: list[tuple[str, Command]] = [
        *((name, command) for name, command, is_possible in optional if is_possible),
        ("the trainer on two ranks", [*briefly, "--ranks", 2, *sharing]),
        ("g++ and nvcc in one program", [BUILD / "tests" / "gpu" / "mixed_test"]),
        *test_cases(PROGRAMS / "transport_gpu_test"),
        *test_cases(PROGRAMS / "model_gpu_test"),
    ]
    with ThreadPoolExecutor(WORKERS) as pool:
        steps = list(pool.map(lambda item: run(*item), work))
    return steps + [Step(name, "skipped: not installed") for name, _, can in optional if not can]


def main() -> None:
    report = Path(sys.argv[1]) / "report.md"
    report.parent.mkdir(parents=True, exist_ok=True)
    steps = build()
    steps += [run("bandwidth", [PROGRAMS / "bandwidth"]), *checks(steps[0])]
    failures = [step for step in steps if step.outcome.startswith("FAILED")]
    lines = [f"# {len(failures)} of {len(steps)} steps failed", "", "| step | outcome | seconds |"]
    lines += ["|---|---|---|", *(f"| {s.name} | {s.outcome} | {s.seconds:.0f} |" for s in steps)]
    for step in steps:
        if step in failures or step.name in ("GPUs", "bandwidth"):
            lines += ["", f"## {step.name}", "", "```", step.output.rstrip(), "```"]
    report.write_text("\n".join(lines) + "\n")
    print(f"{len(failures)} of {len(steps)} steps failed. See {report}")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
