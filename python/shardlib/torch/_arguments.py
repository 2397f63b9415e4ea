"""Sorts the arguments of `save` and `load`, and gives each the key that it is stored under."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn

from shardlib.errors import UsageError
from shardlib.torch._model_state import ModelState
from shardlib.torch._notes import Kind
from shardlib.torch._optimizer_state import OptimizerState

_KEYS = {
    nn.Module: "model",
    torch.optim.Optimizer: "optimizer",
    torch.optim.lr_scheduler.LRScheduler: "scheduler",
    torch.amp.GradScaler: "scaler",
}


def kind_of(argument: Any) -> Kind:
    if isinstance(argument, nn.Module):
        return Kind.MODEL
    if isinstance(argument, torch.optim.Optimizer):
        return Kind.OPTIMIZER
    has_state = hasattr(argument, "state_dict") and hasattr(argument, "load_state_dict")
    return Kind.OBJECT if has_state or isinstance(argument, torch.Generator) else Kind.VALUE


class Arguments:
    def __init__(self, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        self.by_key: dict[str, Any] = dict(named)
        # For the entries of a dictionary that was given by position, that dictionary.
        self.holders: dict[str, MutableMapping[str, Any]] = {}
        for argument in positional:
            if kind_of(argument) is not Kind.VALUE:
                self._add(self._key_for(argument), argument)
            elif isinstance(argument, MutableMapping):
                for key, each in argument.items():
                    self._add(key, each)
                    self.holders[key] = argument
            elif argument is not None:
                raise UsageError(
                    f"a {type(argument).__name__} has no state_dict, so it needs a name. "
                    "Give it by keyword, as in step=step."
                )
        self.models = {key: ModelState(key, each) for key, each in self.of(Kind.MODEL).items()}
        names: dict[torch.Tensor, list[str]] = {}
        for own in self.models.values():
            for name, parameter in own.model.named_parameters(remove_duplicate=False):
                names.setdefault(parameter, []).append(own.prefix + name)
        self.optimizers = {
            key: OptimizerState(key, each, names) for key, each in self.of(Kind.OPTIMIZER).items()
        }

    def of(self, kind: Kind) -> dict[str, Any]:
        return {key: each for key, each in self.by_key.items() if kind_of(each) is kind}

    def describe(self) -> str:
        """What all ranks must have in common."""
        return "\n".join(f"the {kind_of(each).value} '{key}'" for key, each in self.by_key.items())

    def _add(self, key: Any, argument: Any) -> None:
        if not isinstance(key, str) or key in self.by_key:
            raise UsageError(f"{key!r} cannot be a key. Give each argument a string of its own.")
        self.by_key[key] = argument

    def _key_for(self, argument: Any) -> str:
        kinds = (key for kind, key in _KEYS.items() if isinstance(argument, kind))
        key = first = next(kinds, type(argument).__name__)
        for number in range(1, len(self.by_key) + 1):
            key = f"{first}_{number}" if key in self.by_key else key
        return key
