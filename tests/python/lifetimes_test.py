"""Several models in one job, and their memory."""

import copy
import ctypes
import gc
import mmap
import weakref
from functools import partial
from pathlib import Path

import shardlib.torch as slt
import torch
from harness import DEVICE, Case, Run, made, whole
from nets import WIDTH, Block, Net, features
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


def pair():
    return nn.ModuleList(nn.Sequential(Block(), Block(), nn.Linear(WIDTH, WIDTH)) for _ in range(2))


def shard_each(models, **options):
    for model in models:
        slt.fully_shard(model, **options)
    return models


class SeveralModels(Case):
    def test_a_generator_and_its_critic(self):
        def train(run):
            generator, critic = run.model
            optimizers = [run.optimizer(model.parameters()) for model in run.model]

            def critic_loss(_rank):
                fake = generator(features()).detach()
                return critic(fake).sigmoid().mean() - critic(features()).sigmoid().mean()

            def generator_loss(_rank):
                return -critic(generator(features())).sigmoid().mean()

            for step in range(3):
                for optimizer, loss_of in zip(
                    optimizers, (generator_loss, critic_loss), strict=True
                ):
                    critic.requires_grad_(step != 1 or loss_of is critic_loss)
                    optimizer.zero_grad()
                    run.loss(loss_of).backward()
                    run.clip()
                    optimizer.step()

        self.compare(pair, train, shard=shard_each)

    def test_a_frozen_teacher_that_follows_its_student(self):
        def make():
            models = pair()
            models[1].requires_grad_(False)
            return models

        def train(run):
            student, teacher = run.model

            def loss_of(_rank):
                x = features()
                return (student(x) - teacher(x)).square().mean()

            for _ in run.steps(run.optimizer(student.parameters()), loss_of):
                for kept, new in zip(teacher.parameters(), student.parameters(), strict=True):
                    kept.data.mul_(0.9).add_(new.data, alpha=0.1)

        self.compare(make, train, shard=shard_each)

    def test_an_average_in_a_deep_copy(self):
        def train(run):
            average = AveragedModel(run.model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
            self.assertIs(type(average.module.head.weight), nn.Parameter)
            for _ in run.steps():
                average.update_parameters(run.model)
            run.loss(average)
            for parameter in average.parameters():
                run.note("an average", parameter)

        self.compare(Net, train)

    def test_a_deep_copy_can_be_sharded_in_turn(self):
        def train(run):
            run.train(count=1)
            other = copy.deepcopy(run.model)
            if run.is_sharded:
                slt.fully_shard(other)
            optimizer = run.optimizer(other.parameters())
            run.loss(other).backward()
            optimizer.step()
            run.loss(other)
            run.loss()

        self.compare(Net, train)


def large():
    return nn.Linear(1999, 1801)


def large_loss(model, _rank=0):
    return model(features(1, 1999)).square().mean()


def bytes_in_use():
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total - free
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class Memory(Case):
    def test_a_deleted_model_gives_its_memory_back(self):
        def use():
            run = Run(slt.fully_shard(made(large), param_dtype=torch.bfloat16))
            run.train(loss_of=partial(large_loss, run.model), count=1)
            return weakref.ref(run.model.weight.sharded_values.bank)

        usages = []
        for _ in range(3):
            bank = use()
            gc.collect()
            self.assertIsNone(bank())
            slt.barrier()
            usages.append(bytes_in_use())
        # A rank's weights alone would be more.
        self.assertLess(usages[2] - usages[0], 4 << 20)

    def test_a_deleted_table_goes_too(self):
        net = made(Net)
        Run(slt.fully_shard(net, tables=[net.embedding])).train(count=1)
        table = weakref.ref(net.embedding.weight.sharded_values)
        del net
        gc.collect()
        self.assertIsNone(table())

    def test_a_parameter_outlasts_its_model(self):
        weight = slt.fully_shard(made(Net)).head.weight
        gc.collect()
        self.assert_close(whole(weight), whole(made(Net).head.weight), 0)

    def test_steps_leave_no_tensors_behind(self):
        run, counts = Run(slt.fully_shard(made(Net), param_dtype=torch.bfloat16)), []
        gc.disable()
        self.addCleanup(gc.enable)
        for _ in run.steps(count=5):
            run.notes.clear()
            counts.append(sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects()))
        self.assertEqual(counts[-1], counts[1])
