"""What a checkpoint keeps of an optimizer, by its parameters' names.

State of a parameter's shape is a tensor, such as NAME.exp_avg, and all else is in the note. So are
the gradients that no step has used yet, so that a save in mid-accumulation loses nothing.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardlib.errors import FileError, UsageError
from shardlib.torch._model_state import prefix_of
from shardlib.torch._modules import weights_of
from shardlib.torch._step import parameters_of, shard_state
from shardlib.torch._store import Files, State
from shardlib.torch._tensor import wrap
from shardlib.torch._values import Values

_GRADIENT = "pending_grad"
# These choose a kernel, which suits the machine and not the run.
_OWN_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable")

Names = Mapping[torch.Tensor, Sequence[str]]


def _mark_gradients_used(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    for parameter in parameters_of(optimizer):
        if (gradient := parameter.grad) is not None:
            gradient._version_at_step = gradient._version


register_optimizer_step_post_hook(_mark_gradients_used)


class OptimizerState:
    def __init__(self, key: str, optimizer: Optimizer, names: Names) -> None:
        """`names` has those of the given models' parameters."""
        self.key, self.optimizer = key, optimizer
        self.prefix = prefix_of(key, "optimizer")
        self.names = dict(names)
        for number, parameter in enumerate(parameters_of(optimizer)):
            weights = weights_of(parameter)
            self.names.setdefault(parameter, weights.declared.names if weights else [str(number)])
        self.by_name = {names[0]: parameter for parameter, names in self.names.items()}
        if len(self.by_name) < len(self.names):
            raise UsageError(f"two parameters of '{key}' have one name. Give their models too.")

    def add_to(self, state: State) -> dict[str, Any]:
        """Returns its note."""
        shard_state(self.optimizer)
        saved, parameters = dict(self.optimizer.state_dict()), parameters_of(self.optimizer)
        kept, groups = dict(saved.pop("state")), saved.pop("param_groups")
        numbers = [number for group in groups for number in group["params"]]
        pending = _pending_gradients(parameters)
        small, tensors, zeros, name_of = {}, {}, [], {}
        for number, parameter in zip(numbers, parameters, strict=True):
            name = name_of[number] = self.names[parameter][0]
            own = kept.pop(number, {})
            large = {k: value for k, value in own.items() if _is_large(k, value, parameter)}
            small[name] = {k: value for k, value in own.items() if k not in large}
            if (gradient := pending.get(parameter)) is not None:
                large[_GRADIENT] = gradient
            elif parameter in pending:
                zeros.append(name)
            for k, tensor in large.items():
                state.add([f"{self.prefix}{name}.{k}"], tensor)
            tensors[name] = {k: tensor.dtype for k, tensor in large.items()}
        return {
            "type": type(self.optimizer).__name__,
            "groups": [g | {"params": [name_of[number] for number in g["params"]]} for g in groups],
            "small": small,
            "tensors": tensors,
            "zero gradients": zeros,
            "rest": saved | {"state": kept},
        }


