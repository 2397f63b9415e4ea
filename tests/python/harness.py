"""What the tests of the package build on.

The tests of a `Case` run on every rank of a job of 1, then 2, then 3 ranks. Those of a plain
`unittest.TestCase` run once, afterwards, in a process that has not connected, and may call
`run_job`. A file does no more at its top than import, since the ranks are forked after that.
"""

import contextlib
import copy
import os
import unittest
from pathlib import Path

import processes
import shardlib.torch as slt
import torch
from torch import nn

DEVICE = torch.device(os.environ.get("SHARDLIB_TEST_DEVICE", "cpu"))
MOST_RANKS = torch.cuda.device_count() if DEVICE.type == "cuda" else 3
STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard")
# A folder that all ranks of all jobs share. It is set before any test is imported.
SCRATCH: Path


def connect():
    if DEVICE.type == "cuda":
        torch.cuda.set_device(int(os.environ["RANK"]))
        torch.backends.cudnn.allow_tf32 = False
    slt.init(DEVICE)


def run_job(script, ranks):
    """Runs `script()` as a job of its own. Returns each rank's `status` and `output`."""
    if ranks > MOST_RANKS:
        raise unittest.SkipTest(f"it needs {ranks} GPUs")
    return processes.run_to_the_end(lambda: (connect(), script()), ranks)


def on_ranks(*sizes):
    """Limits a test or a `Case` to the jobs of these sizes."""

    def limit(test):
        test.sizes = sizes
        return test

    return limit


def whole(tensor):
    """A plain copy on the CPU."""
    return tensor.detach().clone().cpu()


class Run:
    """What a training function is given. This one is for the sharded model."""

    is_sharded = True
    AdamW = slt.AdamW

    def __init__(self, model):
        self.model = model
        self.notes = {}
        self._losses = 0

    def note(self, name, value):
        """Keeps a tensor or a number, which must come out the same in both runs."""
        self.notes[f"{name} (note {len(self.notes)})"] = whole(torch.as_tensor(value))

    def loss(self, loss_of=None):
        """The loss to call backward on. `loss_of(rank)` is one rank's, by default `model(rank)`.

        It is seeded for that rank and this call, so it may draw its own data.
        """
        self._losses += 1
        loss = self._combined(loss_of or self.model)
        torch.manual_seed(-self._losses)  # so that both runs go on to draw the same
        return loss

    def mean(self, loss):
        """The mean over the ranks of what `loss` returned."""
        return slt.mean(loss)

    def clip(self, limit=0.5, order=2.0):
        self.note("the norm", nn.utils.clip_grad_norm_(self.model.parameters(), limit, order))

    def optimizer(self, parameters=None, **options):
        """Its epsilon keeps it from magnifying the rounding of gradients that are really zero."""
        parameters = self.model.parameters() if parameters is None else parameters
        return self.AdamW(parameters, **{"lr": 1e-2, "eps": 1e-3} | options)

    def steps(self, optimizer=None, loss_of=None, count=3):
        """Trains as most scripts do, and yields the number of each step after it."""
        optimizer = optimizer or self.optimizer()
        for step in range(count):
            self.loss(loss_of).backward()
            self.clip()
            optimizer.step()
            optimizer.zero_grad()
            yield step

    def train(self, *arguments, **options):
        for _ in self.steps(*arguments, **options):
            pass

    def _combined(self, loss_of):
        return self._loss_on(slt.rank(), loss_of)

    def _loss_on(self, rank, loss_of):
        torch.manual_seed(100 * self._losses + rank)
        loss = loss_of(rank)
        if rank == slt.rank():
            self.note("the loss", loss)
        return loss


class PlainRun(Run):
    """One process does the work of all ranks, and averages their losses. Each has its buffers."""

    is_sharded = False
    AdamW = torch.optim.AdamW

    def __init__(self, model):
        super().__init__(model)
        self._buffers = {}

    def mean(self, loss):
        return loss.detach()

    def _combined(self, loss_of):
        losses = {}
        # This rank comes last, so that the others' buffers start as its own are now.
        for rank in sorted(range(slt.world_size()), key=lambda rank: rank == slt.rank()):
            with contextlib.nullcontext() if rank == slt.rank() else self._buffers_of(rank):
                losses[rank] = self._loss_on(rank, loss_of)
        return torch.stack([losses[rank] for rank in sorted(losses)]).mean()

    @contextlib.contextmanager
    def _buffers_of(self, rank):
        own = {module: module._buffers for module in self.model.modules()}
        for module, buffers in own.items():
            module._buffers = copy.deepcopy(buffers) | self._buffers.get((rank, module), {})
            self._buffers[rank, module] = module._buffers
        try:
            yield
        finally:
            for module, buffers in own.items():
                module._buffers = buffers


def made(make, seed=0):
    """`make()`, on the device, and alike on all ranks."""
    torch.manual_seed(seed)
    return make().to(DEVICE)


def _notes_of(run, train):
    train(run)
    named = (*run.model.named_parameters(), *run.model.named_buffers())
    return run.notes | {f"'{name}' at the end": whole(tensor) for name, tensor in named}


class Case(unittest.TestCase):
    sizes = (1, 2, 3)

    def suits(self, size):
        return size in getattr(getattr(self, self._testMethodName), "sizes", self.sizes)

    def assert_close(self, actual, expected, tolerance=2e-5):
        """For tensors, or lists or dictionaries of them. No NaN passes."""
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)

    def compare(self, make, train=Run.train, *, tolerance=2e-5, shard=slt.fully_shard, **options):
        """Runs `train(run)` on `make()`, plain and sharded, and compares the notes and weights.

        The options are `shard`'s. Without a `copying_gather`, it tries both ways to gather.
        """
        expected = _notes_of(PlainRun(made(make)), train)
        for copies in [options.pop("copying_gather")] if "copying_gather" in options else (0, 1):
            with self.subTest(copying_gather=bool(copies), **options):
                model = shard(made(make), copying_gather=bool(copies), **options)
                self.assert_close(_notes_of(Run(model), train), expected, tolerance)

    @contextlib.contextmanager
    def refused(self, kind, *parts):
        """The block must raise just this class, with all these parts in its message."""
        with self.assertRaises(kind) as caught:
            yield
        self.assertIs(type(caught.exception), kind)
        for part in parts:
            self.assertIn(part, str(caught.exception))
