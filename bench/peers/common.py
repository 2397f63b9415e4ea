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

DEVICE = torch.device(os.environ["PEER_DEVICE"])
RANKS = int(os.environ["WORLD_SIZE"])
WIDTH, VOCABULARY = (4, 64) if os.environ["PEER_SIZE"] == "small" else (768, 50257)
LAYERS = 12
ROOT: list[Shape] = [(VOCABULARY, WIDTH), (1024, WIDTH), (WIDTH,), (WIDTH,)]
NORM: list[Shape] = [(WIDTH,), (WIDTH,)]


def linear(inputs: int, outputs: int) -> list[Shape]:
    return [(inputs, outputs), (outputs,)]


ATTENTION = linear(WIDTH, 3 * WIDTH) + linear(WIDTH, WIDTH)
PERCEPTRON = linear(WIDTH, 4 * WIDTH) + linear(4 * WIDTH, WIDTH)
BLOCK = NORM + ATTENTION + NORM + PERCEPTRON


def largest(value: float) -> float:
    values = torch.tensor([value], dtype=torch.float64, device=DEVICE)
    dist.all_reduce(values, op=dist.ReduceOp.MAX)
    return float(values.item())


def wait_for_device() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def barrier() -> None:
    """A rank that is alone would pay for NCCL's barrier, and gain nothing."""
    if RANKS > 1:
        dist.barrier()


def median_ms(work: Callable[[], object], runs: int, warmups: int = 1) -> float:
    """The slowest rank's median, each run timed from a barrier."""
    if DEVICE.type == "cuda":  # Its clock takes a while to rise. step_cuda.cu has the same counts.
        runs, warmups = 50, 20
    seconds = []
    for _ in range(warmups + runs):
        wait_for_device()
        barrier()
        start = time.perf_counter()
        work()
        wait_for_device()
        seconds.append(time.perf_counter() - start)
    return largest(1e3 * statistics.median(seconds[warmups:]))


def peak_mib() -> float:
    """Peak resident memory. PyTorch frees and allocates within a step, so its end would flatter."""
    status = Path("/proc/self/status").read_text().split()
    return largest(int(status[status.index("VmHWM:") + 1]) / 1024)


def run(measure: Callable[[], Mapping[str, object]]) -> None:
    torch.set_num_threads(1)
    store = f"file://{os.environ['STORE_FILE']}"
    rank = int(os.environ["RANK"])
    if DEVICE.type == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, store, rank=rank, world_size=RANKS)
    figures = measure()
    if rank == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()
