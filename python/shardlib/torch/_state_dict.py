"""`state_dict` and `load_state_dict` of a sharded module.

PyTorch's state dict is the model's own memory: an edit of it reaches the model, and it follows the
training. Ours lends a plain copy of each parameter, and keeps both promises. An edit of the copy is
written to the shards before their next use. When the shards change, the copy turns into a sharded
alias of its parameter.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardlib.errors import UsageError
from shardlib.torch._elementwise import checksum
from shardlib.torch._job import Job, Pause
from shardlib.torch._modules import weights_of
from shardlib.torch._tensor import Sharded, trade_places
from shardlib.torch._weights import Weights


class _Loan:
    """A whole copy of a parameter.

    Its memory is marked as copy-on-write, with no other owner. PyTorch clears that mark at any
    access that could write, even through `.data`, so an untouched copy is checked at no cost.
    An array of NumPy or DLPack clears it only when it is made. So the mark is not set again while
    anything that could be one has the memory, and meanwhile each check takes a checksum.
    """

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.is_current = True
        self.is_edited = False
        # Whether its mark was ever cleared, and whether it has been left so.
        self._was_opened = self._is_exposed = False
        self._whole = weights.whole()
        self._checksum = checksum(self._whole)
        self._storage = self._whole.untyped_storage()
        self._own_uses = self._uses()
        # By their geometry, the tensors that were lent, each with the alias that it stands for.
        self._lent: dict[Any, tuple[weakref.ref[torch.Tensor], Sharded]] = {}
        self._mark()
        weights.before_edit = self._recall

    @property
    def is_held(self) -> bool:
        return self._uses() > self._own_uses

    def lend(self, alias: Sharded) -> torch.Tensor:
        geometry = alias.shape, alias.stride(), alias.storage_offset(), alias.dtype
        plain = self._lent[geometry][0]() if geometry in self._lent else None
        if plain is None or not self._stands_for(plain, alias):
            plain = alias.over(self._whole).detach()
            self._lent[geometry] = weakref.ref(plain), alias.viewed(alias.outline)
        return plain

    @property
    def is_costly_to_check(self) -> bool:
        return self._is_exposed and self.is_held

    def look_for_edits(self) -> None:
        if not self.is_current:
            self._lent.clear()
        # A bare address has no holder to be seen, so the last check never trusts a second mark.
        if torch._C._is_cow_tensor(self._whole) and (self.is_held or not self._was_opened):
            return
        before, self._checksum = self._checksum, checksum(self._whole)
        self.is_edited |= self._checksum != before
        self._was_opened, self._is_exposed = True, self._has_other_holders()
        if not self._is_exposed:
            self._mark()

    def write_through(self) -> None:
        if not self.is_edited:
            return
        self.is_edited = False
        weights = self.weights
        if not self.is_current:
            raise UsageError(
                f"a view or an array of {weights.name} from state_dict() was edited, but the "
                "parameter has changed since that was taken. Edit the parameter itself, or for a "
                "copy use .clone()."
            )
        weights.before_edit = None
        run = weights.cut.part_of(self._whole.view(weights.cut.shape))
        weights.edit(self._checksum, overwrites=True).copy_(run)
        weights.before_edit = self._recall

    def end(self) -> None:
        if self.is_current:
            self.weights.before_edit = None

    def _uses(self) -> int:
        return int(torch._C._storage_Use_Count(self._storage._cdata))

    def _has_other_holders(self) -> bool:
        """An array holds a tensor of its own, or one that was lent."""
        lent = [
            plain
            for reference, alias in self._lent.values()
            if (plain := reference()) is not None and self._stands_for(plain, alias)
        ]
        return self._uses() > self._own_uses + len(lent) or any(t._use_count() > 1 for t in lent)

    def _mark(self) -> None:
        if not (self._whole.is_cpu and self._whole.is_shared()):
            torch._lazy_clone(self._whole)

    def _stands_for(self, plain: torch.Tensor, alias: Sharded) -> bool:
        return not plain.requires_grad and bool(plain.is_set_to(alias.over(self._whole)))

    def _recall(self) -> None:
        """The aliases keep the old memory until the next check, since an operation may use it."""
        self.end()
        self.is_current = False
        for reference, alias in self._lent.values():
            if (plain := reference()) is None or not self._stands_for(plain, alias):
                continue
            if alias.sharded_values is not self.weights:  # `.data =` has left it the old values
                self._own_uses = self._uses()
                continue
            trade_places(plain, alias)


class _Lender:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._loans: list[_Loan] = []
        self._is_listing = False
        job.check_loans = self._check

    def state_dict(self, method: Any, args: Any, kwargs: Any) -> Any:
        if self._is_listing:
            return method(*args, **kwargs)
        self._is_listing = True
        try:
            self._job.settle()
            listed = method(*args, **kwargs)
            with torch.inference_mode(False):
                self._lend(listed)
        finally:
            self._is_listing = False
        return listed

    def _lend(self, listed: dict[str, Any]) -> None:
        loans = {loan.weights: loan for loan in self._loans if loan.is_current}
        is_shared_work = False
        for key, alias in listed.items():
            weights = alias.sharded_values if type(alias) is Sharded else None
            # A tensor with no values stays an alias, which can be filled but not read.
            if not isinstance(weights, Weights) or not weights.is_filled:
                continue
            if alias.numel() == 0 or alias.read_dtype != weights.dtype:
                listed[key] = alias.full_tensor()
                continue
            if weights not in loans:
                self._loans.append(loans.setdefault(weights, _Loan(weights)))
            listed[key] = loans[weights].lend(alias)
            is_shared_work |= not weights.cut.is_replicated
        if is_shared_work and not self._job.is_computing:
            self._job.pause(Pause.FORWARD)  # another rank may lack a copy that this one has kept

    def _check(self, used: Iterable[object] | None) -> None:
        if self._is_listing or not self._loans:
            return
        wanted = None if used is None else set(used)
        put_off = []
        with torch.inference_mode(False):
            for loan in self._loans:
                can_wait = wanted is not None and loan.weights not in wanted
                if can_wait and loan.is_costly_to_check:
                    put_off.append(loan)
                else:
                    loan.look_for_edits()
            if any(loan.is_edited for loan in self._loans):
                for loan in put_off:  # all ranks must write their edits in one order
                    loan.look_for_edits()
                for loan in self._loans:
                    loan.write_through()
        kept = []
        for loan in self._loans:
            kept.append(loan) if loan.is_held else loan.end()
        self._loans = kept


_lender_of = functools.cache(_Lender)


def state_dict(job: Job, _module: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _lender_of(job).state_dict(method, args, kwargs)


def load_own_tensors(module: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> None:
    """With `assign=True` PyTorch puts other parameters in place, so their values are moved over."""
    sharded = {name: p for name, p in dict.items(module._parameters) if weights_of(p) is not None}
    method(*args, **kwargs)
    assigned = {name: dict.get(module._parameters, name) for name in sharded}
    module._parameters.update(sharded)
    for name, parameter in sharded.items():
        if (other := assigned[name]) is None or other is parameter:
            continue
        if other.dtype != parameter.dtype or other.is_meta:
            raise UsageError(
                f"{parameter.sharded_values.name} is sharded, so assign=True cannot make it a "
                f"{other.dtype} tensor on '{other.device}'. Leave that option out."
            )
        parameter.data = other.detach().to(parameter.device)
