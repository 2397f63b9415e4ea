"""One `shardlib_fsdp`: those of a model's parameters that are stored alike."""

import contextlib
from collections.abc import Sequence
from ctypes import (
    POINTER,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import torch

from shardlib._c import Function, Handle, Shard, destroy_with, structure
from shardlib.torch._dlpack import DTYPES, borrowed
from shardlib.torch._job import Job
from shardlib.torch._values import Run

STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard")
# A CPU keeps gradient slices up to this size. Faulting them in again would slow a small model most.
_KEPT_BYTES = 32 << 20

_FsdpOptions = structure(
    "fsdp_options",
    param_dtype=c_int,
    strategy=c_int,
    shard_ranks=c_int,
    limit_all_gathers=c_int,
    overwrites_gradients=c_int,
    gives_sums=c_int,
    seed=c_uint64,
    initial_values=c_void_p,
    context=c_void_p,
    check_access=c_uint64,
    reduce_dtype=c_int,
    offload=c_int,
    copying_gather=c_int,
    sync_module_states=c_int,
    forward_prefetch=c_int,
    backward_prefetch=c_int,
    buffer_dtype=c_int,
    master_dtype=c_int,
    gradient_dtype=c_int,
    gather_codec=c_int,
    gradient_codec=c_int,
    ranks_per_host=c_int,
    host_copy=c_int64,
    data_axes=c_void_p,
    data_axis_count=c_size_t,
    reserved=c_uint64 * 6,
)

_Id, _Extent, _Managed = POINTER(c_size_t), POINTER(c_int64), POINTER(c_void_p)
_model_create = Function("model_create", POINTER(Handle))
_model_add = Function("model_add", Handle, c_char_p, c_int, _Extent, c_void_p, _Id)
_model_add_frozen = Function("model_add_frozen", Handle, c_char_p, c_int, c_int, _Extent, _Id)
_model_tie = Function("model_tie", Handle, c_char_p, c_size_t)
_model_add_unit = Function("model_add_unit", Handle, c_char_p, _Id)
_model_destroy = Function("model_destroy", Handle)
_create = Function("fsdp_create", Handle, Handle, POINTER(_FsdpOptions), POINTER(Handle))
_destroy = Function("fsdp_destroy", Handle)
_unit_of = Function("fsdp_unit_of", Handle, c_size_t, _Id)
_acquire = Function("fsdp_acquire", Handle, c_size_t, c_int, c_void_p)
_release = Function("fsdp_release", Handle, c_size_t, c_void_p)
_weights = Function("fsdp_weights_to_dlpack", Handle, c_size_t, _Managed)
_begin_round = Function("fsdp_begin_backward_pass", Handle, c_float, c_void_p, c_void_p)
_acquire_gradients = Function("fsdp_acquire_gradients", Handle, c_size_t, c_void_p)
_gradient = Function("fsdp_gradient_to_dlpack", Handle, c_size_t, _Managed)
_mark_unused = Function("fsdp_mark_unused", Handle, c_size_t, c_void_p)
_free_gradient_shards = Function("fsdp_free_gradient_shards", Handle)
_gradient_slice = Function("fsdp_gradient_slice", Handle, c_size_t, _Extent, _Extent)
_reduce_into = Function("fsdp_finish_backward_into", Handle, c_size_t, c_void_p, c_int, c_void_p)
_shard = Function("fsdp_shard_to_dlpack", Handle, c_size_t, c_int, POINTER(Shard), _Managed)
_begin_access = Function("fsdp_begin_access", Handle, c_void_p, POINTER(c_void_p), _Id)
_end_access = Function("fsdp_end_access", Handle, c_int, c_void_p)


class Array(IntEnum):
    """`shardlib_shard_array`."""

    VALUES = 0
    COMPUTE_COPY = 1


class Written(IntEnum):
    """`shardlib_written`. A greater one leaves more to do."""

    NOTHING = 0
    VALUES_AND_COPIES = 1
    VALUES = 2


@dataclass(frozen=True)
class Options:
    """Those of `fully_shard`."""

    units: tuple[str, ...]
    reduce_dtype: torch.dtype
    strategy: str
    copying_gather: bool


class Dtypes(NamedTuple):
    """Those of a bank that trains."""

    master: torch.dtype
    compute: torch.dtype


class Declared(NamedTuple):
    names: Sequence[str]
    shape: torch.Size
    dtype: torch.dtype


@dataclass(eq=False)
class Unit:
    index: int
    # How many units it lies in, the root included. One of each depth is in use at a time.
    depth: int
    members: list[int] = field(default_factory=list)
    is_held: bool = False
    is_lent: bool = False
    # This rank's slice of its gradients. It is PyTorch's memory, which activations can reuse.
    slice_size: int = 0
    gradients: torch.Tensor | None = None
    has_gradients: bool = False


def lies_in(name: str, module: str) -> bool:
    return name.startswith(f"{module}.")


class Bank:
    """It is open while ranks may write their shards, and closed while they may read whole units.

    Frozen tensors have a bank without `dtypes`, which stores their bytes. Except for the methods
    that return a tensor, every one is called at a meeting.
    """

    def __init__(
        self, job: Job, tensors: Sequence[Declared], dtypes: Dtypes | None, options: Options
    ) -> None:
        self.job = job
        self.dtypes = dtypes
        self.is_open = False
        self.written = Written.NOTHING
        self._tensors = tensors
        self._holds_all = options.strategy in ("shard_grad_op", "no_shard")
        self._held: dict[int, Unit] = {}
        self._lent: dict[int, Unit] = {}
        # The units that the present round has reduced, or None between rounds.
        self._reduced: set[Unit] | None = None
        # The lent gradients that nothing has written yet.
        self._blank: set[int] = set()
        self._whole_weights: dict[int, torch.Tensor] = {}
        self._whole_gradients: dict[int, torch.Tensor] = {}

        names = [name for tensor in tensors for name in tensor.names]
        modules = [m for m in options.units if any(lies_in(name, m) for name in names)]
        self._handle = self._create(modules, options)
        destroy_with(self, _destroy, self._handle)
        depths = [0, *(1 + sum(lies_in(inner, outer) for outer in modules) for inner in modules)]
        units = [Unit(index, depth) for index, depth in enumerate(depths)]
        self.unit_of = [units[_unit_of.result(self._handle, i).value] for i in range(len(tensors))]
        for index, unit in enumerate(self.unit_of):
            unit.members.append(index)
        _free_gradient_shards(self._handle)
        self.open()

    def shard(self, index: int, array: Array) -> tuple[torch.Tensor, Run]:
        shard = Shard()
        local = borrowed(_shard.result(self._handle, index, array, shard))
        width = 1 if self.dtypes else self._tensors[index].dtype.itemsize
        first, count = (shard.first // width, shard.count // width) if shard.count else (0, 0)
        return self._typed(index, local), Run(first, first + count, bool(shard.primary))

    def open(self) -> None:
        if self.is_open:
            return
        self._end_round()
        while self._held:
            self._release(self._held.popitem()[1])
        _begin_access.result(self._handle, self.job.stream, c_void_p())
        self.is_open = True

    def close(self) -> None:
        if self.is_open:
            _end_access(self._handle, self.written, self.job.stream)
            self.is_open, self.written = False, Written.NOTHING

    def hold(self, unit: Unit, for_backward: bool) -> None:
        """Gathers a unit, in place of the last one of its depth."""
        self.close()
        seat = unit.index if self._holds_all else unit.depth
        if seat in self._held:
            self._release(self._held.pop(seat))
        _acquire(self._handle, unit.index, for_backward, self.job.stream)
        self._held[seat], unit.is_held = unit, True

    def whole_weights(self, index: int) -> torch.Tensor:
        """Of a unit that is held. A unit is always gathered at the same address."""
        if index not in self._whole_weights:
            whole = borrowed(_weights.result(self._handle, index))
            self._whole_weights[index] = self._typed(index, whole)
        return self._whole_weights[index]

    def gradient_offset(self, index: int) -> int:
        """Where this rank's run starts in `gradients_of` its unit."""
        size = c_int64()
        offset: int = _gradient_slice.result(self._handle, index, size).value
        self.unit_of[index].slice_size = size.value
        return offset

    def gradients_of(self, unit: Unit) -> torch.Tensor:
        total, holds_sum = self._slice_to_write(unit)
        return total if holds_sum else total.zero_()

    def free_gradients(self) -> None:
        for unit in self.unit_of:
            unit.has_gradients = False
            if (total := unit.gradients) is not None and (
                total.is_cuda or total.nbytes > _KEPT_BYTES
            ):
                unit.gradients = None

    def lend(self, unit: Unit) -> None:
        """Makes room for a unit's whole gradients, and reduces the last unit of its depth."""
        self.close()
        if unit.depth in self._lent:
            self._reduce(self._lent.pop(unit.depth))
        if self._reduced is None or unit in self._reduced:  # a round takes each unit once
            self._end_round()
            self._begin_round()
        _acquire_gradients(self._handle, unit.index, self.job.stream)
        self._lent[unit.depth], unit.is_lent = unit, True
        self._blank.update(unit.members)

    def add_gradient(self, index: int, gradient: torch.Tensor) -> None:
        """Of a unit that is lent."""
        total, is_blank = self._total_to_write(index)
        if gradient.layout == torch.strided:
            total.copy_(gradient) if is_blank else total.add_(gradient)
        else:  # a row that comes many times is summed in fp32, and rounded once
            summed = gradient.float().to_sparse_coo().coalesce().to(total.dtype)
            (total.zero_() if is_blank else total).add_(summed)

    def add_product(self, index: int, left: torch.Tensor, right: torch.Tensor) -> None:
        """The same for a product, which is computed in the buffer that is reduced."""
        if self.dtypes is None or left.dtype != self.dtypes.compute:
            return self.add_gradient(index, left.mm(right))
        total, is_blank = self._total_to_write(index)
        torch.mm(left, right, out=total) if is_blank else total.addmm_(left, right)

    def _total_to_write(self, index: int) -> tuple[torch.Tensor, bool]:
        if index not in self._whole_gradients:
            whole = borrowed(_gradient.result(self._handle, index))
            self._whole_gradients[index] = whole.view(self._tensors[index].shape)
        is_blank = index in self._blank
        self._blank.discard(index)
        return self._whole_gradients[index], is_blank

    def _slice_to_write(self, unit: Unit) -> tuple[torch.Tensor, bool]:
        if unit.gradients is None:
            assert self.dtypes is not None
            with torch.inference_mode(False):
                unit.gradients = torch.empty(
                    unit.slice_size, dtype=self.dtypes.master, device=self.job.device
                )
        holds_sum, unit.has_gradients = unit.has_gradients, True
        return unit.gradients, holds_sum

    def _create(self, modules: Sequence[str], options: Options) -> Handle:
        """Tensors are declared flat, under a prefix that keeps any unit from being the root."""
        model = _model_create.result()
        with contextlib.ExitStack() as stack:
            stack.callback(_model_destroy, model)
            for index, tensor in enumerate(self._tensors):
                name, *aliases = (f"model.{name}".encode() for name in tensor.names)
                if self.dtypes:
                    _model_add.result(model, name, 1, c_int64(tensor.shape.numel()), None)
                else:
                    size = c_int64(tensor.shape.numel() * tensor.dtype.itemsize)
                    _model_add_frozen.result(model, name, DTYPES[torch.uint8], 1, size)
                for alias in aliases:
                    _model_tie(model, alias, index)
            for module in modules:
                _model_add_unit.result(model, f"model.{module}".encode())
            master, compute = self.dtypes or (torch.float32, torch.float32)
            c_options = _FsdpOptions(
                param_dtype=DTYPES[compute],
                master_dtype=DTYPES[master],
                gradient_dtype=DTYPES[master],
                reduce_dtype=DTYPES[options.reduce_dtype],
                strategy=STRATEGIES.index(options.strategy),
                copying_gather=options.copying_gather,
                overwrites_gradients=True,
            )
            handle: Handle = _create.result(self.job.handle, model, c_options)
        return handle

    def _typed(self, index: int, stored: torch.Tensor) -> torch.Tensor:
        if self.dtypes:
            return stored
        dtype = self._tensors[index].dtype
        return stored.view(dtype) if stored.numel() else stored.new_empty(0, dtype=dtype)

    def _release(self, unit: Unit) -> None:
        _release(self._handle, unit.index, self.job.stream)
        unit.is_held = False

    def _begin_round(self) -> None:
        """With this weight the shards get the mean over the ranks, which is what `grad` holds."""
        _begin_round(self._handle, 1 / self.job.size, None, self.job.stream)
        self._reduced = set()

    def _end_round(self) -> None:
        while self._lent:
            self._reduce(self._lent.popitem()[1])
        self._reduced = None

    def _reduce(self, unit: Unit) -> None:
        assert self._reduced is not None
        for index in self._blank.intersection(unit.members):
            _mark_unused(self._handle, index, self.job.stream)
        total, adds = self._slice_to_write(unit)
        _reduce_into(self._handle, unit.index, total.data_ptr(), adds, self.job.stream)
        self._reduced.add(unit)
        unit.is_lent = False
