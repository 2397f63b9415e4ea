"""`save`."""

import os
from typing import Any

import torch

from shardlib.errors import UsageError
from shardlib.torch import _random_state
from shardlib.torch._arguments import Arguments
from shardlib.torch._job import start
from shardlib.torch._modules import weights_of
from shardlib.torch._notes import Kind, add_note, encode
from shardlib.torch._published import config_files
from shardlib.torch._store import State, new_state

_DOING = "slt.save()"


def save(folder: str | os.PathLike[str], /, *objects: Any, **named: Any) -> None:
    """Writes a checkpoint, whole or not at all. Every rank calls it, and writes its own shards.

    It takes models, optimizers, anything else that has a `state_dict`, and by keyword plain values:
    `slt.save(folder, model, optimizer, scheduler, step=step)`. An earlier checkpoint in the folder
    is replaced.
    """
    job = start()
    job.settle()
    job.meet(_DOING)
    with new_state(job) as state, torch.no_grad():
        with job.apart(_DOING):
            if not isinstance(folder, str | os.PathLike):
                raise UsageError("the folder comes first, as in slt.save(folder, model).")
            given = Arguments(objects, named)
            if not given.by_key:
                raise UsageError("there is nothing to save. Write slt.save(folder, model).")
            notes = _add_tensors(state, given)
            model = given.models.get("model")
            side_files = config_files(model.model) if model else {}
        job.meet(_DOING, given.describe(), "Give the same arguments on every rank.")
        parameters = [p for each in given.models.values() for p in each.parameters.values()]
        for sharded in dict.fromkeys(w.model for w in map(weights_of, parameters) if w is not None):
            sharded.require_same_edits()
        for name, note in notes.items():
            add_note(state, name, note, may_share=name != _random_state.NOTE)
        state.save(folder, {name: text.encode() for name, text in side_files.items()})


def _add_tensors(state: State, given: Arguments) -> dict[str, bytes]:
    """Returns the notes."""
    contents: dict[tuple[Kind, str], Any] = {}
    for key, model in given.models.items():
        contents[Kind.MODEL, key] = model.add_to(state)
    for key, optimizer in given.optimizers.items():
        contents[Kind.OPTIMIZER, key] = optimizer.add_to(state)
    for key, each in given.of(Kind.OBJECT).items():
        kept = each.get_state() if isinstance(each, torch.Generator) else each.state_dict()
        contents[Kind.OBJECT, key] = {"type": type(each).__name__, "state": kept}
    for key, value in given.of(Kind.VALUE).items():
        contents[Kind.VALUE, key] = value
    job = state.job
    notes = {kind.note(key): encode(job, f"'{key}'", c) for (kind, key), c in contents.items()}
    if given.optimizers:
        notes[_random_state.NOTE] = encode(job, "a generator", _random_state.random_state(job))
    return notes
