"""Changes one module's methods, and leaves its class and its copies as they were."""

import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardlib.errors import UsageError


class Override:
    """Takes the place of one module's method, and calls `around(module, method, *arguments)`."""

    def __init__(self, module: nn.Module, name: str, around: Callable[..., Any]) -> None:
        self._module, self._name, self._around = module, name, around
        # The module's own attribute. Without one, the method is that of its class at the time.
        self.replaced = vars(module).get(name)
        functools.update_wrapper(self, getattr(module, name), updated=())
        if not isinstance(vars(module), _Attributes):
            _Attributes.give_to(module)
        vars(module)[name] = self

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        _require_own_attributes(module)
        method = self.replaced or getattr(type(module), self._name).__get__(module)
        return self._around(module, method, *args, **kwargs)

    # torch.compile would else trace this package along with the model.
    __call__ = torch._disable_dynamo(_call)
    # `Module.compile` takes only what has code.
    __code__ = __call__.__code__

    def __reduce__(self) -> Any:
        """For a script that has kept the method, as a wrapper of `forward` does."""
        if self.replaced is not None:
            return functools.partial, (self.replaced,)
        return functools.partial, (getattr(type(self._module), self._name), self._module)


class _Attributes(dict[str, Any]):
    """A module's `__dict__`. Whatever lists or copies it finds no overrides.

    They are bound to the module, so a clone that had them would run the original. Python looks
    attributes up without these methods.
    """

    # The count of references to it at which it was last known to serve only one class.
    checked_references: int

    @classmethod
    def give_to(cls, module: nn.Module) -> None:
        object.__setattr__(module, "__dict__", cls(vars(module)))
        module.__dict__.checked_references = _count_references(module)

    def copy(self) -> dict[str, Any]:
        plain = {}
        for name, attribute in dict.items(self):
            kept = attribute
            while isinstance(kept, Override):
                kept = kept.replaced
            if kept is not None or attribute is None:
                plain[name] = kept
        return plain

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _count_references(module: nn.Module) -> int:
    return sys.getrefcount(vars(module))


def _require_own_attributes(module: nn.Module) -> None:
    """After `other.__dict__ = module.__dict__`, an override cannot tell which of them is called."""
    count, attributes = _count_references(module), vars(module)
    if not isinstance(attributes, _Attributes):
        return
    for other in gc.get_referrers(attributes) if count > attributes.checked_references else ():
        if type(other) is not type(module) and getattr(other, "__dict__", None) is attributes:
            raise UsageError(
                f"a {type(other).__name__} has the very `__dict__` of a sharded "
                f"{type(module).__name__}, and would run that. Give it `__dict__.copy()`."
            )
    attributes.checked_references = count
