"""What `fully_shard` refuses, before it changes anything."""

import functools
from collections.abc import Iterable, Iterator
from itertools import pairwise

import torch
from torch import nn

from shardlib.errors import UsageError
from shardlib.torch._bank import STRATEGIES
from shardlib.torch._model import require_trainable
from shardlib.torch._tensor import Sharded

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_REPLICATING = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def check_options(strategy: str, **dtypes: torch.dtype | None) -> None:
    if strategy not in STRATEGIES:
        raise UsageError(f"there is no strategy {strategy!r}. Use one of {', '.join(STRATEGIES)}.")
    for option, dtype in dtypes.items():
        if dtype is not None and dtype not in _DTYPES:
            raise UsageError(f"{option} is {dtype!r}. Use one of {', '.join(map(str, _DTYPES))}.")


def names_of(model: nn.Module, modules: Iterable[nn.Module], option: str) -> tuple[str, ...]:
    """In the model's order. The model itself has no name, and is left out."""
    names = {module: name for name, module in model.named_modules()}
    given = (
        [modules] if isinstance(modules, str) or not isinstance(modules, Iterable) else [*modules]
    )
    for module in given:
        if not isinstance(module, nn.Module) or module not in names:
            raise UsageError(
                f"{option} has a {type(module).__name__} that is not a module of the model. "
                f"List modules, as in {option}=model.layers."
            )
    chosen = set(given)
    return tuple(name for module, name in names.items() if name and module in chosen)


def check_model(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        _check_parameter(f"'{name}'", parameter)
    for name, module in model.named_modules():
        if isinstance(module, _REPLICATING):
            raise UsageError(
                f"fully_shard takes the place of {type(module).__name__}. Remove that."
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise UsageError(f"'{name}' is TorchScript. Shard the module that it was made from.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise UsageError(
                f"'{name}' has a max_norm, so each rank would edit other rows. Remove it, and call "
                "weight.renorm_(2, 0, max_norm) under torch.no_grad() after each step."
            )
    _check_apart(model)


@functools.cache
def watch_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_check_wrapper)


def _check_wrapper(outer: nn.Module, _name: str, inner: nn.Module | None) -> None:
    if not isinstance(outer, _REPLICATING) or inner is None:
        return
    if any(isinstance(parameter, Sharded) for parameter in inner.parameters()):
        raise UsageError(
            f"fully_shard takes the place of {type(outer).__name__}. Remove that, or what adds it: "
            "accelerate's prepare and transformers' Trainer do on several ranks."
        )


def _check_parameter(name: str, parameter: nn.Parameter) -> None:
    if isinstance(parameter, Sharded):
        raise UsageError(
            f"{name} is sharded already. Call fully_shard once, on the whole model, and name its "
            "blocks in units=[...]."
        )
    if nn.parameter.is_lazy(parameter):
        raise UsageError(f"{name} has no shape yet. Run the model once before fully_shard.")
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        raise UsageError(
            f"{name} is a {type(parameter).__name__} with the layout {parameter.layout}, which "
            "cannot be cut into runs. Make it a plain nn.Parameter, or a buffer."
        )
    if parameter.requires_grad:
        require_trainable(name, parameter.dtype)


def _tensors_of(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()
    for prefix, module in model.named_modules():
        for name, attribute in vars(module).items():
            # `spectral_norm` keeps such an alias, and replaces it before each forward.
            if type(attribute) is torch.Tensor and f"{name}_orig" not in module._parameters:
                yield f"{prefix}.{name}".lstrip("."), attribute


def _check_apart(model: nn.Module) -> None:
    """Sharding would give two tensors in one memory each its own."""
    spans = []
    for name, tensor in _tensors_of(model):
        if tensor.layout == torch.strided and tensor.numel() > 0 and not tensor.is_meta:
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            first = tensor.data_ptr()
            spans.append((first, first + last * tensor.itemsize, name, tensor))
    spans.sort(key=lambda span: span[:3])
    for (_, last, name, tensor), (first, _, other_name, other) in pairwise(spans):
        if first <= last and nn.Parameter in (type(tensor), type(other)):
            raise UsageError(
                f"'{name}' and '{other_name}' are two tensors in one memory, which sharding would "
                "part. Use one nn.Parameter for both, and take any view of it in forward."
            )
