"""The habits of a training loop."""

import math

import shardlib.torch as slt
import torch
import transformers.optimization
from harness import DEVICE, STRATEGIES, Case, made, on_ranks, whole
from nets import Net
from torch import nn
from torch.optim import lr_scheduler


def note_gradients(run):
    for name, parameter in run.model.named_parameters():
        run.note(f"whether {name} has a gradient", parameter.grad is not None)
        if parameter.grad is not None:
            run.note(f"the gradient of {name}", parameter.grad)


def accumulate(run):
    optimizer = run.optimizer()
    for count in (3, 1, 2):
        for _ in range(count):
            (run.loss() / count).backward()
        run.clip()
        optimizer.step()
        run.model.zero_grad()


class Loop(Case):
    def test_each_strategy_with_accumulation(self):
        for strategy in STRATEGIES:
            self.compare(Net, accumulate, strategy=strategy)

    def test_units_of_any_choice(self):
        def shard(model, choose, **options):
            return slt.fully_shard(model, units=choose(model), **options)

        for choose in (lambda _: [], nn.Module.modules, lambda model: model.blocks[::2]):
            self.compare(Net, shard=shard, choose=choose)

    def test_a_model_with_fewer_elements_than_ranks(self):
        def train(run):
            run.train(loss_of=lambda rank: run.model(torch.ones(1, device=DEVICE) + rank).sum())

        self.compare(lambda: nn.Linear(1, 1), train)

    def test_ranks_start_from_the_values_of_rank_0(self):
        def make():
            net = Net()
            net.register_buffer("noise", torch.randn(7))
            net.head.requires_grad_(False)
            return net

        model = slt.fully_shard(made(make, seed=slt.rank()))
        for name, expected in made(make, seed=0).state_dict().items():
            self.assert_close(whole(model.state_dict()[name]), whole(expected), 0)

    def test_an_optimizer_that_has_stepped_before_sharding(self):
        def train(run):
            optimizer = torch.optim.AdamW(run.model.parameters(), eps=1e-3)
            for _ in range(2):  # the second gradient is kept
                optimizer.step()
                run.model(0).backward()
            if run.is_sharded:
                slt.fully_shard(run.model)
            run.train(optimizer)

        self.compare(Net, train, shard=lambda model, **_: model, copying_gather=False)

    def test_a_closure(self):
        def train(run):
            optimizer = run.optimizer()

            def closure():
                optimizer.zero_grad()
                (loss := run.loss()).backward()
                return loss

            run.note("the mean", run.mean(optimizer.step(closure)))
            run.note("the mean", run.mean(optimizer.step(closure=closure)))

        self.compare(Net, train)

    def test_evaluation_between_the_lines_of_a_step(self):
        def train(run):
            optimizer = run.optimizer()
            for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
                loss = run.loss()
                for line in (loss.backward, run.clip, optimizer.step, optimizer.zero_grad):
                    with mode():
                        run.loss()
                    line()

        self.compare(Net, train)

    @on_ranks(2, 3)
    def test_one_rank_evaluates_alone(self):
        def train(run):
            for _ in run.steps(count=2):
                if slt.rank() == 1:
                    with torch.no_grad():
                        run.note("its loss", run.model(1))

        self.compare(Net, train)

    @on_ranks(2)
    def test_a_loader_that_forks_workers(self):
        def train(run):
            optimizer = run.optimizer()
            for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
                run.train(optimizer, count=1)

        self.compare(Net, train, copying_gather=False)

    def test_mean(self):
        middle = (slt.world_size() - 1) / 2
        self.assertEqual(slt.mean(slt.rank()).item(), middle)
        own = torch.full((2, 3), float(slt.rank()), device=DEVICE, requires_grad=True)
        self.assert_close(slt.mean(own.T).cpu(), torch.full((3, 2), middle), 0)


class Schedules(Case):
    def test_schedulers(self):
        def warm_up(optimizer):
            return transformers.optimization.get_cosine_schedule_with_warmup(optimizer, 2, 6)

        def one_cycle(optimizer):  # it changes the betas too
            return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=7)

        for schedule in (warm_up, one_cycle):

            def train(run, schedule=schedule):
                optimizer = run.optimizer()
                scheduler = schedule(optimizer)
                for _ in run.steps(optimizer, count=5):
                    scheduler.step()

            self.compare(Net, train)

    def test_a_scheduler_that_follows_the_mean_loss(self):
        def train(run):
            optimizer = run.optimizer()
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            for _ in run.steps(optimizer):
                scheduler.step(run.mean(run.loss()))
                run.note("the best loss", scheduler.best)
            self.assertLess(optimizer.param_groups[0]["lr"], 1e-3)

        self.compare(Net, train)

    def test_groups_and_one_that_is_added(self):
        def train(run):
            blocks = list(run.model.blocks.parameters())
            optimizer = run.optimizer(
                [
                    {"params": [p for p in blocks if p.ndim > 1], "weight_decay": 0.3},
                    {"params": [p for p in blocks if p.ndim < 2], "betas": (0.0, 0.5), "lr": 0.02},
                ],
                weight_decay=0,
            )
            for step in run.steps(optimizer, count=4):
                if step == 1:  # its gradient has been accumulating all along
                    optimizer.add_param_group({"params": run.model.head.parameters(), "lr": 0.03})

        self.compare(Net, train)


