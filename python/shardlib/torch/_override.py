"""Changes one module's methods, and leaves its class and its copies as they were."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class Override:
    """Takes the place of one module's method, and calls `around(module, method, *arguments)`."""

    def __init__(self, module: nn.Module, name: str, around: Callable[..., Any]) -> None:
        self._module, self._name, self._around = module, name, around
        # The module's own attribute. Without one, the method is that of its class at the time.
        self.replaced = vars(module).get(name)
        functools.update_wrapper(self, getattr(module, name), updated=())
        vars(module)[name] = self
        if "__getstate__" not in vars(module):
            Override(module, "__getstate__", _state_without_overrides)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        method = self.replaced or getattr(type(module), self._name).__get__(module)
        return self._around(module, method, *args, **kwargs)

    # torch.compile would else trace this package along with the model.
    __call__ = torch._disable_dynamo(_call)
    # `Module.compile` takes only what has code.
    __code__ = __call__.__code__

    def __reduce__(self) -> Any:
        """For a module that copies its attributes by itself, as a parametrized one does."""
        if self.replaced is not None:
            return functools.partial, (self.replaced,)
        return functools.partial, (getattr(type(self._module), self._name), self._module)


def _state_without_overrides(_module: nn.Module, get_state: Any) -> Any:
    state = get_state()
    if not isinstance(state, dict):
        return state
    plain = {}
    for name, attribute in state.items():
        kept = attribute
        while isinstance(kept, Override):
            kept = kept.replaced
        if kept is not None or attribute is None:
            plain[name] = kept
    return plain
