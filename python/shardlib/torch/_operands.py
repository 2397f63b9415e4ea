"""One call of an operation, and its tensors."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from shardlib.torch._job import Job
from shardlib.torch._tensor import Sharded


class _Signature(NamedTuple):
    names: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    # For an operation that returns what it has written.
    returns_written: bool


@functools.cache
def _signature_of(operation: Any) -> _Signature:
    def is_written(part: Any) -> bool:
        return part.alias_info is not None and part.alias_info.is_write

    schema = operation._schema
    return _Signature(
        tuple(argument.name for argument in schema.arguments),
        {argument.name: argument.default_value for argument in schema.arguments},
        tuple(argument.name for argument in schema.arguments if is_written(argument)),
        any(map(is_written, schema.returns)),
    )


def tensors_in(arguments: Iterable[Any], kind: type = torch.Tensor) -> list[Any]:
    found = []
    for argument in arguments:
        if isinstance(argument, kind):
            found.append(argument)
        elif isinstance(argument, list | tuple):
            found += [each for each in argument if isinstance(each, kind)]
    return found


def replaced(argument: Any, plain_of: Callable[[Sharded], torch.Tensor]) -> Any:
    if isinstance(argument, Sharded):
        return plain_of(argument)
    if isinstance(argument, list | tuple):
        return [plain_of(each) if isinstance(each, Sharded) else each for each in argument]
    return argument


class Call:
    def __init__(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operation = operation
        self.args = args
        self.kwargs = kwargs
        self.signature = _signature_of(operation)
        self.sharded: list[Sharded] = tensors_in((*args, *kwargs.values()), Sharded)

    @property
    def job(self) -> Job:
        return self.sharded[0].sharded_values.job

    @property
    def named(self) -> dict[str, Any]:
        """The arguments that were given."""
        return dict(zip(self.signature.names, self.args, strict=False)) | self.kwargs

    @property
    def written(self) -> list[torch.Tensor]:
        return tensors_in(map(self.get, self.signature.written))

    def get(self, name: str) -> Any:
        return self.named.get(name, self.signature.defaults.get(name))

    def run(self, plain_of: Callable[[Sharded], torch.Tensor]) -> Any:
        args = [replaced(argument, plain_of) for argument in self.args]
        kwargs = {name: replaced(argument, plain_of) for name, argument in self.kwargs.items()}
        return self.returned(self.operation(*args, **kwargs))

    def run_named(self, named: dict[str, Any]) -> Any:
        """With other arguments in the places of `named`."""
        args = [named[name] for name in self.signature.names[: len(self.args)]]
        return self.operation(*args, **{name: named[name] for name in self.kwargs})

    def returned(self, result: Any) -> Any:
        """An operation in place returns the caller's own tensors."""
        if not self.signature.returns_written:
            return result
        written = self.written
        return tuple(written) if isinstance(result, tuple) else written[0]
