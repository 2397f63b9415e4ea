"""The parameters of one `fully_shard`, and the collective work on them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardlib.errors import UsageError
from shardlib.torch._bank import Array, Bank, Dtypes, Options
from shardlib.torch._job import Job
from shardlib.torch._ranks import Reduction
from shardlib.torch._tensor import Sharded, all_of, trade_places
from shardlib.torch._values import Values, exchange_cuts
from shardlib.torch._weights import BankedWeights, Gradient, Service, Weights, require_same_edits


def require_trainable(name: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.bfloat16):
        raise UsageError(
            f"{name} is {dtype}, and shardlib trains only float32 and bfloat16. Call model.float() "
            "before fully_shard, which takes a param_dtype to compute in 16 bits."
        )


class ShardedModel:
    """It refers to no module, and to parameters only weakly, so it goes when they have gone.

    Its methods are called at a meeting.
    """

    def __init__(self, job: Job, options: Options) -> None:
        self.job = job
        self.number = job.register(self)
        self.options = options
        self.weights: list[Weights] = []
        self.banks: list[Bank] = []
        self.is_in_pass: bool = False
        # For each parameter, whether this rank has given it a gradient in this pass.
        self.reached: bytearray = bytearray()
        # The parameters that had a gradient when this pass began.
        self._continued: set[int] = set()
        # Until the next pass, another rank may save it although this one's optimizer has gone.
        self.stepped_state: set[Values] = set()
        # By order, for each parameter.
        self.gradient_norms: dict[float, torch.Tensor] = {}

    def build(self, whole_of: Callable[[Weights], torch.Tensor | None]) -> None:
        """Makes new banks, and fills them one tensor at a time."""
        members: dict[Dtypes | None, list[BankedWeights]] = {}
        for weights in self._banked():
            members.setdefault(self._dtypes_of(weights), []).append(weights)
        banks = [
            Bank(self.job, [weights.declared for weights in stored], dtypes, self.options)
            for dtypes, stored in members.items()
        ]
        for bank, stored in zip(banks, members.values(), strict=True):
            runs = [bank.shard(number, Array.VALUES)[1] for number in range(len(stored))]
            cuts = exchange_cuts(self.job, [weights.declared.shape for weights in stored], runs)
            for number, (weights, cut) in enumerate(zip(stored, cuts, strict=True)):
                whole = whole_of(weights)
                weights.place(bank, number, cut, stored[bank.unit_of[number].members[0]].index)
                weights.is_filled = False
                if whole is not None:
                    weights.edit("filled", overwrites=True).copy_(cut.part_of(whole))
        self.banks = banks

    def require_same_edits(self) -> None:
        require_same_edits(self.job, [*self.weights, *self._gradients()])

    def serve(self, service: int, subject: float) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            if service == Service.BEGIN_PASS:
                return self._begin_pass()
            if service == Service.GRADIENT_NORMS:
                return self._measure_gradients(subject)
            weights = self.weights[int(subject)]
            if service in (Service.GATHER_WEIGHTS, Service.GATHER_GRADIENT):
                source = weights if service == Service.GATHER_WEIGHTS else weights.gradient
                assert source is not None
                require_same_edits(self.job, [source])
                return source.gather()
            assert isinstance(weights, BankedWeights)
            if weights.bank.is_open:
                require_same_edits(self.job, [w for w in self._banked() if w.bank is weights.bank])
            if service == Service.LEND:
                return weights.bank.lend(weights.unit)
            if weights.bank.is_open and not self.is_in_pass:
                self._free_unwanted_gradients(weights.bank)
            return weights.bank.hold(weights.unit, service == Service.HOLD_FOR_BACKWARD)

    def adopt_gradients(self, parameters: Sequence[Sharded], accumulates: bool = False) -> None:
        """Moves gradients that the script has assigned into the shards."""
        for parameter in parameters:
            weights, assigned = parameter.sharded_values, parameter.grad
            assert isinstance(weights, Weights)
            gradient = weights.gradient
            if assigned is None or gradient is None or all_of(assigned) is gradient:
                continue
            is_plain = type(assigned) is torch.Tensor and not assigned.requires_grad
            if accumulates and is_plain and assigned._base is not None:
                raise UsageError(
                    f"{gradient.name} is a view of another tensor, which backward() cannot add "
                    "to. Leave `grad` None, or assign a clone."
                )
            gradient.leave_copy()
            adopted = gradient.wrapped().copy_(assigned.detach().to_dense())
            if accumulates and is_plain and assigned.layout == torch.strided:
                trade_places(assigned, adopted)  # the script may have kept it, to read the sum
                adopted = assigned
            parameter.grad = adopted

    def end_pass(self, has_failed: bool) -> list[Sharded]:
        """Returns the parameters that any rank has given a gradient."""
        for bank in self.banks:
            if bank.dtypes is not None:
                bank.open()
        self.is_in_pass = False
        by_rank = self.job.all_gather(bytes(self.reached))
        reached = []
        for weights, parameter, gradient in self._trained():
            if any(flags[weights.index] for flags in by_rank):
                gradient.is_zero = False
                if parameter.grad is None and not has_failed:
                    if weights.index in self._continued:
                        raise UsageError(
                            f"{gradient.name} was cleared during backward(), which was adding to "
                            "it. Clear it before or after that call."
                        )
                    parameter.grad = gradient.wrapped()
                elif parameter.grad is not None:
                    torch.autograd.graph.increment_version(parameter.grad)
                reached.append(parameter)
        return reached

    def _banked(self) -> list[BankedWeights]:
        return [weights for weights in self.weights if isinstance(weights, BankedWeights)]

    def _gradients(self) -> list[Gradient]:
        return [weights.gradient for weights in self.weights if weights.gradient is not None]

    def _parameters(self) -> Iterator[tuple[Weights, Sharded]]:
        for weights in self.weights:
            if (parameter := weights.parameter()) is not None:
                yield weights, parameter

    def _trained(self) -> Iterator[tuple[Weights, Sharded, Gradient]]:
        for weights, parameter in self._parameters():
            if weights.gradient is not None:
                yield weights, parameter, weights.gradient

    def _trained_in(self, bank: Bank | None) -> Iterator[tuple[Sharded, Gradient]]:
        """Tables are in no bank."""
        for weights, parameter, gradient in self._trained():
            if bank is (weights.bank if isinstance(weights, BankedWeights) else None):
                yield parameter, gradient

    def _free_unwanted_gradients(self, bank: Bank) -> None:
        """`zero_grad()` cannot do it, because another rank may still ask for them."""
        gradients = [gradient for _, gradient in self._trained_in(bank)]
        is_kept = any(gradient.link() is not None for gradient in gradients)
        if gradients and b"\1" not in self.job.all_gather(bytes([is_kept])):
            for gradient in gradients:
                gradient.forget(zeroes=False)
            self.gradient_norms.clear()
            bank.free_gradients()

    def _dtypes_of(self, weights: Weights) -> Dtypes | None:
        """A parameter that has ever trained keeps its master, so freezing it moves nothing."""
        parameter, master = weights.parameter(), weights.declared.dtype
        if weights.gradient is None and (parameter is None or not parameter.requires_grad):
            return None
        require_trainable(weights.name, master)
        return Dtypes(master, weights.compute_dtype if master == torch.float32 else master)

    def _begin_pass(self) -> None:
        self.job.meet(
            "backward()",
            "\n".join(
                f"{weights.name} {'trained' if parameter.requires_grad else 'frozen'}, "
                f"with {'no' if parameter.grad is None else 'a'} gradient"
                for weights, parameter in self._parameters()
            ),
            "Freeze parameters and clear gradients alike on every rank.",
        )
        self.require_same_edits()
        if any(w.gradient is None and p.requires_grad for w, p in self._parameters()):
            self._thaw()
        self.adopt_gradients([parameter for _, parameter in self._parameters()], accumulates=True)
        self._continued = {w.index for w, p in self._parameters() if p.grad is not None}
        for bank in (*self.banks, None):
            trained = [(p.grad, gradient) for p, gradient in self._trained_in(bank)]
            accumulates = any(kept is not None for kept, _ in trained)
            for kept, gradient in trained:
                gradient.forget(zeroes=accumulates) if kept is None else gradient.apply_factor()
            if bank is not None and trained and not accumulates:
                bank.free_gradients()
        self.gradient_norms.clear()
        self.stepped_state.clear()
        self.reached = bytearray(len(self.weights))
        self.is_in_pass = True

    def _thaw(self) -> None:
        """Frozen tensors have no room for a gradient, so the model is laid out anew."""
        links = {}
        for bank in self.banks:
            for parameter, gradient in self._trained_in(bank):
                if all_of(parameter.grad) is gradient:
                    links[gradient.index] = gradient.link()
                gradient.leave_copy()
        self.build(lambda old: old.gather().view(old.cut.shape) if old.is_filled else None)
        for index, link in links.items():
            moved = self.weights[index].gradient
            assert link is not None and moved is not None
            moved.edit("moved").copy_(moved.cut.part_of(link.values.gather().view(moved.cut.shape)))
            link.point_at(moved)

    def _measure_gradients(self, order: float) -> None:
        """All at once, since ranks hold different tensors, and would else wait in turn."""
        require_same_edits(self.job, self._gradients())
        zero = torch.zeros((), device=self.job.device)
        parts = [zero] * len(self.weights)
        for weights in self.weights:
            gradient = weights.gradient
            if gradient is None or gradient.is_zero or not gradient.cut.own.is_primary:
                continue
            if (stored := gradient.stored).numel():
                parts[weights.index] = _partial_norm(stored, order)
        own = torch.stack(parts).double()
        if order == math.inf:  # a maximum would drop a NaN
            both = torch.stack([own.nan_to_num(0, math.inf), own.isnan().double()])
            self.job.all_reduce(both, Reduction.MAX)
            self.gradient_norms[order] = both[0].masked_fill(both[1] > 0, math.nan)
        else:
            self.job.all_reduce(own)
            self.gradient_norms[order] = own ** (1 / order)


def _partial_norm(run: torch.Tensor, order: float) -> torch.Tensor:
    if order == 2 and run.dtype == torch.float32:
        return torch.dot(run, run)  # several times faster, and more exact
    norm = torch.linalg.vector_norm(run, order, dtype=torch.float32)
    return norm if order == math.inf else norm**order
