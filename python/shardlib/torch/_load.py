"""`load`. All is read and checked before anything of the script's changes."""

import json
import os
from typing import Any

import torch

from shardlib.errors import Error, FileError, UsageError
from shardlib.torch import _native_adamw, _random_state
from shardlib.torch._arguments import Arguments, kind_of
from shardlib.torch._job import Job, start
from shardlib.torch._model_state import ModelLoad
from shardlib.torch._modules import weights_of
from shardlib.torch._notes import Kind, read_own, read_rows
from shardlib.torch._optimizer_state import OptimizerLoad
from shardlib.torch._step import parameters_of
from shardlib.torch._store import Files, may_have_written, new_state

_DOING = "slt.load()"


class Loaded(dict[str, Any]):
    """The plain values that were saved, by their keywords."""

    # Of the models, and left as they were.
    missing_keys: list[str]
    # Stored with the models, and not loaded.
    unexpected_keys: list[str]


def load(
    folder: str | os.PathLike[str], /, *objects: Any, strict: bool = True, **named: Any
) -> Loaded:
    """Fills its arguments from a checkpoint or a published model, on any number of ranks.

    Every rank calls it, and reads only its own shards. It takes what `save` took, or a part of
    that, and returns the plain values: `step = slt.load(folder, model, optimizer)["step"]`.

    Args:
        strict: if it is false, tensors that only the folder or the model has are just reported.
    """
    job = start()
    job.settle()
    job.meet(_DOING)
    with torch.inference_mode(False), torch.no_grad():
        with job.apart(_DOING):
            if not isinstance(folder, str | os.PathLike):
                raise UsageError("the folder comes first, as in slt.load(folder, model).")
            files, given = Files(folder), Arguments(objects, named)
            _require_stored(files, given)
        notes = "\n".join(f"{n} {s}" for n, s in files.shapes.items() if n.startswith("shardlib."))
        job.meet(
            _DOING,
            f"{given.describe()}\nstrict={strict}\n{len(files.shapes)} stored tensors\n{notes}",
            "Give the same folder and arguments on every rank.",
        )
        return _Load(job, files, given, strict).run()


class _Load:
    """It is made and run at a meeting."""

    def __init__(self, job: Job, files: Files, given: Arguments, strict: bool) -> None:
        self._job, self._files, self._given = job, files, given
        self._values = Loaded(_values_in(job, files))
        self._objects = {key: self._read(Kind.OBJECT, key) for key in given.of(Kind.OBJECT)}
        models = {key: self._read_model(key) for key in given.models}
        is_native = not Kind.OPTIMIZER.keys_in(files)
        optimizers = {
            key: _native_adamw.note_of(job, own, files)
            if is_native
            else self._read(Kind.OPTIMIZER, key)
            for key, own in given.optimizers.items()
        }
        # Weights alone never bring another run's random numbers or frozen parameters.
        has_random = optimizers and _random_state.NOTE in files.shapes
        self._random = _random_state.read_random_state(job, files) if has_random else {}
        self._trained: dict[torch.Tensor, bool] = {}
        with job.apart(_DOING):
            self._models = [ModelLoad(given.models[k], files, n) for k, n in models.items()]
            self._optimizers = [
                OptimizerLoad(given.optimizers[k], files, n) for k, n in optimizers.items()
            ]
            for own in given.optimizers.values():
                self._trained |= _native_adamw.trained(own, files)
            for model in self._models if optimizers else ():
                self._trained |= model.trained()
            self._check(strict)

    def run(self) -> Loaded:
        """If it fails once it has begun to write, the weights refuse any use until another load."""
        was_filled = {w: w.is_filled for model in self._models for w in model.weights}
        self._job.meet(_DOING, "\n".join(weights.name for weights in was_filled))
        is_touched = False
        try:
            runs = {weights: weights.edit("loaded", overwrites=True) for weights in was_filled}
            with new_state(self._job) as state:
                targets: dict[str, str] = {}
                with self._job.together():
                    for model in self._models:
                        targets |= model.add_to(state, runs)
                    for optimizer in self._optimizers:
                        targets |= optimizer.add_to(state)
                try:
                    is_touched = True
                    state.load(self._files, targets)
                except Error as failure:
                    is_touched = may_have_written(failure)
                    raise
            with self._job.apart(_DOING):
                self._finish()
        except BaseException:
            for weights, is_filled in was_filled.items():
                weights.is_filled = is_filled and not is_touched
            for own in self._given.optimizers.values() if is_touched else ():
                for weights in filter(None, map(weights_of, parameters_of(own.optimizer))):
                    weights.is_filled = False
            raise
        for weights in was_filled:
            weights.edits = 0
            if weights.gradient is not None and self._optimizers:
                weights.gradient.edits = 0
        self._values.missing_keys = [name for model in self._models for name in model.missing]
        self._values.unexpected_keys = [name for model in self._models for name in model.unexpected]
        return self._values

    def _read(self, kind: Kind, key: str) -> Any:
        notes = read_own(self._job, self._files, kind.note(key))
        if len(notes) > 1:
            raise FileError(
                f"'{key}' in '{self._files.path}' differs between the {len(notes)} ranks that "
                f"saved it, and there are {self._job.size}. Use as many, or do not load it."
            )
        return notes[0]

    def _read_model(self, key: str) -> Any:
        """Extra state is rank 0's, as buffers are."""
        name = Kind.MODEL.note(key)
        is_stored = name in self._files.shapes
        return read_rows(self._job, self._files, name, range(1))[0] if is_stored else None

    def _check(self, strict: bool) -> None:
        if strict:
            for model in self._models:
                model.require_complete(self._files)
            for optimizer in self._optimizers:
                optimizer.require_complete(self._trained)
        for key, note in self._objects.items():
            if (kind := type(self._given.by_key[key]).__name__) != note["type"]:
                raise FileError(
                    f"'{key}' in '{self._files.path}' is of the type {note['type']}, and not "
                    f"{kind}. Make that one, or leave it out of slt.load."
                )
        for key, value in self._given.of(Kind.VALUE).items():
            if value is None or key in self._given.holders or _can_take(value, self._values[key]):
                continue
            raise UsageError(
                f"slt.load cannot change the {type(value).__name__} '{key}' in place. "
                f'Take it from the result: {key} = slt.load(...)["{key}"].'
            )

    def _finish(self) -> None:
        for model in self._models:
            model.finish()
        for parameter, is_trained in self._trained.items():
            parameter.requires_grad_(is_trained)
        for optimizer in self._optimizers:
            optimizer.finish()
        for key, note in self._objects.items():
            own = self._given.by_key[key]
            is_generator = isinstance(own, torch.Generator)
            own.set_state(note["state"]) if is_generator else own.load_state_dict(note["state"])
        for key, own in self._given.of(Kind.VALUE).items():
            if _can_take(own, self._values.get(key)):
                _refill(own, self._values[key])
            elif key in self._given.holders and key in self._values:
                self._given.holders[key][key] = self._values[key]
        _random_state.set_random_state(self._job, self._random)