class Gradients(Case):
    def test_clipping_by_norms_of_several_orders(self):
        def train(run):
            optimizer = torch.optim.SGD(run.model.parameters(), 0.5)
            for limit, order in ((0.3, 1), (1e3, 2), (0.1, 3), (0.01, math.inf), (9, 0.75)):
                run.loss().backward()
                run.clip(limit, order)
                optimizer.step()
                optimizer.zero_grad()

        self.compare(Net, train)
        self.compare(Net, train, strategy="no_shard", copying_gather=False)

    def test_clipping_twice_in_part_and_between_passes(self):
        def train(run):
            optimizer = run.optimizer()
            for foreach in (False, True):
                run.loss().backward()
                run.clip(0.4)
                run.loss().backward()
                head = run.model.head.parameters()
                run.note("the head's", nn.utils.clip_grad_norm_(head, 0.1, foreach=foreach))
                run.clip(0.2)
                optimizer.step()
                note_gradients(run)
                optimizer.zero_grad()

        self.compare(Net, train)

    def test_clipping_by_value(self):
        def train(run):
            for foreach in (False, True):
                run.loss().backward()
                run.clip()
                nn.utils.clip_grad_value_(run.model.parameters(), 0.01, foreach=foreach)
                note_gradients(run)

        self.compare(Net, train)

    def test_a_gradient_that_is_not_finite_on_one_rank_shows_on_all(self):
        model = slt.fully_shard(made(Net))
        for order in (2, math.inf):
            model.zero_grad()
            poison = math.nan if slt.rank() == slt.world_size() - 1 else 0
            (model(0) + poison * model.head.bias[-1]).backward()
            with self.assertRaisesRegex(RuntimeError, "non-finite"):
                nn.utils.clip_grad_norm_(model.parameters(), 1, order, error_if_nonfinite=True)
        model.zero_grad(set_to_none=False)
        model(0).backward()
        self.assertTrue(nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite())

    def test_each_way_to_clear_them(self):
        def clear_one(model):
            model.blocks[1].up.weight.grad = None

        def train(run):
            optimizer = run.optimizer()
            for clear in (lambda m: m.zero_grad(set_to_none=False), clear_one, lambda _: None):
                run.loss().backward()
                run.clip()
                optimizer.step()
                clear(run.model)
                optimizer.step()
            run.loss().backward()
            note_gradients(run)

        self.compare(Net, train)

    def test_gradients_that_the_script_edits_assigns_and_keeps(self):
        def train(run):
            model, optimizer = run.model, run.optimizer()
            run.loss().backward()
            kept = model.head.weight.grad
            model.blocks[0].up.weight.grad.div_(3)[2:5] = 0
            model.blocks[1].up.weight.grad = model.blocks[2].up.weight.grad * 2
            model.head.bias.grad.add_(model.head.bias.detach(), alpha=0.1)
            run.clip()
            optimizer.step()
            optimizer.zero_grad()
            model.embedding.weight.grad = torch.ones_like(model.embedding.weight)
            run.train(optimizer, count=1)
            run.note("the first gradient", kept)

        self.compare(Net, train)

    def test_hooks_on_parameters(self):
        def halve_gradient(parameter):
            parameter.grad.mul_(0.5)

        def make():
            net = Net()
            net.head.weight.register_hook(lambda gradient: gradient * 3)
            net.head.bias.register_post_accumulate_grad_hook(halve_gradient)
            return net

        def train(run):
            run.model.embedding.weight.register_hook(lambda gradient: gradient * 5)
            run.model.blocks[1].up.bias.register_post_accumulate_grad_hook(
                lambda parameter: run.note("what the hook saw", parameter.grad)
            )
            accumulate(run)

        self.compare(make, train)

    def test_an_optimizer_for_each_parameter_that_steps_in_a_hook(self):
        def train(run):
            optimizers = {p: run.optimizer([p]) for p in run.model.parameters()}

            def step(parameter):
                optimizers[parameter].step()
                optimizers[parameter].zero_grad()

            hooks = [p.register_post_accumulate_grad_hook(step) for p in optimizers]
            for _ in range(2):
                run.loss().backward()
            for hook in hooks:
                hook.remove()

        self.compare(Net, train)

    def test_backward_into_some_parameters_and_through_a_retained_graph(self):
        def train(run):
            loss = run.loss()
            loss.backward(inputs=list(run.model.blocks[1].parameters()), retain_graph=True)
            note_gradients(run)
            loss.backward()
            note_gradients(run)

        self.compare(Net, train)


def fail(*_arguments):
    raise MemoryError("planted")


class Failures(Case):
    def test_training_goes_on_after_a_backward_that_raises(self):
        def through(blocks, x, _rank):
            for number, block in enumerate(blocks):
                x = block(x)
                if number == blocks.fails_after:
                    x.register_hook(fail)
            return x

        def train(run):
            optimizer = run.optimizer()
            for number in (0, 2):
                run.model.blocks.fails_after = number
                with self.assertRaisesRegex(MemoryError, "planted"):
                    run.loss().backward()
                optimizer.zero_grad()
                run.model.blocks.fails_after = None
                run.train(optimizer, count=1)

        self.compare(lambda: Net(through), train)

    def test_training_goes_on_after_a_forward_that_raises(self):
        def train(run):
            for _ in run.steps(count=2):
                with run.model.blocks[1].register_forward_hook(fail):  # noqa: SIM117
                    with self.assertRaisesRegex(MemoryError, "planted"):
                        run.model(0)

        self.compare(Net, train)
