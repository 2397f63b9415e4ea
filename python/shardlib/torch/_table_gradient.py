"""A table's gradient, which is kept as the rows that were used until something needs the rest.

To a script it is a dense tensor, so that the clip and all optimizers take it. PyTorch's three rules
for sparse gradients see it as sparse, and each rank's runs on the rows that it owns.
"""

import copy
import sys
import traceback
from typing import Any, NoReturn

import torch

from shardlib.errors import UsageError
from shardlib.torch._tensor import Sharded, wrap
from shardlib.torch._values import Values
from shardlib.torch._weights import Gradient, Weights

_SPARSE_RULES = {f"torch.optim.{name}" for name in ("sgd", "adagrad", "sparse_adam", "_functional")}
# PyTorch's two keep torch.compile out of each dispatch.
_OWN_FRAMES = ("shardlib.", "torch._compile", "torch._dynamo.")


def is_asked_by_sparse_rule() -> bool:
    """Any other caller, even a hook of their step, could take one rank's rows for them all."""
    callers = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return next((name for name in callers if not name.startswith(_OWN_FRAMES)), "") in _SPARSE_RULES


def as_rows(values: Values, local: torch.Tensor) -> torch.Tensor:
    return local.view(-1, values.cut.shape[1])


def first_row(values: Values) -> int:
    return int(values.cut.own.start // values.cut.shape[1])


def sparse_rows(rows: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """`rows` rise, and never repeat."""
    return torch.sparse_coo_tensor(
        rows[None], values, shape, is_coalesced=True, check_invariants=False
    )


class TableGradient(Gradient):
    """Rows count from this rank's first."""

    # The rows that were looked up, in rising order.
    _used: torch.Tensor
    # The gradient of each, or None while `_local` has that of all rows.
    _sums: torch.Tensor | None

    def __init__(self, table: Weights, is_sparse: bool) -> None:
        super().__init__(table)
        self._local = torch.empty(0, dtype=table.dtype, device=table.job.device)
        self.is_sparse = is_sparse
        self._clear()

    @property
    def local(self) -> torch.Tensor:
        self.require_complete()
        if self._sums is not None:
            with torch.inference_mode(False):
                self._local.resize_(self.cut.own.stop - self.cut.own.start).zero_()
                as_rows(self, self._local).index_copy_(0, self._used, self._sums)
            self._sums = None
        return self._local

    @property
    def stored(self) -> torch.Tensor:
        return self._local if self._sums is None else self._sums.view(-1)

    def wrapped(self) -> Sharded:
        return wrap(self, ShardedRows)

    def add(self, rows: torch.Tensor, sums: torch.Tensor) -> None:
        """`rows` rise, and never repeat."""
        sums = sums.to(self.dtype)
        if self._sums is not None and len(self._used) == 0:
            self._used, self._sums = rows, sums
            return
        self._used, places = torch.cat([self._used, rows]).unique(return_inverse=True)
        if self._sums is None:
            as_rows(self, self._local).index_add_(0, rows, sums)
        else:
            merged = sums.new_zeros(len(self._used), sums.shape[1])
            self._sums = merged.index_add_(0, places, torch.cat([self._sums, sums]))

    def add_to(self, run: torch.Tensor, alpha: Any) -> None:
        self.require_complete()
        if self._sums is None:
            run.add_(self._local, alpha=alpha)
        else:
            as_rows(self, run).index_add_(0, self._used, self._sums, alpha=alpha)

    def own_rows(self) -> torch.Tensor:
        """A sparse tensor of the table's shape, with the rows that were used or edited."""
        self.require_complete()
        rows, sums = self._used, self._sums
        if sums is None:
            dense = as_rows(self, self._local)
            rows = dense.any(1).index_fill_(0, rows, True).nonzero()[:, 0]
            sums = dense[rows]
        return sparse_rows(rows + first_row(self), sums, self.cut.shape)

    def negated(self) -> "TableGradient":
        other = copy.copy(self)
        other._local = -self._local if self._sums is None else self._local.new_empty(0)
        other._sums = None if self._sums is None else -self._sums
        return other

    def edit(self, how: str, overwrites: bool = False) -> torch.Tensor:
        if overwrites:
            self.zero(how)
        return super().edit(how)

    def edit_stored(self, how: str) -> torch.Tensor:
        """For an edit that leaves zeros as they are."""
        self.require_complete()
        self._note_edit(how)
        return self.stored

    def scale(self, factor: torch.Tensor, how: str) -> None:
        self.edit_stored(how).mul_(factor)

    def zero(self, how: str) -> None:
        self.edit_stored(how)
        self._clear()

    def forget(self, zeroes: bool) -> None:
        self.leave_copy()
        self._clear()

    def _clear(self) -> None:
        with torch.inference_mode(False):
            self._used = self._local.new_empty(0, dtype=torch.int64)
            self._sums = self._local.new_empty(0, self.cut.shape[1])


class ShardedRows(Sharded):
    """A table's `grad`."""

    sharded_values: TableGradient

    @property
    def is_sparse(self) -> bool:
        return self.sharded_values.is_sparse and is_asked_by_sparse_rule()

    def coalesce(self) -> torch.Tensor:
        if not is_asked_by_sparse_rule():
            return self
        gradient = self.sharded_values
        # A rank that owns none of the rows goes no further, so all begin their edit here.
        gradient.model.weights[gradient.index].edit("updated by rows")
        return gradient.own_rows()

    def _refuse_parts(self) -> NoReturn:
        raise UsageError(
            f"{self.sharded_values.name} is sharded, so it has no indices and values. Use it as a "
            "dense tensor, as torch.nn.utils.clip_grad_norm_ does."
        )

    indices = values = _indices = _values = _refuse_parts
