"""The global generators of PyTorch, Python and NumPy, which decide dropout and often the data."""

import importlib
import random
import sys
from typing import Any

import torch

from shardlib.torch._job import Job, digest
from shardlib.torch._notes import Kind, read_rows
from shardlib.torch._store import Files

NOTE = Kind.RANDOM.note("generators")


def random_state(job: Job) -> dict[str, Any]:
    state = {"cpu": bytes(torch.get_rng_state().tolist()), "python": random.getstate()}
    if job.device.type == "cuda":
        state["cuda"] = bytes(torch.cuda.get_rng_state(job.device).tolist())
    if "numpy" in sys.modules:
        kind, words, *rest = importlib.import_module("numpy.random").get_state()
        state["numpy"] = (kind, words.tolist(), *rest)
    return state


def read_random_state(job: Job, files: Files) -> dict[str, Any]:
    """At a meeting. A new rank follows rank 0 in each generator that they have seeded alike."""
    saved_ranks = files.shapes[NOTE][0]
    row = job.rank if job.rank < saved_ranks else 0
    (saved,) = read_rows(job, files, NOTE, range(row, row + 1))
    marks = {name: f"{name}:{digest(repr(own))}" for name, own in random_state(job).items()}
    first = job.all_gather_texts(" ".join(marks.values()))[0].split()
    return {
        name: saved[name]
        for name, mark in marks.items()
        if name in saved and (job.rank < saved_ranks or mark in first)
    }


def set_random_state(job: Job, state: dict[str, Any]) -> None:
    for name, saved in state.items():
        if name == "python":
            random.setstate(saved)
        elif name == "numpy":
            importlib.import_module("numpy.random").set_state(saved)
        elif name == "cuda":
            torch.cuda.set_rng_state(_as_tensor(saved), job.device)
        else:
            torch.set_rng_state(_as_tensor(saved))


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
