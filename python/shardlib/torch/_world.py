"""What a script needs to know of the ranks, under any launcher."""

import numbers

import torch

from shardlib.errors import UsageError
from shardlib.torch._job import start


def init(device: torch.device | str | None = None) -> torch.device:
    """Connects the ranks, and returns this one's device: by default a GPU, if PyTorch has one.

    Every function of the package connects if it must, so only a script that has to choose the
    device, or to know it, needs this.
    """
    return start(None if device is None else torch.device(device)).device


def rank() -> int:
    return start().rank


def world_size() -> int:
    return start().size


def barrier() -> None:
    """Waits for all ranks. Meanwhile this one serves any that uses a sharded model alone."""
    job = start()
    job.settle()
    job.meet("slt.barrier()")


def mean(value: torch.Tensor | float) -> torch.Tensor:
    """The mean over the ranks, such as of their losses, outside autograd. Every rank calls it."""
    job = start()
    if not isinstance(value, torch.Tensor | numbers.Real):
        raise UsageError(
            f"slt.mean cannot take a {type(value).__name__}. Give a tensor or a number."
        )
    given = torch.as_tensor(value).detach()
    total = given.to(job.device, torch.float64, copy=True).contiguous()
    job.meet("slt.mean()", f"the shape {tuple(total.shape)}", "Give the same on every rank.")
    job.all_reduce(total)
    dtype = torch.promote_types(given.dtype, torch.float32)
    return (total / job.size).to(given.device, dtype)
