"""Plain tensors that train beside a sharded model, with an optimizer of their own."""

import unittest
from unittest import mock

import harness
import shardlib.torch as slt
import torch
import torch.distributed as dist
from harness import DEVICE, Case, Run, made, on_ranks, whole
from nets import WIDTH, Block, features
from shardlib.torch import _drift
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint


def body():
    return nn.Sequential(Block(), Block())


def linear():
    return made(lambda: nn.Linear(WIDTH, WIDTH), seed=1)


def train(model, optimizer, loss_of, steps=5, after=lambda: None):
    """Each rank draws its own batches."""
    own = slt.AdamW(model.parameters())
    for step in range(steps):
        torch.manual_seed(10 * step + slt.rank())
        loss_of(features(4, WIDTH)).square().mean().backward()
        own.step()
        optimizer.step()
        after()
        own.zero_grad()
        optimizer.zero_grad()


@on_ranks(2, 3)
class Drift(Case):
    def setUp(self):
        self.model, self.head = slt.fully_shard(made(body)), linear()
        self.optimizer = optim.SGD(self.head.parameters(), 0.1)

    def through_head(self, x):
        return self.head(self.model(x))

    def drift_is_refused(self, shape=(WIDTH, WIDTH)):
        parts = "drift_test.py, line", f"shape {shape}", "fully_shard on its module", "per_rank"
        return self.refused(slt.UsageError, *parts)

    def test_a_module_before_or_after_the_model(self):
        model = self.model
        for loss_of in (
            lambda head, x: head(model(x)),
            lambda head, x: model(head(x)),
            lambda head, x: head(model(x).detach()) + model(x),
            lambda head, x: checkpoint(head, model(x), use_reentrant=True),
            lambda head, x: head(checkpoint(model, x.requires_grad_(), use_reentrant=True)),
        ):
            head = linear()
            with self.drift_is_refused():
                optimizer = optim.SGD(head.parameters(), 0.1)
                train(model, optimizer, lambda x, f=loss_of, head=head: f(head, x), steps=2)

    def test_a_temperature_and_a_soft_prompt(self):
        temperature = torch.ones((), device=DEVICE, requires_grad=True)
        with self.drift_is_refused(()):
            train(self.model, optim.SGD([temperature]), lambda x: self.model(x) / temperature)
        prompt = nn.Parameter(features(2, WIDTH))
        with self.drift_is_refused((2, WIDTH)):
            train(self.model, optim.Adam([prompt]), lambda x: self.model(torch.cat([prompt, x])))

    def test_a_head_on_a_frozen_model(self):
        with self.drift_is_refused():
            train(self.model.requires_grad_(False), self.optimizer, self.through_head)

    def test_a_drift_that_starts_late(self):
        self.optimizer.param_groups[0]["lr"] = 0
        train(self.model, self.optimizer, self.through_head)
        self.optimizer.param_groups[0]["lr"] = 0.1
        with self.drift_is_refused():
            train(self.model, self.optimizer, self.through_head)

    def test_a_script_may_average_the_gradients_itself(self):
        def script(run):
            head = linear()
            optimizer = optim.SGD(head.parameters(), 0.1)
            for _ in run.steps(loss_of=lambda _rank: head(run.model(features())).square().mean()):
                for parameter in head.parameters():
                    parameter.grad = run.mean(parameter.grad)
                optimizer.step()
                optimizer.zero_grad()
            run.note("the head", head.weight)

        self.compare(body, script, copying_gather=False)

    def test_or_the_values_and_few_steps_are_checked(self):
        def average():
            for parameter in self.head.parameters():
                parameter.data.copy_(slt.mean(parameter))

        with mock.patch.object(_drift, "checksum", wraps=_drift.checksum) as checksum:
            train(self.model, self.optimizer, self.through_head, steps=20, after=average)
        checked = [call.args[0].is_set_to(self.head.weight) for call in checksum.call_args_list]
        self.assertEqual(sum(checked), len([1, 2, 4, 8, 16]))
        self.assertFalse(self.head.weight._post_accumulate_grad_hooks)

    def test_each_rank_may_optimise_its_own_input(self):
        def attack(model, kind):
            torch.manual_seed(slt.rank())
            x, change = features(), kind(torch.zeros(3, WIDTH, device=DEVICE))
            optimizer = optim.SGD([change], 0.1, maximize=True)
            for _ in range(5):
                optimizer.zero_grad()
                model((x + change).tanh()).square().sum().backward()
                optimizer.step()
            return whole(change)

        for trains in True, False:
            self.model.requires_grad_(trains)
            for kind in nn.Parameter, torch.Tensor.requires_grad_:
                self.assert_close(attack(self.model, kind), attack(made(body), kind))

    def test_a_model_with_a_backward_of_its_own_stays_plain(self):
        def fit(head, optimizer, steps):
            for step, _ in enumerate(steps):
                torch.manual_seed(10 * step + slt.rank())
                optimizer.zero_grad()
                head(features()).square().mean().backward()
                optimizer.step()
            return whole(head.weight)

        run, alone = Run(self.model), linear()
        expected = fit(alone, optim.SGD(alone.parameters(), 0.1), range(5))
        steps = run.steps(loss_of=lambda _rank: self.model(features()).sum(), count=5)
        self.assert_close(fit(self.head, self.optimizer, steps), expected, 0)

    def test_one_rank_may_train_a_head_alone(self):
        before = whole(self.head.weight)
        if slt.rank() == 0:
            for _ in range(3):
                with torch.no_grad():
                    x = self.model(features())
                self.head(x).sum().backward()
                self.optimizer.step()
        slt.barrier()
        self.assertEqual(whole(self.head.weight).equal(before), slt.rank() != 0)

    def test_copies_may_be_meant_to_differ(self):
        self.assertIs(slt.per_rank(self.head), self.head)
        train(self.model, self.optimizer, self.through_head)
        self.assertGreater((self.head.weight - slt.mean(self.head.weight)).abs().max(), 1e-3)
        with self.refused(slt.UsageError, "only what is plain"):
            slt.per_rank(self.model)
        with self.refused(slt.UsageError, "generator", "a tensor or a module"):
            slt.per_rank(self.head.parameters())


class BesideTorchDistributed(unittest.TestCase):
    def test_a_head_under_ddp(self):
        def script():
            rendezvous = (harness.SCRATCH / "drift-rendezvous").as_uri()
            dist.init_process_group("gloo", rendezvous, rank=slt.rank(), world_size=2)
            model = slt.fully_shard(made(body))
            head = nn.parallel.DistributedDataParallel(made(body, seed=1))
            # Within it, each rank steps other parameters of the same shapes.
            optimizer = ZeroRedundancyOptimizer(head.parameters(), optim.SGD, lr=0.1)
            train(model, optimizer, lambda x: head(model(x)))
            weight = head.module[0].up.weight
            print(weight.equal(slt.mean(weight)), weight.equal(made(body, seed=1)[0].up.weight))

        self.assertEqual(harness.run_job(script, 2), [(0, "True False\n")] * 2)
