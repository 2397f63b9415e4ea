"""What `fully_shard` changes in a module, apart from its parameters. Its copies are plain."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardlib.errors import UsageError
from shardlib.torch._drift import drift_watch_of
from shardlib.torch._job import Job, Pause, is_in_backward
from shardlib.torch._override import Override
from shardlib.torch._shortcuts import InComputeDtype, LookUp, Project, can_take_shortcuts
from shardlib.torch._tensor import ShardedParameter, StandIn
from shardlib.torch._weights import BankedWeights, Weights


class Parameters(dict[str, Any]):
    """A module's `_parameters`. It keeps the nodes through which their gradients are diverted."""

    nodes: Sequence[Any]

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(dict.items(self))

    def copy(self) -> "Parameters":
        other = type(self)(dict.items(self))
        other.nodes = self.nodes
        return other


class ParametersInComputeDtype(Parameters):
    """Within forward and backward it gives them in `param_dtype`, and elsewhere as they are."""

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        weights = weights_of(parameter)
        if (
            weights is None
            or weights.compute_dtype == weights.dtype
            or not weights.job.is_computing
        ):
            return parameter
        if not can_take_shortcuts():
            return parameter.to(weights.compute_dtype)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        key = (parameter._link, parameter.requires_grad, modes)
        made = weights.job.stand_ins if weights.job.depth > 0 else {}
        if key not in made:
            made[key] = InComputeDtype.apply(parameter, weights)
        return made[key]

    def __setitem__(self, name: str, parameter: Any) -> None:
        """`functional_call` puts back what it has taken out."""
        super().__setitem__(
            name, parameter.parameter if isinstance(parameter, StandIn) else parameter
        )

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def values(self) -> Any:
        return [self[name] for name in self]


def weights_of(parameter: Any) -> Weights | None:
    values = parameter.sharded_values if type(parameter) is ShardedParameter else None
    return values if isinstance(values, Weights) else None


@contextlib.contextmanager
def _computing(job: Job, pause: Pause) -> Iterator[None]:
    """The outermost call ends only when no other rank's needs this rank any more."""
    job.settle()
    job.is_stepping = False  # a step that raised has left it set
    job.depth += 1
    try:
        yield
    finally:
        job.depth -= 1
        if job.depth == 0:
            job.stand_ins.clear()
    if job.depth == 0 and not is_in_backward():
        drift_watch_of(job).after_use()
        job.pause(pause)


def _in_dtype(argument: Any, dtype: torch.dtype) -> Any:
    """Lists and dictionaries are left, since a module may add to the caller's."""
    if isinstance(argument, torch.Tensor):
        return argument.to(dtype) if argument.is_floating_point() else argument
    return (
        tuple(_in_dtype(each, dtype) for each in argument) if type(argument) is tuple else argument
    )


def _call(
    job: Job,
    dtype: torch.dtype | None,
    converts_all: bool,
    _module: nn.Module,
    call: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if dtype is not None and converts_all:
        args = _in_dtype(args, dtype)
        kwargs = {name: _in_dtype(argument, dtype) for name, argument in kwargs.items()}
    elif dtype is not None:  # the rest may be in fp32 on purpose, as a router's weights are
        args = (*_in_dtype(args[:1], dtype), *args[1:])
    if job.depth > 0:
        return call(*args, **kwargs)
    drift_watch_of(job).before_forward((args, kwargs))
    with _computing(job, Pause.FORWARD):
        return call(*args, **kwargs)


def _generate(job: Job, _module: nn.Module, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _computing(job, Pause.GENERATE):
        return generate(*args, **kwargs)


def _call_root(root: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        require_all_sharded(root)
    return call(*args, **kwargs)


def _embed(module: nn.Embedding, forward: Any, /, input: torch.Tensor) -> Any:
    parameter = dict.get(module._parameters, "weight")
    weights = weights_of(parameter)
    has_options = module.scale_grad_by_freq or module.max_norm is not None
    if weights is None or has_options or not can_take_shortcuts():
        return forward(input)
    padding = -1 if module.padding_idx is None else module.padding_idx
    return LookUp.apply(parameter, weights, input, padding)


def _project(
    is_transposed: bool, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    weight: Any = dict.get(module._parameters, "weight")
    bias: Any = dict.get(module._parameters, "bias", False)
    weights = weights_of(weight)
    inputs: Any = args[0] if len(args) == 1 and not kwargs else None
    if not (
        type(inputs) is torch.Tensor
        and isinstance(weights, BankedWeights)
        and (bias is None or (weights_of(bias) and bias.dtype == weight.dtype))
        and weight.requires_grad
        and torch.is_grad_enabled()
        and (inputs.dtype, inputs.layout) == (weights.compute_dtype, torch.strided)
        and inputs.numel() > 0
        and weight.dim() == 2
        and can_take_shortcuts()
        and not torch.is_autocast_enabled(inputs.device.type)
    ):
        return forward(*args, **kwargs)
    rows = Project.apply(weight, bias, inputs.reshape(-1, inputs.shape[-1]), is_transposed)
    return rows.view(*inputs.shape[:-1], rows.shape[1])


# By the function that a module's class has as its `forward`.
_SHORTCUTS: dict[str, Callable[..., Any]] = {
    "torch.nn.modules.sparse.Embedding.forward": _embed,
    "torch.nn.modules.linear.Linear.forward": functools.partial(_project, False),
    "transformers.pytorch_utils.Conv1D.forward": functools.partial(_project, True),
}


def _shortcut_for(forward: Any) -> Callable[..., Any] | None:
    """A forward that the script has replaced or wrapped has none."""
    if not inspect.ismethod(forward) or hasattr(forward, "__wrapped__"):
        return None
    return _SHORTCUTS.get(f"{forward.__module__}.{getattr(forward, '__qualname__', '')}")


def _forward(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (shortcut := _shortcut_for(forward)) is None:  # its class has changed since
        return forward(*args, **kwargs)
    return shortcut(module, forward, *args, **kwargs)


def require_all_sharded(root: nn.Module) -> None:
    for prefix, module in root.named_modules():
        for name, parameter in dict.items(module._parameters):
            if type(parameter) is nn.Parameter and parameter.requires_grad:
                path = f"{prefix}.{name}".lstrip(".")
                raise UsageError(
                    f"'{path}' came after fully_shard, so each rank would train its own. "
                    "Call fully_shard once the model is complete."
                )


def adapt(
    job: Job,
    root: nn.Module,
    units: Sequence[nn.Module],
    nodes: Sequence[Any],
    param_dtype: torch.dtype | None,
) -> None:
    entries = {root, *units}
    for module in root.modules():
        owned = [w for w in map(weights_of, module._parameters.values()) if w is not None]
        converts = any(weights.compute_dtype != weights.dtype for weights in owned)
        if owned:
            kept = (ParametersInComputeDtype if converts else Parameters)(module._parameters)
            kept.nodes = nodes
            module._parameters = kept
        if module in entries or converts:
            converts_all = module in entries or type(module).__module__.startswith("torch.nn.")
            Override(module, "_call_impl", functools.partial(_call, job, param_dtype, converts_all))
        if callable(getattr(type(module), "generate", None)):
            Override(module, "generate", functools.partial(_generate, job))
        if _shortcut_for(module.forward) is not None:
            Override(module, "forward", _forward)
        if isinstance(module, nn.RNNBase):  # it would move the weights into one buffer for cuDNN
            Override(module, "flatten_parameters", lambda _module, _flatten: None)
    # Scripts also call this directly.
    Override(root, "forward", functools.partial(_call, job, param_dtype, True))
    Override(root, "forward", _call_root)