class OptimizerLoad:
    """State is read into new tensors, so the optimizer stays as it is until `finish`."""

    def __init__(self, own: OptimizerState, files: Files, note: Mapping[str, Any]) -> None:
        self._own, self._note = own, note
        self._subject = f"'{own.key}' in '{files.path}'"
        kind, groups = type(own.optimizer).__name__, own.optimizer.param_groups
        if note["type"] != kind:
            raise FileError(
                f"{self._subject} is of the type {note['type']}, and not {kind}. "
                "Make that one, or leave the optimizer out of slt.load."
            )
        if len(note["groups"]) < len(groups):
            raise FileError(
                f"{self._subject} has {len(note['groups'])} parameter groups, and not "
                f"{len(groups)}. Call add_param_group for the others after slt.load."
            )
        # Groups that the saved run had added on its way are added again.
        self._members: list[list[torch.Tensor]] = [group["params"] for group in groups]
        self._members += [
            [own.by_name[name] for name in group["params"] if name in own.by_name]
            for group in note["groups"][len(groups) :]
        ]
        saved = {name: i for i, group in enumerate(note["groups"]) for name in group["params"]}
        self._names = {p: own.names[p][0] for members in self._members for p in members}
        for number, members in enumerate(self._members):
            for name in (self._names[parameter] for parameter in members):
                if saved.get(name, number) != number:
                    raise FileError(
                        f"{self._subject} has '{name}' in group {saved[name]}, and not in group "
                        f"{number}. Make the groups as the saved run did."
                    )
        self._tensors: dict[torch.Tensor, dict[str, torch.Tensor]] = {}

    def require_complete(self, trained: Mapping[torch.Tensor, bool]) -> None:
        """State may be left behind only for a parameter that this run does not train."""
        own = set(self._names.values())
        for name, small in self._note["small"].items():
            parameter = self._own.by_name.get(name)
            is_trained = parameter is None or trained.get(parameter, parameter.requires_grad)
            if name not in own and is_trained and (small or self._note["tensors"][name]):
                raise FileError(
                    f"{self._subject} has state for '{name}', which this optimizer lacks. Give it "
                    "that parameter, and give slt.load the models as they were saved."
                )

    def add_to(self, state: State) -> dict[str, str]:
        """Returns the targets."""
        targets = {}
        for parameter, name in self._names.items():
            self._tensors[parameter] = {}
            for key, dtype in self._note["tensors"].get(name, {}).items():
                entry = f"{self._own.prefix}{name}.{key}"
                self._tensors[parameter][key] = room = _room_like(parameter, key, dtype)
                state.add([entry], room)
                targets[self._note.get("stored as", {}).get((name, key), entry)] = entry
        return targets

    def finish(self) -> None:
        optimizer, note = self._own.optimizer, self._note
        present = len(optimizer.param_groups)
        for members, saved in zip(self._members[present:], note["groups"][present:], strict=True):
            optimizer.param_groups.append(saved | {"params": members})
        numbers = {parameter: number for number, parameter in enumerate(self._names)}
        groups = [
            own
            | {key: setting for key, setting in saved.items() if key not in _OWN_SETTINGS}
            | {"params": [numbers[parameter] for parameter in own["params"]]}
            for own, saved in zip(optimizer.param_groups, note["groups"], strict=True)
        ]
        kept = dict(note["rest"]["state"])
        for parameter, name in self._names.items():
            tensors = self._tensors[parameter]
            gradient = tensors.pop(_GRADIENT, None)
            if name in note["zero gradients"]:
                gradient = _room_like(parameter, _GRADIENT, parameter.dtype).zero_()
            parameter.grad = None if gradient is None else gradient.to(parameter.dtype)
            was_saved = name in note["small"]
            if (
                own := note["small"][name] | tensors
                if was_saved
                else optimizer.state.get(parameter)
            ):
                kept[numbers[parameter]] = own
        optimizer.load_state_dict(note["rest"] | {"state": kept, "param_groups": groups})
        shard_state(optimizer)


def _is_large(key: Any, value: Any, parameter: torch.Tensor) -> bool:
    return (
        isinstance(key, str)
        and key != "step"
        and isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.shape == parameter.shape
    )


def _pending_gradients(parameters: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor | None]:
    """None stands for zeros. If any is not finite, their step was skipped, and none is kept."""
    pending = {}
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None or getattr(gradient, "_version_at_step", None) == gradient._version:
            continue
        dense = gradient if gradient.layout == torch.strided else gradient.to_dense()
        largest = float(torch.linalg.vector_norm(dense, math.inf)) if dense.numel() else 0
        if not math.isfinite(largest):
            return {}
        pending[parameter] = dense if largest else None
    return pending


def _room_like(parameter: torch.Tensor, key: str, dtype: torch.dtype) -> torch.Tensor:
    if (weights := weights_of(parameter)) is None or parameter.dim() == 0:
        return torch.empty(parameter.shape, dtype=dtype, device=parameter.device)
    own = weights.cut.own
    local = torch.empty(own.stop - own.start, dtype=dtype, device=parameter.device)
    return wrap(Values(weights.job, f"'{key}' of {weights.name}", weights.cut, local))