def _require_stored(files: Files, given: Arguments) -> None:
    stored = {kind: kind.keys_in(files) for kind in Kind}
    del stored[Kind.RANDOM]
    stored[Kind.VALUE] += _native_values(files)
    if not any(name.startswith("shardlib.") for name in files.shapes):  # it has one model, unnamed
        stored[Kind.MODEL] = [*given.models][:1]
        suited = [key for key, own in given.optimizers.items() if _native_adamw.suits(own, files)]
        stored[Kind.OPTIMIZER] = suited[:1]
    for key, argument in given.by_key.items():
        if argument is not None and key not in stored[kind := kind_of(argument)]:
            has = ", ".join(
                f"the {k.value} '{each}'" for k, keys in stored.items() for each in keys
            )
            raise FileError(
                f"'{files.path}' has no {kind.value} '{key}'. It has {has or 'only weights'}. "
                "Give each under the keyword that it was saved with, or leave it out of slt.load."
            )


def _values_in(job: Job, files: Files) -> dict[str, Any]:
    values = _native_values(files)
    for key in Kind.VALUE.keys_in(files):
        notes = read_own(job, files, Kind.VALUE.note(key))
        values[key] = notes[0] if len(notes) == 1 else tuple(notes)
    return values


def _native_values(files: Files) -> dict[str, Any]:
    """Those that a C or C++ program has saved, which are text."""
    return {name: _parsed(text) for name, text in files.values.items() if ".optional." not in name}


def _parsed(text: str) -> Any:
    try:
        number = json.loads({"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}.get(text, text))
    except ValueError:
        return text
    return number if isinstance(number, int | float) else text


def _can_take(own: Any, saved: Any) -> bool:
    if isinstance(own, torch.Tensor):
        return isinstance(saved, torch.Tensor) and saved.shape == own.shape
    return any(isinstance(own, kind) and isinstance(saved, kind) for kind in (dict, list))


def _refill(own: Any, saved: Any) -> None:
    if isinstance(own, torch.Tensor):
        own.copy_(saved)
    else:
        own.clear()
        own.update(saved) if isinstance(own, dict) else own.extend(saved)
