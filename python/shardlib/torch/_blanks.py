"""Buffers that were made on the meta device, where a write is lost and a read may be garbage."""

import copy
from typing import Any

import torch
from torch import nn

from shardlib.errors import UsageError
from shardlib.torch._job import Job, start
from shardlib.torch._published import pretrained_models
from shardlib.torch._tensor import Sharded, wrap
from shardlib.torch._values import Cut, Run, Values


class Blank(Values):
    """It refuses to be read. Once all of it is written, a plain tensor takes its place."""

    def __init__(self, job: Job, name: str, like: torch.Tensor) -> None:
        runs = tuple(Run(0, like.numel(), rank == 0) for rank in range(job.size))
        local = torch.empty(like.numel(), dtype=like.dtype, device=job.device)
        super().__init__(job, f"'{name}'", Cut(like.shape, runs, runs[job.rank]), local)
        self.is_filled = False
        # Each dictionary that has it, with its key.
        self.places: list[tuple[dict[str, Any], str]] = []

    @property
    def local(self) -> torch.Tensor:
        if not self.is_filled:
            raise UsageError(
                f"{self.name} was made on the meta device, and has no values yet. If the state "
                "dict has it, load that. Else assign it, or fill it with copy_, after fully_shard."
            )
        return self._local

    def edit(self, how: str, overwrites: bool = False) -> torch.Tensor:
        if overwrites and not self.is_filled:
            self.is_filled = True
            with torch.inference_mode(False):
                plain = self._local.view(self.cut.shape).detach()
            for holder, key in self.places:
                if _blank_of(holder.get(key)) is self:
                    holder[key] = plain
        return self.local


def replace_meta_buffers(job: Job, model: nn.Module) -> None:
    """At a meeting. Plain attributes that are tensors count as buffers."""
    made: dict[torch.Tensor, tuple[Blank, Sharded]] = {}
    for prefix, module in model.named_modules():
        for holder in module._buffers, vars(module):
            for key, tensor in holder.items():
                if type(tensor) is not torch.Tensor or not tensor.is_meta:
                    continue
                if tensor not in made:
                    blank = Blank(job, f"{prefix}.{key}".lstrip("."), tensor)
                    made[tensor] = blank, wrap(blank)
                blank, holder[key] = made[tensor]
                blank.places.append((holder, key))
    for pretrained in pretrained_models(model).values() if made else ():
        _compute_buffers(job, pretrained)


def to_empty(module: nn.Module, _method: Any, *, device: Any, recurse: bool = True) -> nn.Module:
    """What is sharded has its memory, and still knows whether it has values."""
    job = start(None if device is None else torch.device(device))
    with torch.no_grad():
        for each in module.modules() if recurse else [module]:
            if any(t.is_meta for t in (*each.parameters(False), *each.buffers(False))):
                each._apply(
                    lambda t: torch.empty_like(t, device=job.device) if t.is_meta else t, False
                )
    return module


def _blank_of(tensor: Any) -> Blank | None:
    values = tensor.sharded_values if isinstance(tensor, Sharded) else None
    return values if isinstance(values, Blank) else None


def _compute_buffers(job: Job, model: Any) -> None:
    """Fills those that no file has, as from_pretrained does: by the model's own initialisation.

    That runs on a copy whose other tensors are on the meta device, so it can reach nothing else.
    """
    wanted = {name: b for name, b in model.named_non_persistent_buffers() if _blank_of(b)}
    if not wanted:
        return
    stand_ins: dict[int, Any] = {}
    for module in model.modules():
        for each in (
            *module._parameters.values(),
            *module._buffers.values(),
            *vars(module).values(),
        ):
            if isinstance(each, torch.Tensor):
                stand_ins[id(each)] = torch.empty(each.shape, dtype=each.dtype, device="meta")
                stand_ins[id(each)]._is_hf_initialized = True
    twin = copy.deepcopy(model, stand_ins | {id(buffer): buffer for buffer in wanted.values()})
    with torch.device("cpu"):  # the script may still be making tensors on the meta device
        twin.initialize_weights()
    for name, buffer in wanted.items():
        if (assigned := twin.get_buffer(name)) is not buffer and not assigned.is_meta:
            buffer.copy_(assigned)
        if buffer.sharded_values.is_filled:
            job.broadcast(buffer.sharded_values.local)
