"""Small state, which a checkpoint keeps in tensors of bytes, so that it too has checksums.

A note is what `torch.save` writes, after its length. Its tensor has one row if all ranks have the
same, and else one for each. Notes are read with `weights_only`, so that none can run code.
"""

import hashlib
import io
import pickle
from enum import Enum
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardlib.errors import FileError, UsageError
from shardlib.torch._job import Job
from shardlib.torch._store import Files, State, new_state
from shardlib.torch._tensor import Sharded
from shardlib.torch._values import Run

_LENGTH_BYTES = 8


class Kind(Enum):
    MODEL = "model"
    OPTIMIZER = "optimizer"
    OBJECT = "object"
    VALUE = "value"
    RANDOM = "random"

    def note(self, key: str) -> str:
        """The name of its tensor."""
        return f"shardlib.{self.value}.{key}"

    def keys_in(self, files: Files) -> list[str]:
        start = self.note("")
        return [name.removeprefix(start) for name in files.shapes if name.startswith(start)]


def encode(job: Job, what: str, content: Any) -> bytes:
    """Refuses now what a load would refuse later."""
    leaves, layout = pytree.tree_flatten(content)
    # Each rank has another GPU, whose number would make equal notes differ.
    on_gpu = [i for i, leaf in enumerate(leaves) if getattr(leaf, "is_cuda", False)]
    plain = pytree.tree_unflatten([*map(_plain, leaves)], layout)
    try:
        torch.save((plain, on_gpu), stream := io.BytesIO())
        _decode(job, stream.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        found = next((type(leaf) for leaf in leaves if not _is_basic(leaf)), type(content))
        raise UsageError(
            f"{what} holds a {found.__name__}, which could not be loaded safely. Give tensors, "
            "numbers and strings, in any lists and dictionaries, as vars(args) does."
        ) from error
    return stream.getvalue()


def add_note(state: State, name: str, note: bytes, may_share: bool = True) -> None:
    """At a meeting."""
    job, length = state.job, len(note).to_bytes(_LENGTH_BYTES, "little")
    marks = job.all_gather(length + hashlib.sha256(note).digest())
    width = _LENGTH_BYTES + max(int.from_bytes(mark[:_LENGTH_BYTES], "little") for mark in marks)
    rows = 1 if may_share and len(set(marks)) == 1 else job.size
    local = torch.frombuffer(bytearray((length + note).ljust(width, b"\0")), dtype=torch.uint8)
    run = Run(job.rank * width, (job.rank + 1) * width, True)
    state.add_run([name], (rows, width), run if job.rank < rows else Run(0, 0, False), local)


def read_rows(job: Job, files: Files, name: str, rows: range) -> list[Any]:
    """At a meeting. Each rank may want other rows."""
    shape = files.shapes[name]
    width = shape[-1]
    room = bytearray(max(len(rows) * width, 1))
    with new_state(job) as state:
        run = Run(rows.start * width, rows.stop * width, True)
        state.add_run([name], shape, run, torch.frombuffer(room, dtype=torch.uint8))
        state.load(files, {name: name})
    notes = []
    with job.together():
        for start in range(_LENGTH_BYTES, len(rows) * width, width):
            length = int.from_bytes(room[start - _LENGTH_BYTES : start], "little")
            try:
                notes.append(_decode(job, room[start : start + length]))
            except Exception as error:
                raise FileError(
                    f"'{name}' in '{files.path}' is not what slt.save writes. Use another folder."
                ) from error
    return notes


def read_own(job: Job, files: Files, name: str) -> list[Any]:
    """At a meeting. One note, unless another number of ranks saved notes that differ."""
    count = files.shapes[name][0]
    rows = range(job.rank, job.rank + 1) if count == job.size else range(count)
    notes = read_rows(job, files, name, rows)
    return notes[:1] if all(_are_equal(notes[0], other) for other in notes[1:]) else notes


def _is_basic(leaf: Any) -> bool:
    return leaf is None or isinstance(_plain(leaf), torch.Tensor | int | float | str | bytes)


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, Sharded):
        return leaf.full_tensor().cpu()
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().to("cpu", copy=True)
    is_numpy_scalar = type(leaf).__module__ == "numpy" and getattr(leaf, "shape", None) == ()
    return leaf.item() if is_numpy_scalar else leaf


def _decode(job: Job, note: bytes | bytearray) -> Any:
    content, on_gpu = torch.load(io.BytesIO(note), map_location="cpu", weights_only=True)
    leaves, layout = pytree.tree_flatten(content)
    for index in on_gpu:
        leaves[index] = leaves[index].to(job.device)
    return pytree.tree_unflatten(leaves, layout)


def _are_equal(first: Any, second: Any) -> bool:
    """Equal notes can have other bytes, as when they hold sets."""
    (ours, our_layout), (theirs, their_layout) = map(pytree.tree_flatten, (first, second))
    return our_layout == their_layout and all(
        type(a) is type(b) and (torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b)
        for a, b in zip(ours, theirs, strict=True)
    )
