"""What a checkpoint keeps of a model: its state dict, and which parameters are trained."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardlib.errors import FileError, UsageError
from shardlib.torch._dlpack import DTYPES
from shardlib.torch._modules import weights_of
from shardlib.torch._published import match
from shardlib.torch._store import Files, State
from shardlib.torch._tensor import Sharded, all_of
from shardlib.torch._weights import Weights

_MOST_DIMENSIONS = 7
# What the library's own optimizers, averages and scalers store beside their tensors' names.
_OF_TRAINING = ("ema.", "best.", "loss_scaler.", "optimizer_", "shardlib.")


def prefix_of(key: str, first: str) -> str:
    """The first of a kind has the plain names, which other programs expect."""
    return "" if key == first else f"{key}."


def weights_behind(tensor: Any) -> Weights | None:
    """If the tensor is all of a sharded parameter."""
    return values if isinstance(values := all_of(tensor), Weights) else None


class ModelState:
    def __init__(self, key: str, model: nn.Module) -> None:
        self.prefix = prefix_of(key, "model")
        self.model: nn.Module = getattr(model, "_orig_mod", model)  # what torch.compile wraps
        self.held: dict[str, Any] = self.model.state_dict(keep_vars=True)
        tied: dict[int, list[str]] = {}
        for name, value in self.held.items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                raise UsageError(
                    f"'{name}' is on the meta device, where it has no memory. "
                    "Call slt.fully_shard(model) first, once the model is complete."
                )
            if _is_stored_as_tensor(name, value):
                tied.setdefault(id(value), []).append(name)
        # Each tensor's keys, by the first of them.
        self.tensors = {names[0]: names for names in tied.values()}
        self.others = [name for name, value in self.held.items() if id(value) not in tied]
        self.parameters = dict(self.model.named_parameters())

    def add_to(self, state: State) -> dict[str, Any]:
        """Returns its note."""
        dtypes: dict[str, torch.dtype] = {}
        for first, names in self.tensors.items():
            tensor = self.held[first]
            is_buffer = not isinstance(tensor, nn.Parameter)
            state.add([self.prefix + name for name in names], tensor, may_differ=is_buffer)
            dtypes |= dict.fromkeys(names, tensor.dtype)
        return {
            "dtypes": dtypes,
            "others": {name: self.held[name] for name in self.others},
            "trained": {
                name: (_trained_at_first(parameter), parameter.requires_grad)
                for name, parameter in self.parameters.items()
            },
        }


class ModelLoad:
    """Weights are read into their shards, and all else into copies for `load_state_dict`."""

    def __init__(self, own: ModelState, files: Files, note: Mapping[str, Any] | None) -> None:
        self.own, self._note = own, note or {"dtypes": {}, "others": {}, "trained": {}}
        self._stored_prefix = own.prefix if note else ""
        stored = {
            name: files.shapes[self._stored_prefix + name]
            for name in (note["dtypes"] if note else _weights_in(files))
            if self._stored_prefix + name in files.shapes
        }
        entries = {n: own.prefix + first for first, names in own.tensors.items() for n in names}
        self._matching = match(own.model, entries, stored, is_published=note is None)
        self._found = [first for first in own.tensors if entries[first] in self._matching.found]
        others = self._note["others"]
        self._loaded = {name: others[name] for name in own.others if name in others}
        self.missing = [
            *(
                own.prefix + name
                for name in own.tensors
                if entries[name] not in self._matching.found
            ),
            *(own.prefix + name for name in own.others if name not in others),
        ]
        self.unexpected = [*self._matching.unexpected, *(n for n in others if n not in own.others)]
        self.weights = [w for n in self._found if (w := weights_behind(own.held[n])) is not None]
        self._require_same_bits(files)

    def require_complete(self, files: Files) -> None:
        unexpected = [name for name in self.unexpected if name not in self._matching.heads]
        if self.missing or unexpected:
            raise FileError(
                f"'{files.path}' does not match the model. {_some('It lacks', self.missing)}"
                f"{_some('It has the unexpected', unexpected)}Make the model that was saved, or "
                "give slt.load strict=False, and initialise the missing_keys that it returns."
            )

    def trained(self) -> dict[torch.Tensor, bool]:
        """As they were saved, but for those that this script has sharded in another state."""
        saved = self._note["trained"]
        return {
            parameter: saved[name][1]
            for name, parameter in self.own.parameters.items()
            if name in saved and saved[name][0] == _trained_at_first(parameter)
        }

    def add_to(self, state: State, runs: Mapping[Weights, torch.Tensor]) -> dict[str, str]:
        """Returns the targets."""
        for first in self._found:
            tensor, names = self.own.held[first], [self.own.prefix + first]
            if (weights := weights_behind(tensor)) is not None:
                state.add_run(names, tensor.shape, weights.cut.own, runs[weights])
            else:
                tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                state.add(names, tensor)
            self._loaded |= dict.fromkeys(self.own.tensors[first], tensor)
        for rule in self._matching.rules:
            rule(state)
        return {self._stored_prefix + name: to for name, to in self._matching.targets.items()}

    def finish(self) -> None:
        """The model's own hooks run, and see a whole state dict."""
        loaded: Any = OrderedDict(self._loaded)
        loaded._metadata = getattr(self.own.held, "_metadata", None)
        self.own.model.load_state_dict(loaded, strict=False)
        if self.missing and hasattr(self.own.model, "init_weights"):
            # As after from_pretrained, `init_weights` of transformers then fills only the rest.
            for name, value in self.own.model.state_dict(keep_vars=True).items():
                if name in loaded and isinstance(value, torch.Tensor):
                    value._is_hf_initialized = True

    def _require_same_bits(self, files: Files) -> None:
        """The library takes these dtypes for integers, so it cannot tell them apart."""
        for name, saved in self._note["dtypes"].items():
            dtype = getattr(self.own.held.get(name), "dtype", saved)
            if dtype != saved and not (dtype in DTYPES and saved in DTYPES):
                raise FileError(
                    f"'{name}' is {saved} in '{files.path}', but {dtype} in the model. "
                    "Give the model the dtype that was saved, and convert it after the load."
                )


def _is_stored_as_tensor(name: str, value: Any) -> bool:
    """Extra state may change its shape, so it goes in the note."""
    return (
        isinstance(value, torch.Tensor)
        and not name.endswith("_extra_state")
        and value.layout == torch.strided
        and not value.is_quantized
        and (isinstance(value, Sharded) or value.dim() <= _MOST_DIMENSIONS)
    )


def _trained_at_first(parameter: torch.Tensor) -> bool | None:
    return None if (weights := weights_of(parameter)) is None else weights.trained_at_first


def _weights_in(files: Files) -> list[str]:
    """Leaves out the library's state of training, and scales, which it reads with their codes."""
    counts = tuple(name for name in files.shapes if name.endswith(".updates"))
    return [
        name
        for name in files.shapes
        if not (counts and name.startswith((*counts, *_OF_TRAINING)))
        and name.rpartition(".")[0] not in files.shapes
        and not (name.endswith("_scale_inv") and name.removesuffix("_scale_inv") in files.shapes)
    ]


def _some(label: str, names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"{label} {', '.join(map(repr, names[:5]))}{more}. " if names else ""
