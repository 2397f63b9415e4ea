"""One `shardlib_tables` with one table, which is cut by rows, and its lookup."""

from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass

import torch

from shardlib._c import Function, Handle, Shard, destroy_with, structure
from shardlib.torch._dlpack import DTYPES, Lent, borrowed
from shardlib.torch._job import Job
from shardlib.torch._values import Run

_ROW_WISE, _RULE_WITHOUT_STATE = 4, 2
_HOME_MEMORY, _HOME_FILE, _OFF = 1, 4, -(1 << 31)

_Table = structure(
    "table",
    name=c_char_p,
    rows=c_int64,
    width=c_int64,
    dtype=c_int,
    pooling=c_int,
    features=c_void_p,
    feature_count=c_size_t,
    init=c_int64,
    first=c_double,
    second=c_double,
    shardings=c_int,
    rule=c_int,
    ids_per_bag=c_double,
    min_partition=c_int64,
    is_weighted=c_int64,
    batch_sizes=c_void_p,
    homes=c_int64,
    cache_rows=c_int64,
    open_ids=c_int64,
    reserved=c_uint64 * 4,
)
_TablesOptions = structure(
    "tables_options",
    plan=Handle,
    planner=c_uint64 * 17,  # a shardlib_planner_options, which keeps its defaults
    capacity=c_int64,
    seed=c_uint64,
    gives_sums=c_int64,
    folder=c_char_p,
    reserved=c_uint64 * 7,
)
_Bags = structure(
    "bags",
    keys=POINTER(c_char_p),
    key_count=c_size_t,
    samples=c_size_t,
    lengths=c_void_p,
    offsets=c_void_p,
    ids=c_void_p,
    id_count=c_size_t,
    weights=c_void_p,
    batch_sizes=c_void_p,
    reserved=c_uint64 * 3,
)

_Made, _Managed = POINTER(Handle), POINTER(c_void_p)
_create = Function(
    "tables_create", Handle, POINTER(_Table), c_size_t, POINTER(_TablesOptions), _Made
)
_destroy = Function("tables_destroy", Handle)
_shard = Function("tables_shard_to_dlpack", Handle, c_size_t, POINTER(Shard), _Managed)
_begin_access = Function(
    "tables_begin_access", Handle, c_void_p, POINTER(c_void_p), POINTER(c_size_t)
)
_end_write = Function("tables_end_write", Handle, c_void_p)
_keep_gradients = Function("tables_keep_gradients", Handle)
_count_touched_rows = Function("tables_count_touched_rows", Handle, c_size_t, POINTER(c_int64))
_copy_gradient = Function("tables_copy_gradient", Handle, c_size_t, c_void_p, c_void_p, c_void_p)
_clear_gradients = Function("tables_clear_gradients", Handle, c_void_p)
_lookup_create = Function("lookup_create", Handle, _Made)
_lookup_destroy = Function("lookup_destroy", Handle)
_forward = Function("lookup_forward", Handle, POINTER(_Bags), c_void_p)
_output = Function("lookup_output_to_dlpack", Handle, _Managed)
_acquire_gradients = Function("lookup_acquire_gradients", Handle, c_void_p)
_output_gradient = Function("lookup_gradient_to_dlpack", Handle, _Managed)
_backward = Function("lookup_backward", Handle, c_void_p)


@dataclass(frozen=True, eq=False)
class Bags:
    """Each stands for a weighted sum of rows. The tensors are contiguous, on the table's device."""

    ids: torch.Tensor
    # Where each bag starts, and then where the last ends. Both this and `ids` are int64.
    offsets: torch.Tensor
    # One float32 for each id, if they are not all 1.
    weights: torch.Tensor | None = None

    @classmethod
    def one_each(cls, ids: torch.Tensor) -> "Bags":
        return cls(ids, torch.arange(len(ids) + 1, device=ids.device))

    def without(self, padding: int | None) -> "Bags":
        """For bags that have no weights yet."""
        if padding is None or (is_kept := self.ids != padding).all():
            return self
        kept_before = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))
        return Bags(self.ids[is_kept], kept_before[self.offsets])


class Store:
    """It is open while ranks may write their rows. Every method is called at a meeting.

    A rank with nothing to ask gives None for its bags, and answers the others.
    """

    def __init__(
        self, job: Job, name: str, shape: torch.Size, dtype: torch.dtype, folder: bytes | None
    ) -> None:
        self._job, self._key, self._width = job, name.encode(), shape[1]
        declared = _Table(
            self._key,
            *shape,
            DTYPES[dtype],
            shardings=_ROW_WISE,
            rule=_RULE_WITHOUT_STATE,
            homes=_HOME_MEMORY if folder is None else _HOME_FILE,
            cache_rows=_OFF,  # PyTorch's optimizers write to the home, which empties any cache
        )
        options = _TablesOptions(capacity=1 << 62, folder=folder)
        self._tables = _create.result(job.handle, declared, 1, options)
        destroy_with(self, _destroy, self._tables)
        _keep_gradients(self._tables)
        self._lookup = _lookup_create.result(self._tables)
        destroy_with(self, _lookup_destroy, self._lookup)
        shard = Shard()
        self.local = borrowed(_shard.result(self._tables, 0, shard))
        first = shard.offsets[0] * self._width
        self.run = Run(first, first + shard.count, True)
        self.is_open = False
        # The lookup knows the route of its last bags, until their gradient has taken it back.
        self._has_route = False
        self._routed: Bags | None = None

    def open(self) -> None:
        _begin_access.result(self._tables, self._job.stream, c_void_p())
        self.is_open = True

    def sum_rows(self, bags: Bags | None) -> torch.Tensor:
        """A row of float32 for each bag."""
        self._route(bags)
        return borrowed(_output.result(self._lookup)).clone()

    def return_gradient(
        self, bags: Bags | None, gradient: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the rows of this rank that any has used, and their mean gradient over ranks."""
        stream = self._job.stream
        is_routed = self._has_route and self._routed is bags
        if b"\0" in self._job.all_gather(bytes([is_routed])):
            self._route(bags)
        self._has_route, self._routed = False, None
        _acquire_gradients(self._lookup, stream)
        if gradient is not None:
            room = borrowed(_output_gradient.result(self._lookup))
            torch.div(gradient.float(), self._job.size, out=room)
        _backward(self._lookup, stream)

        self.open()
        count = _count_touched_rows.result(self._tables, 0).value
        rows = self.local.new_empty(count, dtype=torch.int64)
        sums = self.local.new_empty((count, self._width), dtype=torch.float32)
        _copy_gradient(self._tables, 0, Lent(rows), Lent(sums), stream)
        _clear_gradients(self._tables, stream)
        return rows, sums

    def _route(self, bags: Bags | None) -> None:
        if self.is_open:
            _end_write(self._tables, self._job.stream)
        self.is_open = self._has_route = False
        given = bags and _Bags(
            keys=(c_char_p * 1)(self._key),
            key_count=1,
            samples=len(bags.offsets) - 1,
            offsets=bags.offsets.data_ptr(),
            ids=bags.ids.data_ptr(),
            id_count=len(bags.ids),
            weights=None if bags.weights is None else bags.weights.data_ptr(),
        )
        _forward(self._lookup, given, self._job.stream)
        self._has_route, self._routed = True, bags
