"""The library's checkpoints, over runs of PyTorch's tensors."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from shardlib._c import Function, Handle, Shard, structure
from shardlib.errors import FileError, MismatchError, ShapeError, UsageError
from shardlib.torch._dlpack import DTYPES
from shardlib.torch._job import Job
from shardlib.torch._tensor import Sharded
from shardlib.torch._values import Run

_Rename = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)
_File = structure("file", name=c_char_p, data=c_char_p, bytes=c_size_t)
_SaveOptions = structure(
    "save_options",
    files=POINTER(_File),
    file_count=c_size_t,
    staging_bytes=c_size_t,
    reserved=c_uint64 * 8,
)
_LoadOptions = structure(
    "load_options",
    strict=c_int,
    verify_first=c_int,
    rename=_Rename,
    context=c_void_p,
    drop=c_char_p,
    staging_bytes=c_size_t,
    reserved=c_uint64 * 8,
)
_StoredTensor = structure(
    "stored_tensor",
    name=c_char_p,
    shape=POINTER(c_int64),
    ndim=c_int,
    dtype=c_int,
    reserved=c_uint64 * 4,
)

_Texts, _Count = POINTER(c_char_p), POINTER(c_size_t)
_create = Function("state_create", Handle, POINTER(Handle))
_destroy = Function("state_destroy", Handle)
_add_shard = Function("state_add_shard", Handle, POINTER(Shard), _Texts, c_size_t)
_split = Function("state_split", Handle, c_char_p, c_int, _Texts, POINTER(c_int64), c_size_t)
_join = Function("state_join", Handle, _Texts, c_size_t, c_int, c_char_p)
_unstack = Function("state_unstack", Handle, c_char_p, c_int, c_char_p)
_transpose = Function("state_transpose", Handle, c_char_p, c_int, c_int)
_save = Function("save_with", Handle, c_char_p, POINTER(_SaveOptions), c_void_p)
_load = Function("load_with", Handle, c_char_p, POINTER(_LoadOptions), c_void_p, c_void_p)
_open = Function("files_open", c_char_p, POINTER(Handle))
_close = Function("files_destroy", Handle)
_tensors = Function("files_tensors", Handle, POINTER(POINTER(_StoredTensor)), _Count)
_values = Function("files_values", Handle, POINTER(_Texts), POINTER(_Texts), _Count)

_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64, 16: torch.uint64}


class Files:
    """What a checkpoint or a published model holds. No tensor is read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        handle = _open.result(os.fsencode(path))
        try:
            tensors, names, texts = POINTER(_StoredTensor)(), _Texts(), _Texts()
            count = _tensors.result(handle, tensors).value
            self.shapes: dict[str, torch.Size] = {
                each.name.decode(): torch.Size(each.shape[: each.ndim]) for each in tensors[:count]
            }
            count = _values.result(handle, names, texts).value
            self.values: dict[str, str] = {
                names[i].decode(): texts[i].decode(errors="replace") for i in range(count)
            }
        finally:
            _close(handle)


class State:
    """A `shardlib_state`. Only `save` and `load` are collective, and are called at a meeting."""

    def __init__(self, job: Job, handle: Handle) -> None:
        self.job = job
        self._handle = handle
        self._memory: list[torch.Tensor] = []

    def add_run(
        self, names: Sequence[str], shape: Sequence[int], run: Run, local: torch.Tensor
    ) -> None:
        """`local` is flat. A dtype that the library lacks is stored as its bits."""
        words = 2 if local.itemsize == 16 else 1
        extents = [*shape, words] if words > 1 else shape
        shard = Shard(
            name=names[0].encode(),
            shape=(c_int64 * len(extents))(*extents),
            ndim=len(extents),
            first=run.start * words,
            count=(run.stop - run.start) * words,
            data=local.data_ptr(),
            dtype=DTYPES.get(local.dtype, DTYPES[_BITS[local.itemsize]]),
            on_device=not local.is_cpu,
            primary=run.is_primary,
        )
        _add_shard(self._handle, shard, _texts(names[1:]), len(names) - 1)
        self._memory.append(local)

    def add(self, names: Sequence[str], tensor: torch.Tensor, may_differ: bool = False) -> None:
        """A plain tensor is equal on all ranks, unless it `may_differ`, and rank 0's is meant."""
        if isinstance(tensor, Sharded):
            values = tensor.sharded_values
            if tensor.is_entire and tensor.dtype == values.dtype:
                return self.add_run(names, tensor.shape, values.cut.own, values.local)
            tensor = tensor.full_tensor()
        is_first = self.job.rank == 0
        run = Run(0, tensor.numel() if is_first or not may_differ else 0, is_first)
        local = tensor.detach().resolve_conj().resolve_neg().contiguous()
        if local.device not in (self.job.device, torch.device("cpu")):
            local = local.cpu()
        return self.add_run(names, tensor.shape, run, local)

    def split(self, name: str, dim: int, parts: Mapping[str, int]) -> None:
        sizes = (c_int64 * len(parts))(*parts.values())
        _split(self._handle, name.encode(), dim, _texts([*parts]), sizes, len(parts))

    def join(self, parts: Sequence[str], dim: int, name: str) -> None:
        _join(self._handle, _texts(parts), len(parts), dim, name.encode())

    def unstack(self, name: str, dim: int, parts: str) -> None:
        _unstack(self._handle, name.encode(), dim, parts.encode())

    def transpose(self, name: str, dim: int, other_dim: int) -> None:
        _transpose(self._handle, name.encode(), dim, other_dim)

    def save(self, folder: str | os.PathLike[str], side_files: Mapping[str, bytes]) -> None:
        files = [_File(name.encode(), data, len(data)) for name, data in side_files.items()]
        options = _SaveOptions((_File * len(files))(*files), len(files))
        _save(self._handle, os.fsencode(folder), options, self.job.stream)

    def load(self, files: Files, targets: Mapping[str, str]) -> None:
        """Fills every entry. `targets` has the entry for each stored tensor that is wanted."""
        kept = {stored.encode(): c_char_p(name.encode()) for stored, name in targets.items()}
        addresses = {stored: ctypes.cast(name, c_void_p).value for stored, name in kept.items()}
        options = _LoadOptions(rename=_Rename(lambda _context, stored: addresses.get(stored)))
        _load(self._handle, os.fsencode(files.path), options, self.job.stream, None)


@contextlib.contextmanager
def new_state(job: Job) -> Iterator[State]:
    handle = _create.result(job.handle)
    try:
        yield State(job, handle)
    finally:
        _destroy(handle)


def may_have_written(failure: Exception) -> bool:
    """A load checks all that it reads before it writes, and says so if it fails after that."""
    is_refusal = isinstance(failure, FileError | ShapeError | UsageError | MismatchError)
    return not is_refusal or "partly loaded" in str(failure)


def _texts(texts: Sequence[str]) -> Any:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))
