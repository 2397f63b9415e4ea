"""`slt.save` and `slt.load`."""

import copy
import random

import harness
import numpy
import shardlib.torch as slt
import torch
from harness import DEVICE, Case, PlainRun, Run, made, on_ranks, whole
from nets import Net
from torch import nn, optim
from transformers import get_cosine_schedule_with_warmup


def folder(name):
    return harness.SCRATCH / f"checkpoints-{name}"


def tied_net():
    net = Net()
    net.head.weight = net.embedding.weight
    return net


def weights(model):
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def train(model, optimizer, steps, scheduler=None):
    """All ranks draw one batch, so that any number of them takes the same steps."""
    for step in steps:
        torch.manual_seed(step)
        model(0).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()


def in_groups(model):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    return [
        {"params": matrices},
        {"params": [p for p in model.parameters() if p.dim() < 2], "lr": 3e-3},
    ]


def with_idle_layer():
    net = tied_net()
    net.idle = nn.Linear(3, 3)
    return net


RULES = {
    "AdamW": lambda groups: slt.AdamW(groups, 1e-2, eps=1e-3),
    "SGD": lambda groups: optim.SGD(groups, 1e-2, momentum=0.9),
    "NAdam": lambda groups: optim.NAdam(groups, 1e-2, eps=1e-3),
    "Adagrad": lambda groups: optim.Adagrad(groups, 1e-2, initial_accumulator_value=0.1),
    "Adafactor": lambda groups: optim.Adafactor(groups, 1e-2),
}


def plain_rule(rule, groups):
    return optim.AdamW(groups, 1e-2, eps=1e-3) if rule == "AdamW" else RULES[rule](groups)


def schedule(optimizer):
    return get_cosine_schedule_with_warmup(optimizer, 2, 9)


class Odd(nn.Module):
    """It has every kind of state that a module can have."""

    DTYPES = (torch.bool, torch.int64, torch.float64, torch.bfloat16, torch.float8_e4m3fn)

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 5)
        self.codes = nn.Parameter(torch.randint(99, (67, 3), dtype=torch.int16), False)
        self.phases = nn.Parameter(torch.randn(71, dtype=torch.complex128), False)
        self.nothing = nn.Parameter(torch.empty(0, 3))
        for number, dtype in enumerate((*self.DTYPES, torch.complex64)):
            self.register_buffer(f"buffer_{number}", torch.randn(3, 5).mul(3).round().to(dtype).t())
        self.register_buffer("count", torch.randint(1 << 60, ()))
        self.register_buffer("graph", torch.randn(3, 3).relu().to_sparse())
        self.history = [torch.rand(()).item()]

    def get_extra_state(self):
        return {"history": self.history}

    def set_extra_state(self, state):
        self.history = state["history"]


class Position:
    """A data loader's state."""

    def __init__(self, at=None):
        self.at = at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = int(state["at"])


