"""A parameter's values and its gradient."""

import weakref
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import TYPE_CHECKING

import torch

from shardlib.errors import UsageError
from shardlib.torch._bank import Array, Bank, Declared, Unit, Written
from shardlib.torch._job import Job, digest, is_in_backward
from shardlib.torch._tensor import Sharded, wrap
from shardlib.torch._values import Cut, Values

if TYPE_CHECKING:
    from shardlib.torch._model import ShardedModel


class Service(IntEnum):
    """What one rank can ask of a model. The subject is a parameter's index, but for a norm's."""

    HOLD_FOR_FORWARD = 0
    HOLD_FOR_BACKWARD = 1
    BEGIN_PASS = 2
    LEND = 3
    GATHER_WEIGHTS = 4
    GATHER_GRADIENT = 5
    GRADIENT_NORMS = 6


class _OfModel(Values):
    """The tensors keep the model, and this does not.

    Python's collector cannot see through autograd's nodes, so a cycle behind them would outlast a
    `gc.collect()`, and with it all the memory.
    """

    _model: "weakref.ref[ShardedModel]"

    @property
    def model(self) -> "ShardedModel":
        model = self._model()
        assert model is not None
        return model


def require_same_edits(job: Job, edited: Iterable[_OfModel]) -> None:
    """At a meeting. Each rank edits only its own run, so edits that differ would give a mixture."""
    job.meet(
        "a use of a sharded model",
        "\n".join(f"made the edits {each.edits:08x} to {each.name}" for each in edited),
        "Make each edit on every rank, with the same values: average what depends on a rank's "
        "data with slt.mean, and seed what is random alike. Read them after all have edited.",
    )


