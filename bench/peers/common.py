"""What the PyTorch peers share. Each runs under launch.py, and rank 0 prints one line of JSON."""

import json
import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

Shape = tuple[int, ...]

WIDTH = 768
VOCABULARY = 50257
LAYERS = 12
ROOT: list[Shape] = [(VOCABULARY, WIDTH), (1024, WIDTH), (WIDTH,), (WIDTH,)]
NORM: list[Shape] = [(WIDTH,), (WIDTH,)]


def linear(inputs: int, outputs: int) -> list[Shape]:
    return [(inputs, outputs), (outputs,)]


ATTENTION = linear(WIDTH, 3 * WIDTH) + linear(WIDTH, WIDTH)
PERCEPTRON = linear(WIDTH, 4 * WIDTH) + linear(4 * WIDTH, WIDTH)
BLOCK = NORM + ATTENTION + NORM + PERCEPTRON


def largest(value: float) -> float:
    values = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(values, op=dist.ReduceOp.MAX)
    return float(values.item())


def median_ms(work: Callable[[], object], runs: int, warmups: int = 1) -> float:
    """The slowest rank's median, each run timed from a barrier."""
    seconds = []
    for _ in range(warmups + runs):
        dist.barrier()
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return largest(1e3 * statistics.median(seconds[warmups:]))


def peak_mib() -> float:
    """Peak resident memory. PyTorch frees and allocates within a step, so its end would flatter."""
    status = Path("/proc/self/status").read_text().split()
    return largest(int(status[status.index("VmHWM:") + 1]) / 1024)


def run(measure: Callable[[], Mapping[str, object]]) -> None:
    torch.set_num_threads(1)
    store = f"file://{os.environ['STORE_FILE']}"
    dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=2)
    figures = measure()
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()