class Resume(Case):
    def test_each_job_goes_on_from_the_one_before(self):
        """The jobs of 1, 2 and 3 ranks take two steps each, and shard in other ways."""
        size = slt.world_size()
        options = [{"strategy": "no_shard"}, {}, {"units": [], "strategy": "shard_grad_op"}]
        for rule, make in RULES.items():
            with self.subTest(rule):
                is_resumed = folder(f"{rule}-{size - 1}").exists()
                model = made(with_idle_layer, seed=int(is_resumed))
                optimizer = make(in_groups(slt.fully_shard(model, **options[size - 1])))
                scheduler, step = schedule(optimizer), 0
                if is_resumed:
                    step = slt.load(folder(f"{rule}-{size - 1}"), model, optimizer, scheduler)[
                        "step"
                    ]
                train(model, optimizer, range(step, step + 2), scheduler)
                slt.save(folder(f"{rule}-{size}"), model, optimizer, scheduler, step=step + 2)

                plain = made(with_idle_layer)
                reference = plain_rule(rule, in_groups(plain))
                train(plain, reference, range(step + 2), schedule(reference))
                self.assert_close(weights(model), weights(plain))

    @on_ranks(2, 3)
    def test_a_table_and_a_computing_dtype_resume_with_the_same_bits(self):
        def start(seed):
            net = made(Net, seed)
            slt.fully_shard(net, tables=[net.embedding], param_dtype=torch.bfloat16)
            return net, slt.AdamW(net.parameters(), 1e-2)

        first, second = start(0), start(1)
        train(*first, range(2))
        slt.save(folder("table"), *first)
        train(*second, range(1))
        slt.load(folder("table"), *second)
        for each in first, second:
            train(*each, range(2, 4))
        self.assert_close(weights(second[0]), weights(first[0]), 0)

    def test_gradients_are_kept_only_in_mid_accumulation(self):
        def restart(run, optimizer):
            if not run.is_sharded:
                return optimizer
            slt.save(folder("pending"), run.model, optimizer)
            run.model = slt.fully_shard(made(Net, seed=1))
            slt.load(folder("pending"), run.model, optimizer := run.optimizer())
            return optimizer

        def script(run):
            optimizer = run.optimizer()
            for clears in True, False, True:
                run.loss().backward()
                optimizer = restart(run, optimizer)
                run.loss().backward()
                optimizer.step()
                if clears:  # the resumed script starts after the `zero_grad` that followed the save
                    optimizer = restart(run, optimizer)
                    run.is_sharded or optimizer.zero_grad()

        self.compare(Net, script, copying_gather=False)

    def test_cleared_gradients_come_back_but_those_of_a_skipped_step_do_not(self):
        net = slt.fully_shard(made(Net))
        optimizer, scaler = slt.AdamW(net.parameters()), torch.amp.GradScaler(DEVICE.type)
        for factor in 1, float("inf"):
            scaler.scale(net(0) + factor * net.head.bias[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
            if factor == 1:
                optimizer.zero_grad(set_to_none=False)
            slt.save(folder("skipped"), net, optimizer, scaler)
            slt.load(folder("skipped"), net, optimizer, scaler)
            gradient = net.embedding.weight.grad
            self.assertTrue(not gradient.any() if factor == 1 else gradient is None)

    def test_freezing_and_added_groups_are_restored(self):
        def start():
            net = made(Net)
            net.blocks[0].requires_grad_(False)
            return net

        def script(run, resumes):
            net = run.model
            optimizer = run.optimizer([p for p in net.parameters() if p.requires_grad])
            if resumes:
                slt.load(folder("thawed"), net, optimizer)
            else:
                train(net, optimizer, range(1))
                net.blocks[0].requires_grad_(True)
                net.blocks[1].requires_grad_(False)
                optimizer.add_param_group({"params": net.blocks[0].parameters(), "lr": 0.03})
                train(net, optimizer, range(1, 2))
            if run.is_sharded and not resumes:
                return slt.save(folder("thawed"), net, optimizer)
            train(net, optimizer, range(2, 4))
            return weights(net)

        script(Run(slt.fully_shard(start())), False)
        resumed = script(Run(slt.fully_shard(start())), True)
        self.assert_close(resumed, script(PlainRun(start()), False))

        alone = slt.fully_shard(start())
        slt.load(folder("thawed"), alone)
        self.assertEqual([b.up.weight.requires_grad for b in alone.blocks], [False, True, True])

    def test_a_script_may_shard_with_other_frozen_tensors(self):
        net = slt.fully_shard(made(Net))
        train(net, optimizer := RULES["AdamW"](net.parameters()), range(2))
        slt.save(folder("all"), net, optimizer)
        other = made(Net, seed=1)
        other.blocks[1].requires_grad_(False)
        slt.fully_shard(other)
        fewer = RULES["AdamW"]([p for p in other.parameters() if p.requires_grad])
        slt.load(folder("all"), other, fewer)
        net.blocks[1].requires_grad_(False)
        train(net, optimizer, range(2, 4))
        train(other, fewer, range(2, 4))
        self.assert_close(weights(other), weights(net))

    def test_generators_go_on_where_they_were(self):
        def draw():
            return torch.rand((), device=DEVICE).item(), random.random(), numpy.random.rand()

        def seed(offset):
            torch.manual_seed(offset + slt.rank())
            random.seed(offset + slt.rank())
            numpy.random.seed(offset)

        net = slt.fully_shard(made(Net))
        optimizer, size = slt.AdamW(net.parameters()), slt.world_size()
        seed(10)
        slt.save(folder(f"random-{size}"), net, optimizer)
        expected = draw()
        seed(20)
        fresh = draw()
        seed(20)
        slt.load(folder(f"random-{size}"), net)
        self.assertEqual(draw(), fresh)
        slt.load(folder(f"random-{size}"), net, optimizer)
        self.assertEqual(draw(), expected)
        if folder(f"random-{size - 1}").exists():
            seed(20)
            slt.load(folder(f"random-{size - 1}"), net, optimizer)
            is_new = slt.rank() == size - 1
            self.assertEqual(draw(), (*fresh[:2], expected[2]) if is_new else expected)


class Contents(Case):
    def assert_same_state(self, actual, expected):
        ours, theirs = copy.deepcopy(actual).state_dict(), expected.state_dict()
        self.assertEqual(ours.pop("_extra_state"), theirs.pop("_extra_state"))
        self.assert_close(ours, theirs, 0)

    def test_every_kind_of_module_state(self):
        def odd(seed, shard):
            model = shard(made(Odd, seed))
            model.later = nn.Parameter(torch.full((3,), seed, device=DEVICE), False)
            return model

        saved = odd(0, slt.fully_shard)
        saved.count += slt.rank()
        slt.save(folder(f"odd-{slt.world_size()}"), saved)
        for size in range(1, slt.world_size() + 1):
            for shard in (slt.fully_shard, lambda m: m) if folder(f"odd-{size}").exists() else ():
                slt.load(folder(f"odd-{size}"), model := odd(1, shard))
                self.assert_same_state(model, odd(0, lambda m: m))
        model.buffer_4 = model.buffer_4.to(torch.float8_e5m2)
        with self.refused(slt.FileError, "'buffer_4' is torch.float8_e4m3fn"):
            slt.load(folder(f"odd-{size}"), model)

    def test_several_models_objects_and_values(self):
        def start(seed):
            nets = [slt.fully_shard(made(Net, seed + i)) for i in range(2)]
            optimizers = [RULES["AdamW"](net.parameters()) for net in nets]
            decay = optim.lr_scheduler.MultiStepLR(optimizers[1], [1, 3])
            scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0 + seed)
            named = {"teacher": made(Net, seed + 2), "data": torch.Generator().manual_seed(seed)}
            return [*nets, *optimizers, decay, scaler, None], named

        (saved, saved_named), (loaded, loaded_named) = start(0), start(5)
        train(saved[0], saved[2], range(1))
        train(saved[1], saved[3], range(2), saved[4])
        values = {"step": 7, "best": numpy.float64(0.25), "log": {"seen": [1, (2, None)]}}
        slt.save(folder("several"), *saved, {"name": "a"}, **saved_named, **values)
        log, held = {"stale": 1}, {"name": ""}
        result = slt.load(folder("several"), *loaded, held, **loaded_named, log=log)
        self.assertEqual(
            (result, log, held), (values | {"name": "a"}, values["log"], {"name": "a"})
        )
        self.assertEqual(loaded[5].get_scale(), 2.0)
        self.assertEqual(loaded_named["data"].initial_seed(), 0)
        self.assert_close(weights(loaded_named["teacher"]), weights(made(Net, 2)), 0)
        for each in saved, loaded:
            train(each[0], each[2], range(1, 3))
            train(each[1], each[3], range(2, 5), each[4])
        self.assert_close([*map(weights, loaded[:2])], [*map(weights, saved[:2])], 0)

        slt.load(folder("several"), teacher=loaded[0])
        self.assert_close(weights(loaded[0]), weights(made(Net, 2)), 0)

    @on_ranks(2, 3)
    def test_state_that_differs_between_ranks(self):
        rank, size = slt.rank(), slt.world_size()
        slt.save(folder(f"own-{size}"), Position(10 + rank), loss=0.5 * rank, words={"a", "b"})
        result = slt.load(folder(f"own-{size}"), position := Position())
        self.assertEqual((position.at, result["loss"]), (10 + rank, 0.5 * rank))
        if size == 3 and folder("own-2").exists():
            self.assertEqual(slt.load(folder("own-2")), {"loss": (0, 0.5), "words": {"a", "b"}})
            with self.refused(slt.FileError, "'Position'", "differs between the 2 ranks"):
                slt.load(folder("own-2"), position)
