"""What is run, with the most telling first."""

import importlib.util
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from compare_losses import VARIANTS
from machine import CORES, ROOT, SUITES, Machine

HERE = Path(__file__).resolve().parent
# See tests/support/cuda/rank_limit.hpp.
RANK_LIMIT = "SHARDLIB_TEST_MAX_RANKS"


@dataclass(frozen=True)
class Check:
    """One step, or one for each case of a doctest program."""

    name: str
    # A change to any `Path` in it, or in `reads`, makes the result stale.
    command: tuple[object, ...]
    reads: tuple[Path, ...] = ()
    has_cases: bool = False
    # It takes only the cases that this other check has not settled.
    follows: str = ""
    # Why it cannot run here.
    obstacle: str = ""
    # Whether the report shows its output even if it passes.
    has_figures: bool = False

    def files(self) -> list[Path]:
        return [word for word in (*self.command, *self.reads) if isinstance(word, Path)]


@dataclass(frozen=True)
class Stage:
    name: str
    checks: list[Check]
    at_once: int
    # The seconds after which a step has failed. It must fit in a command, or would never end.
    limit: float


def missing_modules(*names: str) -> str:
    missing = [name for name in names if importlib.util.find_spec(name) is None]
    return f"{sys.executable} lacks {' and '.join(missing)}" if missing else ""


def script(path: Path, *arguments: object) -> tuple[object, ...]:
    return (sys.executable, "-B", path, *arguments)


def against_cpu(name: str, machine: Machine, variant: str, *flags: object) -> Check:
    trainers = machine.programs["cpu_trainer"], machine.programs["trainer"]
    return Check(
        name, script(HERE / "compare_losses.py", *trainers, variant, *flags), has_figures=True
    )


def against_pytorch(name: str, machine: Machine, *flags: object) -> Check:
    folder = ROOT / "tests/examples"
    trainers = machine.programs["trainer"], machine.programs["llama_trainer"]
    return Check(
        name,
        script(folder / "compare_with_pytorch.py", *trainers, *flags),
        reads=tuple(
            folder / f"{name}.py"
            for name in ("compared_models", "llama_meshes", "pytorch_reference")
        ),
        obstacle=missing_modules("torch", "transformers"),
        has_figures=True,
    )


def one_rank(machine: Machine) -> Stage:
    checks = [
        Check(
            f"one-rank/{suite}",
            ("env", f"{RANK_LIMIT}=1", machine.programs[suite]),
            has_cases=True,
        )
        for suite in SUITES
    ]
    if machine.is_double:
        checks.append(Check("one-rank/mixed", (), obstacle="it needs nvcc"))
    else:
        checks.append(Check("one-rank/mixed", (machine.programs["mixed"],)))
    # Most of a case's time is the start of CUDA and NCCL, and a lone rank never spins.
    return Stage("one-rank", checks, at_once=min(4, CORES), limit=150)


def trainer(machine: Machine) -> Stage:
    checks = [against_cpu(f"trainer/{variant}", machine, variant) for variant in VARIANTS]
    checks.append(against_pytorch("trainer/pytorch", machine, "--max-ranks=1"))
    return Stage("trainer", checks, at_once=min(4, CORES), limit=240)


def speed(machine: Machine) -> Stage:
    bandwidth = (machine.programs["bandwidth"], *((15,) if machine.is_double else ()))
    rehearsal = ("--rehearse",) if machine.is_double else ()
    checks = [
        Check("speed/bandwidth", bandwidth, has_figures=True),
        Check(
            "speed/pytorch",
            script(HERE / "compare_speed.py", machine.programs["step"], *rehearsal),
            reads=tuple(sorted((ROOT / "bench/peers").glob("*.py"))),
            obstacle=missing_modules("torch"),
            has_figures=True,
        ),
    ]
    return Stage("speed", checks, at_once=1, limit=240)


def sanitizer(machine: Machine) -> Stage:
    command = (
        *("compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"),
        *(machine.programs["trainer"], "--text", ROOT / "README.md", "--param-dtype", "bfloat16"),
        *("--layers", 2, "--heads", 3, "--width", 48, "--steps", 3, "--sample-tokens", 2),
    )
    obstacle = "" if shutil.which("compute-sanitizer") else "compute-sanitizer is not installed"
    check = Check(
        "sanitizer/trainer", command, obstacle="it needs a GPU" if machine.is_double else obstacle
    )
    return Stage("sanitizer", [check], at_once=1, limit=150)


def several_ranks(machine: Machine, at_once: int) -> Stage:
    sharing = ("--share-gpu",) if len(machine.capabilities) < 2 else ()
    checks = [
        against_cpu("ranks/gpt/float32", machine, "float32", "--ranks=2", *sharing),
        *(
            Check(
                f"ranks/{suite}",
                ("env", "-u", RANK_LIMIT, machine.programs[suite]),
                has_cases=True,
                follows=f"one-rank/{suite}",
            )
            for suite in SUITES
        ),
        against_pytorch("ranks/pytorch", machine, "--max-ranks=2", *sharing),
    ]
    return Stage("ranks", checks, at_once, limit=300)


def lack_of_pytorch_on_cuda() -> str:
    if missing := missing_modules("torch", "transformers"):
        return missing
    probe = "import torch; raise SystemExit(not torch.cuda.is_available())"
    has_gpu = subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0
    return "" if has_gpu else f"the PyTorch of {sys.executable} finds no GPU"


def package(machine: Machine) -> Stage:
    """Each file of the Python package's tests, on as many of their ranks as there are GPUs."""
    folder = ROOT / "tests/python"
    files = [file for file in sorted(folder.glob("*_test.py")) if file.stem != "install_test"]
    library = machine.folder / "examples/libshardlib_c_cuda.so"
    sources = (*sorted(folder.glob("*.py")), *sorted((ROOT / "python").rglob("*.py")))
    settings = (
        "SHARDLIB_TEST_DEVICE=cuda",
        f"SHARDLIB_C_LIBRARY={library}",
        f"SHARDLIB_PYTHON={sys.executable}",
    )
    obstacle = "it needs a GPU" if machine.is_double else lack_of_pytorch_on_cuda()

    def check(file: Path) -> Check:
        name = file.stem.removesuffix("_test")
        lack_of_peft = missing_modules("peft") if "peft" in file.read_text() else ""
        command = ("env", *settings, folder / "run", name)
        return Check(
            f"package/{name}", command, (library, *sources), obstacle=obstacle or lack_of_peft
        )

    return Stage("package", list(map(check, files)), at_once=min(2, CORES), limit=400)


def stages(machine: Machine, sharing: int) -> list[Stage]:
    return [
        one_rank(machine),
        trainer(machine),
        speed(machine),
        package(machine),
        sanitizer(machine),
        several_ranks(machine, sharing),
    ]
