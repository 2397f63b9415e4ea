"""Where the steps run: on this host's GPUs, or on the test double of one."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CORES = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))
SUITES = (
    "comm",
    "tensor",
    "fsdp",
    "parallel",
    "optim",
    "checkpoint",
    "embedding",
    "train",
    "interop",
)


@dataclass(frozen=True)
class Machine:
    description: str
    # It holds the results between commands.
    folder: Path
    # By role, in the order of their first use.
    programs: dict[str, Path]
    # Each GPU's compute capability, as in "90". The double has none.
    capabilities: tuple[str, ...] = ()

    @property
    def is_double(self) -> bool:
        return not self.capabilities


def find_gpus() -> Machine | None:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.check_output(query, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    gpus = [line.rsplit(", ", 2) for line in listing.splitlines() if line.count(", ") >= 2]
    if not gpus:
        return None
    build = ROOT / "build/gpu"
    return Machine(
        "; ".join(f"{name}, driver {driver}" for name, driver, _ in gpus),
        build,
        {
            **{suite: build / f"tests/gpu/{suite}_gpu_test" for suite in SUITES},
            "mixed": build / "tests/gpu/mixed_test",
            "trainer": build / "examples/train_gpt_cuda",
            "llama_trainer": build / "examples/train_llama_cuda",
            # It computes on the CPU, and unlike train_gpt it needs no oneDNN.
            "cpu_trainer": build / "tests/train_gpt_double",
            "bandwidth": build / "tests/gpu/bandwidth",
            "step": build / "tests/gpu/step_cuda",
            "c_library": build / "examples/libshardlib_c_cuda.so",
        },
        tuple(capability.replace(".", "") for *_, capability in gpus),
    )


def the_double() -> Machine:
    build = ROOT / "build"
    return Machine(
        "**Not a GPU.** This is a rehearsal on the CPU, against the test double of CUDA. "
        "Its times mean nothing",
        build / "rehearsal",
        {
            **{suite: build / f"tests/{suite}_double_test" for suite in SUITES},
            "trainer": build / "tests/train_gpt_double",
            "llama_trainer": build / "tests/train_llama_double",
            "cpu_trainer": build / "examples/train_gpt",
            "bandwidth": build / "tests/bandwidth_double",
            "step": build / "tests/step_cuda_double",
        },
    )
