"""Runs any `torch.optim` optimizer on the shards, through PyTorch's hooks around every step."""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as optimizer_module
from torch.utils import _foreach_utils

from shardlib.errors import UsageError
from shardlib.torch._connect import require_same_ranks
from shardlib.torch._drift import drift_watch_of
from shardlib.torch._job import Job, started
from shardlib.torch._modules import require_all_sharded, weights_of
from shardlib.torch._table_gradient import ShardedRows
from shardlib.torch._tensor import Sharded, ShardedParameter, wrap
from shardlib.torch._values import Values
from shardlib.torch._weights import BankedWeights, Weights

_roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def watch_optimizers(root: nn.Module) -> None:
    _roots.add(root)
    _add_hooks()


@functools.cache
def _add_hooks() -> None:
    optimizer_module.register_optimizer_step_pre_hook(_before_step)
    optimizer_module.register_optimizer_step_post_hook(_after_step)
    # PyTorch uses its operations on lists only for the types that it has been told of.
    optimizer_module._foreach_supported_types += [Sharded, ShardedParameter, ShardedRows]
    _foreach_utils._foreach_supported_types += [Sharded, ShardedParameter, ShardedRows]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def shard_state(optimizer: torch.optim.Optimizer) -> None:
    """Cuts state like its parameter, if it was made or loaded whole, or the cut has changed."""
    for parameter in parameters_of(optimizer):
        if not isinstance(parameter, Sharded) or parameter.dim() == 0:
            continue
        values, state = parameter.sharded_values, optimizer.state.get(parameter, {})
        for key, kept in state.items():
            if not isinstance(kept, torch.Tensor) or kept.shape != parameter.shape:
                continue
            if isinstance(kept, Sharded):
                cut = kept.sharded_values.cut
                if kept.is_entire and (cut is values.cut or cut == values.cut):
                    continue
                kept = kept.full_tensor()
            run = values.cut.part_of(kept.to_dense()).to(parameter.device, copy=True)
            state[key] = wrap(Values(values.job, f"'{key}' of {values.name}", values.cut, run))


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    job, parameters = started(), parameters_of(optimizer)
    if job is None or not any(isinstance(p, Sharded) for p in parameters):
        for root in _roots:
            if not set(parameters).isdisjoint(root.parameters()):
                require_all_sharded(root)
        if job is not None and _roots:
            drift_watch_of(job).before_step(parameters)
        return None
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError(
            "LBFGS searches along each rank's own loss, so ranks would take different steps. "
            "Use an optimizer that needs only the gradients."
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        _require_tables(optimizer)
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        _begin_step(job, optimizer)
        return None

    def evaluate(*arguments: Any, **options: Any) -> Any:
        job.is_stepping = False
        loss = closure(*arguments, **options)
        _begin_step(job, optimizer)
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": evaluate}
    return (args[0], evaluate, *args[2:]), kwargs


def _require_tables(optimizer: torch.optim.Optimizer) -> None:
    for weights in map(weights_of, parameters_of(optimizer)):
        if isinstance(weights, BankedWeights):
            raise UsageError(
                f"SparseAdam needs to know which rows of {weights.name} have a gradient, which "
                "only a table keeps. Give its module to fully_shard in tables=[...]."
            )


def _after_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if (job := started()) is None:
        return
    job.is_stepping = False
    for parameter in parameters_of(optimizer):
        weights = weights_of(parameter)
        for kept in optimizer.state.get(parameter, {}).values():
            if weights is not None and isinstance(kept, Sharded):
                kept.sharded_values.make_known()
                weights.model.stepped_state.add(kept.sharded_values)


def _begin_step(job: Job, optimizer: torch.optim.Optimizer) -> None:
    job.is_stepping = False
    require_same_ranks(job.size)
    job.settle()
    parameters = parameters_of(optimizer)
    job.meet(
        "optimizer.step()",
        "\n".join(_describe(optimizer)),
        "Each rank updates its own shards, so all need the same. Give a scheduler that follows "
        "the loss slt.mean(loss).",
    )
    models: dict[Any, list[Any]] = {}
    for parameter in parameters:
        if (weights := weights_of(parameter)) is not None:
            _require_no_twin(weights)
            models.setdefault(weights.model, []).append(parameter)
        elif parameter.grad is not None:
            raise UsageError(
                f"the optimizer has a parameter of shape {tuple(parameter.shape)} that is not "
                "sharded, so each rank would train its own. Make it a part of the model before "
                "fully_shard, or call fully_shard on its module too."
            )
    with torch.no_grad():
        for model, own in models.items():
            model.adopt_gradients(own)
            model.require_same_edits()
        shard_state(optimizer)
    job.is_stepping = True


def _require_no_twin(weights: Weights) -> None:
    """An exchange of two parameters' data passes, since it parts them again."""
    link = weights.link()
    if link is not None and (twin := link.twin()) is not None and twin.values.model is not None:
        raise UsageError(
            f"`.data =` cannot tie {weights.name} to {twin.values.name}, since both are sharded. "
            "Tie them before fully_shard, or for a copy write `.data.copy_(...)`."
        )


def _plain(setting: Any) -> Any:
    return setting.item() if isinstance(setting, torch.Tensor) else setting


def _describe(optimizer: torch.optim.Optimizer) -> list[str]:
    lines = [f"a {type(optimizer).__name__}"]
    for number, group in enumerate(optimizer.param_groups):
        lines += [
            f"{key}={_plain(setting)} in group {number}"
            for key, setting in group.items()
            if isinstance(setting, int | float | tuple)
            or (isinstance(setting, torch.Tensor) and setting.numel() == 1)
        ]
        lines += [
            f"{'no' if parameter.grad is None else 'a'} gradient for "
            + (parameter.sharded_values.name if isinstance(parameter, Sharded) else "a parameter")
            for parameter in group["params"]
        ]
    return lines
