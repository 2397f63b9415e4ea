"""A parameter that stays cut by rows. Ids go to the owners of their rows, and gradients too."""

from collections.abc import Callable
from enum import IntEnum
from itertools import pairwise
from typing import Any, NoReturn

import torch

from shardlib.errors import UsageError
from shardlib.torch._job import digest, is_in_backward
from shardlib.torch._model import ShardedModel, require_trainable
from shardlib.torch._table_gradient import TableGradient
from shardlib.torch._table_store import Bags, Store
from shardlib.torch._values import exchange_cuts
from shardlib.torch._weights import Weights, require_same_edits

# The elements that are filled at a time.
_PIECE = 1 << 20


class _Service(IntEnum):
    LOOK_UP = 0
    RETURN_GRADIENT = 1
    REFUSE = 2


class Table(Weights):
    """Ranks that ask for the same service are served together, each with its own ids."""

    gradient: TableGradient

    def __init__(
        self,
        model: ShardedModel,
        index: int,
        names: list[str],
        parameter: torch.Tensor,
        compute_dtype: torch.dtype,
        is_sparse: bool,
        folder: bytes | None,
    ) -> None:
        """At a meeting. It starts with rank 0's values."""
        super().__init__(model, index, names, parameter, compute_dtype)
        self.number = self.job.register(self)
        self._store = Store(self.job, names[0], parameter.shape, parameter.dtype, folder)
        self._local = self._store.local
        (self.cut,) = exchange_cuts(self.job, [parameter.shape], [self._store.run])
        self.gradient = TableGradient(self, is_sparse)
        # What this rank brings to the service that it is waiting for.
        self._requests: dict[int, Any] = {}
        self.is_filled = False
        if not parameter.is_meta:
            whole = parameter.detach().reshape(-1)
            self.fill(lambda start, stop: whole[start:stop].clone())

    def fill(self, piece_of: Callable[[int, int], torch.Tensor]) -> None:
        """At a meeting: takes rank 0's pieces one by one, so that no rank holds the whole."""
        local, own, size = self.edit("filled", True), self.cut.own, self.cut.shape.numel()
        # The last piece is the longest, since PyTorch draws a short one by another method.
        for start, stop in pairwise([0, *range(_PIECE, size - _PIECE, _PIECE), size]):
            piece = piece_of(start, stop)
            self.job.broadcast(piece)
            kept = piece[max(own.start - start, 0) : max(own.stop - start, 0)]
            local[max(start - own.start, 0) :][: len(kept)].copy_(kept)

    def sum_rows(self, bags: Bags) -> torch.Tensor:
        """A row of float32 for each bag."""
        return self._ask(_Service.LOOK_UP, bags)

    def return_gradient(self, bags: Bags, gradient: torch.Tensor) -> None:
        """Takes this rank's own gradient of what `sum_rows` gave, within a backward pass."""
        self._join_pass()
        self._ask(_Service.RETURN_GRADIENT, (bags, gradient))
        self.model.reached[self.index] = True

    def add_gradient(self, gradient: torch.Tensor) -> None:
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            ids, rows = gradient._indices()[0].contiguous(), gradient._values()
        else:
            ids, rows = torch.arange(len(gradient), device=gradient.device), gradient.to_dense()
        self.return_gradient(Bags.one_each(ids), rows)

    def refuse(self, fault: str) -> NoReturn:
        """Raises on every rank, although only this one may have a bad batch."""
        self._ask(_Service.REFUSE, UsageError(f"a lookup in {self.name} {fault}"))
        raise AssertionError("the service raises")

    def serve(self, service: int, _subject: float) -> Any:
        request = self._requests.get(service)
        with torch.inference_mode(False), torch.no_grad():
            if service == _Service.LOOK_UP:
                self._require_filled()
                if self._store.is_open:
                    require_same_edits(self.job, [self])
                return self._store.sum_rows(request)
            if service == _Service.RETURN_GRADIENT:
                require_trainable(self.name, self.dtype)
                return self.gradient.add(*self._store.return_gradient(*request or (None, None)))
            with self.job.together():
                if request is not None:
                    raise request

    def _ask(self, service: _Service, request: Any) -> Any:
        self._requests[service] = request
        try:
            return self.job.ask(self, service, 0, self.index if is_in_backward() else -self.index)
        finally:
            del self._requests[service]

    def _begin_edit(self, how: str) -> None:
        self._require_filled()
        if not self._store.is_open:
            self.job.meet(f"an edit of {self.name}")
            self._store.open()
        self.edits = digest(how, self.edits)
