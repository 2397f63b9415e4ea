"""A tensor's elements, of which each rank holds one run."""

import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from shardlib.torch._job import Job, digest


class Run(NamedTuple):
    """The row-major elements that one rank holds. A replica is not primary."""

    start: int
    stop: int
    is_primary: bool


@dataclass(frozen=True)
class Cut:
    """How a tensor is cut: each rank's run. Tensors of one cut combine without communication."""

    shape: torch.Size
    runs: tuple[Run, ...]
    own: Run = field(compare=False)

    @cached_property
    def is_replicated(self) -> bool:
        return all(run.stop - run.start == self.shape.numel() for run in self.runs)

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.expand(self.shape).reshape(-1)[self.own.start : self.own.stop]


def exchange_cuts(job: Job, shapes: Sequence[torch.Size], own: Sequence[Run]) -> list[Cut]:
    """At a meeting."""
    layout = struct.Struct("qq?")
    packed = job.all_gather(b"".join(layout.pack(*run) for run in own))
    by_rank = [[Run(*run) for run in layout.iter_unpack(runs)] for runs in packed]
    return list(map(Cut, shapes, zip(*by_rank, strict=True), own))


class Values:
    """This rank's run of a tensor, such as an optimizer's moment.

    Until `make_known`, other ranks cannot tell which one a rank means, so all read it together.
    """

    # A digest of the edits that have made this rank's run.
    edits = 0
    # Its number as a server, if it is one.
    number = 0

    def __init__(self, job: Job, name: str, cut: Cut, local: torch.Tensor) -> None:
        self.job = job
        self.name = name
        self.cut = cut
        self._local = local
        self.link: Callable[[], Link | None] = lambda: None

    @property
    def model(self) -> object:
        """What has the values' memory, unless they have it themselves."""
        return None

    @property
    def dtype(self) -> torch.dtype:
        return self._local.dtype

    @property
    def local(self) -> torch.Tensor:
        """The run, in one dimension, to read."""
        return self._local

    def edit(self, how: str, overwrites: bool = False) -> torch.Tensor:
        """The run, to write. Every rank makes the same edits, and says `how` in the same words."""
        self.edits = digest(how, self.edits)
        return self.local

    def scale(self, factor: torch.Tensor, how: str) -> None:
        self.edit(how).mul_(factor)

    def gather(self) -> torch.Tensor:
        """At a meeting: a copy of the whole tensor, in one dimension."""
        if self.cut.is_replicated:
            return self.local.clone()
        whole = self.local.new_empty(self.cut.shape.numel())
        self.cut.part_of(whole.view(self.cut.shape)).copy_(self.local)
        for rank, run in enumerate(self.cut.runs):
            if run.is_primary:
                self.job.broadcast(whole[run.start : run.stop], rank)
        return whole

    def whole(self) -> torch.Tensor:
        """The same at any time."""
        if self.cut.is_replicated:
            return self.gather()
        return self.job.ask(self, 0) if self.number else self.serve(0, 0)

    def make_known(self) -> None:
        """Every rank calls it alike. One rank can then read it alone, to save it for example."""
        if not self.number and self.model is None:
            self.number = self.job.register(self)

    def serve(self, _service: int, _subject: float) -> Any:
        self.job.meet(
            f"a read of {self.name}",
            f"made the edits {self.edits:08x} to it",
            "Make each edit on every rank, with the same values.",
        )
        return self.gather()

    def is_at_hand(self, dtype: torch.dtype) -> bool:
        """Whether `read` would leave what was read before in place."""
        return False

    def fetch(self, dtype: torch.dtype) -> None:
        """Brings it to hand, if it can be."""

    def address(self, dtype: torch.dtype) -> int | None:
        """Where `read` finds it, unless that makes a copy."""
        return None

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        """Like `whole`, but it may be borrowed memory, which lasts until the next meeting."""
        return self.whole().to(dtype)

    def norm(self, order: float) -> torch.Tensor:
        return torch.linalg.vector_norm(self.whole(), order)

    def leave_copy(self) -> None:
        """Gives the tensors that refer to this a copy, because its memory will be reused."""
        if (link := self.link()) is not None:
            name = f"an earlier value of {self.name}"
            link.point_at(Values(self.job, name, self.cut, self.local.clone()))
        self.link = lambda: None


class Link:
    """What a tensor and all its views refer to their values through.

    Weights and gradients lie in memory that is reused. When PyTorch would give a parameter new
    memory and leave the old to its views, those views' link is pointed at a copy.
    """

    def __init__(self, values: Values) -> None:
        self.point_at(values)
        # Set by `a.data = b.data`, after which PyTorch would have the two in one memory.
        self.twin: Callable[[], Link | None] = lambda: None

    def point_at(self, values: Values) -> None:
        self.values = values
        values.link = weakref.ref(self)