class Weights(_OfModel):
    """A parameter's values. They lie in a bank, or are a table."""

    def __init__(
        self,
        model: "ShardedModel",
        index: int,
        names: list[str],
        parameter: torch.Tensor,
        compute_dtype: torch.dtype,
    ) -> None:
        self.job = model.job
        self.name = f"'{names[0]}'"
        self.link = lambda: None
        self._model = weakref.ref(model)
        self.index = index
        self.declared = Declared(names, parameter.shape, parameter.dtype)
        self.parameter = weakref.ref(parameter)
        self.compute_dtype = compute_dtype
        # False on the meta device or after a failed load, until something has written all of it.
        self.is_filled = True
        self.trained_at_first: bool = parameter.requires_grad
        # Set while a state dict has a copy of the present values.
        self.before_edit: Callable[[], None] | None = None
        # None while it lies in the bank of frozen tensors.
        self.gradient: Gradient | None = None

    @property
    def local(self) -> torch.Tensor:
        self._require_filled()
        return self._local

    def edit(self, how: str, overwrites: bool = False) -> torch.Tensor:
        if self.before_edit is not None:
            self.before_edit()
        self.is_filled |= overwrites
        self._begin_edit(how)
        return self._local

    def edit_with_copy(self, how: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        """For a writer that also refreshes the compute copy, if there is one apart."""
        return self.edit(how), None

    def whole(self) -> torch.Tensor:
        self._require_filled()
        if self.cut.is_replicated:
            return self.gather()
        return self.job.ask(self.model, Service.GATHER_WEIGHTS, self.index, -self.index)

    def add_gradient(self, gradient: torch.Tensor) -> None:
        """Takes this rank's own gradient, within a backward pass."""
        raise NotImplementedError

    def _begin_edit(self, how: str) -> None:
        raise NotImplementedError

    def _join_pass(self) -> None:
        while not self.model.is_in_pass:
            self.job.ask(self.model, Service.BEGIN_PASS)

    def _require_filled(self) -> None:
        if not self.is_filled:
            raise UsageError(
                f"{self.name} has no values: it was made on the meta device, or a load has failed. "
                "Fill it with slt.load(folder, model), model.load_state_dict or torch.nn.init."
            )


class BankedWeights(Weights):
    """It has memory once `place` has been called, and again after each later call."""

    def place(self, bank: Bank, number: int, cut: Cut, first_of_unit: int) -> None:
        self.bank, self.number, self.cut = bank, number, cut
        self.unit: Unit = bank.unit_of[number]
        self._first_of_unit = first_of_unit
        self._local = bank.shard(number, Array.VALUES)[0]
        if bank.dtypes is not None:
            self.gradient = BankedGradient(self)
            self._copy = bank.shard(number, Array.COMPUTE_COPY)[0]

    def edit_with_copy(self, how: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.before_edit is not None:
            self.before_edit()
        self._begin_edit(how, Written.VALUES_AND_COPIES)
        return self._local, None if self._copy.dtype == self.dtype else self._copy

    def is_at_hand(self, dtype: torch.dtype) -> bool:
        return self.unit.is_held and self._unit_has(dtype)

    def fetch(self, dtype: torch.dtype) -> None:
        # A loop that reads and edits in turn would otherwise refresh the whole model each time.
        if not self._unit_has(dtype) or (self.bank.is_open and not self.job.is_computing):
            return
        while not self.unit.is_held:
            self._ask(Service.HOLD_FOR_BACKWARD if is_in_backward() else Service.HOLD_FOR_FORWARD)

    def address(self, dtype: torch.dtype) -> int | None:
        whole = self.read(dtype)
        is_lasting = self.is_at_hand(dtype) and whole is self.bank.whole_weights(self.number)
        return whole.data_ptr() if is_lasting else None

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        self._require_filled()
        self.fetch(dtype)
        if not self.is_at_hand(dtype):
            return self.whole().to(dtype)
        whole = self.bank.whole_weights(self.number)
        return whole if whole.dtype == dtype else whole.to(dtype)

    def add_gradient(self, gradient: torch.Tensor) -> None:
        self._reach()
        self.bank.add_gradient(self.number, gradient)

    def add_product(self, left: torch.Tensor, right: torch.Tensor) -> None:
        """Takes the gradient `left @ right`."""
        self._reach()
        self.bank.add_product(self.number, left, right)

    def _reach(self) -> None:
        self._join_pass()
        while not self.unit.is_lent:
            self._ask(Service.LEND)
        self.model.reached[self.index] = True

    def _ask(self, service: Service) -> None:
        """The rank that is furthest behind is served first, so that ranks fall into step."""
        first = self._first_of_unit
        self.job.ask(self.model, service, first, first if is_in_backward() else -first)

    def _unit_has(self, dtype: torch.dtype) -> bool:
        return self.bank.dtypes is None or self.bank.dtypes.compute in (dtype, self.dtype)

    def _begin_edit(self, how: str, written: Written = Written.VALUES) -> None:
        self._require_filled()
        if not self.bank.is_open:
            self.job.meet(f"an edit of {self.name}")
            self.bank.open()
        self.bank.written = max(self.bank.written, written)
        self.edits = digest(how, self.edits)


class Gradient(_OfModel):
    """The mean over the ranks. `parameter.grad` may be None although this holds an earlier one."""

    def __init__(self, weights: Weights) -> None:
        self.job, self.cut, self.index = weights.job, weights.cut, weights.index
        self.name = f"the gradient of {weights.name}"
        self.link = lambda: None
        self._model = weakref.ref(weights.model)
        self._dtype = weights.dtype
        self.is_zero = True

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def stored(self) -> torch.Tensor:
        """The run's elements in one dimension, of which zeros may be left out."""
        return self.local

    def wrapped(self) -> Sharded:
        """What `parameter.grad` is set to."""
        return wrap(self)

    def unscaled(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The run, and a number that it has still to be multiplied by."""
        return self.local, None

    def apply_factor(self) -> None:
        """Multiplies the run by that number now."""

    def require_complete(self) -> None:
        if self.model.is_in_pass:
            raise UsageError(
                f"{self.name} is not complete until backward() has returned. Use it after that."
            )

    def edit(self, how: str, overwrites: bool = False) -> torch.Tensor:
        self._note_edit(how)
        return self.local

    def forget(self, zeroes: bool) -> None:
        """Without `zeroes`, the caller frees the memory."""
        raise NotImplementedError

    def whole(self) -> torch.Tensor:
        if self.cut.is_replicated:
            return self.gather()
        self.require_complete()  # only this rank may be too early
        return self.job.ask(self.model, Service.GATHER_GRADIENT, self.index, -self.index)

    def norm(self, order: float) -> torch.Tensor:
        self.require_complete()
        if order not in self.model.gradient_norms:
            # It comes last, since a clip goes on to edit what another rank may still want to read.
            self.job.ask(self.model, Service.GRADIENT_NORMS, order, -len(self.model.weights))
        return self.model.gradient_norms[order][self.index].to(self.dtype, copy=True)

    def _note_edit(self, how: str) -> None:
        self.is_zero = False
        self.model.gradient_norms.clear()
        self.edits = digest(how, self.edits)


class BankedGradient(Gradient):
    """A run of its unit's slice, which is allocated when something needs it."""

    def __init__(self, weights: BankedWeights) -> None:
        super().__init__(weights)
        self._bank, self._unit = weights.bank, weights.unit
        self._offset = weights.bank.gradient_offset(weights.number)
        # Clipping only sets this, so that an update can apply it without a pass of its own.
        self._factor: torch.Tensor | None = None

    @property
    def local(self) -> torch.Tensor:
        self.apply_factor()
        return self.unscaled()[0]

    def unscaled(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        self.require_complete()
        start, own = self._offset, self.cut.own
        run = self._bank.gradients_of(self._unit)[start : start + own.stop - own.start]
        return run, self._factor

    def apply_factor(self) -> None:
        if self._factor is not None:
            self.unscaled()[0].mul_(self._factor)
        self._factor = None

    def scale(self, factor: torch.Tensor, how: str) -> None:
        self.require_complete()
        self.apply_factor()
        self._note_edit(how)
        self._factor = factor.to(self.job.device, torch.float32, copy=True)

    def forget(self, zeroes: bool) -> None:
        self.leave_copy()
        self._factor = None
        if zeroes and not self.is_zero:
            self.local.zero_()
        self.is_zero = True
