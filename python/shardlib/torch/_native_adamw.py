"""Reads the state of the library's own AdamW, which C and C++ programs save, as PyTorch's."""

from collections.abc import Mapping
from typing import Any

import torch

from shardlib.torch._job import Job
from shardlib.torch._optimizer_state import OptimizerState
from shardlib.torch._step import parameters_of
from shardlib.torch._store import Files, new_state

_COUNT = "adamw.updates"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def suits(own: OptimizerState, files: Files) -> bool:
    return (
        _COUNT in files.shapes
        and isinstance(own.optimizer, torch.optim.AdamW)
        and not any(group["amsgrad"] for group in own.optimizer.param_groups)
    )


def note_of(job: Job, own: OptimizerState, files: Files) -> dict[str, Any]:
    """At a meeting: what `slt.save` would have noted. The settings are the script's own."""
    small: dict[str, Any] = {own.names[p][0]: {} for p in parameters_of(own.optimizer)}
    tensors: dict[str, Any] = {name: {} for name in small}
    stored_as: dict[tuple[str, str], str] = {}
    first_name = {name: names[0] for names in own.names.values() for name in names}
    for stored, count in _counts(job, files).items():
        if count > 0:
            name = first_name.get(stored, stored)
            dtype = own.by_name[name].dtype if name in own.by_name else torch.float32
            small[name], tensors[name] = {"step": count.float()}, dict.fromkeys(_MOMENTS, dtype)
            stored_as |= {(name, moment): f"{stored}.{moment}" for moment in _MOMENTS}
    return {
        "type": type(own.optimizer).__name__,
        "groups": [{"params": [], **_rate_of(g, files)} for g in own.optimizer.param_groups],
        "small": small,
        "tensors": tensors,
        "stored as": stored_as,
        "zero gradients": [],
        "rest": {"state": {}},
    }


def trained(own: OptimizerState, files: Files) -> dict[torch.Tensor, bool]:
    """What `set_frozen` had chosen."""
    return {
        parameter: text == "false"
        for parameter, names in own.names.items()
        for name in names
        if (text := files.values.get(f"adamw.optional.frozen.{name}"))
    }


def _counts(job: Job, files: Files) -> dict[str, torch.Tensor]:
    names = [name for name in files.shapes if name.startswith(f"{_COUNT}.")]
    counts = torch.zeros(len(names), dtype=torch.int64, device="cpu").unbind()
    with new_state(job) as state:
        for name, count in zip(names, counts, strict=True):
            state.add([name], count)
        state.load(files, {name: name for name in names})
    return {n.removeprefix(f"{_COUNT}."): count for n, count in zip(names, counts, strict=True)}


def _rate_of(group: Mapping[str, Any], files: Files) -> dict[str, float]:
    """The value has each group's first rate, and then the one that `set_rates` gave it."""
    rates = [*map(float, files.values.get("adamw.optional.rates", "").split())]
    became = dict(zip(rates[::2], rates[1::2], strict=False))
    first = float(group.get("initial_lr", group["lr"]))
    if first in became:
        return {"lr": became[first]}
    return {"lr": first * rates[1] / rates[0]} if rates and rates[0] else {}
