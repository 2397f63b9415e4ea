"""What `fully_shard` changes in a module, apart from its parameters. Its copies are plain."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardlib.errors import UsageError
from shardlib.torch._job import Job, Pause, is_in_backward
from shardlib.torch._shortcuts import InComputeDtype, LookUp, Project, is_plain_autograd
from shardlib.torch._tensor import ShardedParameter
from shardlib.torch._weights import BankedWeights, Weights


class Override:
    """Takes the place of one module's method, and calls `around(module, method, *arguments)`."""

    def __init__(self, module: nn.Module, name: str, around: Callable[..., Any]) -> None:
        self._module, self._around = module, around
        self._method = getattr(module, name)
        self._unbound = None if name in vars(module) else getattr(type(module), name)
        functools.update_wrapper(self, self._method, updated=())
        setattr(module, name, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._module, self._method, *args, **kwargs)

    # `Module.compile` takes only what has code.
    __code__ = __call__.__code__

    def __reduce__(self) -> Any:
        return functools.partial, (
            (self._method,) if self._unbound is None else (self._unbound, self._module)
        )


class Parameters(dict[str, Any]):
    """A module's `_parameters`. It keeps the nodes through which their gradients are diverted."""

    nodes: Sequence[Any]

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(dict.items(self))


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
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        key = (parameter._link, parameter.requires_grad, modes)
        made = weights.job.stand_ins if weights.job.depth > 0 else {}
        if key not in made:
            made[key] = InComputeDtype.apply(parameter, weights)
        return made[key]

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
    is_entry: bool,
    _module: nn.Module,
    call: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if dtype is not None and (is_entry or job.depth == 0):
        args = _in_dtype(args, dtype)
        kwargs = {name: _in_dtype(argument, dtype) for name, argument in kwargs.items()}
    elif dtype is not None:  # the rest may be in fp32 on purpose, as a router's weights are
        args = (*_in_dtype(args[:1], dtype), *args[1:])
    if job.depth > 0:
        return call(*args, **kwargs)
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
    if weights is None or module.scale_grad_by_freq or module.max_norm is not None:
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
        and is_plain_autograd(inputs)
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


def _shortcut_for(module: nn.Module) -> Callable[..., Any] | None:
    """A forward that the script has replaced or wrapped has none."""
    forward = type(module).forward
    if (
        "forward" in vars(module)
        or not inspect.isfunction(forward)
        or hasattr(forward, "__wrapped__")
    ):
        return None
    return _SHORTCUTS.get(f"{forward.__module__}.{forward.__qualname__}")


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
            Override(
                module, "_call_impl", functools.partial(_call, job, param_dtype, module in entries)
            )
        if callable(getattr(type(module), "generate", None)):
            Override(module, "generate", functools.partial(_generate, job))
        if (shortcut := _shortcut_for(module)) is not None:
            Override(module, "forward", shortcut)
    Override(root, "_call_impl", _call_root)
