"""Habits that reach around autograd, the dispatcher's schemas or a module's class."""

import copy
import io
from functools import partial

import shardlib.torch as slt
import torch
import torch.distributed as dist
from harness import DEVICE, Case, Run, made, on_ranks, whole
from nets import WIDTH, Block, Net, features, tokens
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Spectral(Block):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(WIDTH // 2 + 1, 2))

    def forward(self, x):
        filtered = torch.fft.rfft(x) * torch.view_as_complex(self.filter)
        return super().forward(torch.fft.irfft(filtered, WIDTH))


class Binarised(Block):
    def forward(self, x):
        real = self.up.weight.data
        self.up.weight.data = real.sign() / 4
        result = super().forward(x)
        self.up.weight.data = real
        return result


class Rotating(nn.Module):
    """Its angles need more bits than bfloat16 has."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, angles):
        return self.gain * x * angles.sin().to(x.dtype)


class Rotated(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.inner, self.call = Rotating(), call

    def forward(self, x):
        return self.call(self.inner, x, 1000.5 + torch.arange(WIDTH, device=DEVICE)).square().sum()


def cloned(module, copy_of):
    """As meta-learning makes one: its parameters are computed from the original's."""
    clone = module.__new__(type(module))
    clone.__dict__ = copy_of(vars(module))
    clone._parameters = module._parameters.copy()
    clone._parameters.update({n: 0.5 * p for n, p in module.named_parameters(recurse=False)})
    clone._modules = {name: cloned(child, copy_of) for name, child in module._modules.items()}
    return clone


class Autograd(Case):
    def test_a_complex_view_of_a_parameter(self):
        self.compare(partial(Net, block=Spectral))

    def test_data_that_is_swapped_for_one_forward(self):
        self.compare(partial(Net, block=Binarised))

    def test_a_single_id_and_transforms_over_an_embedding(self):
        def train(run):
            table = run.model
            run.loss(lambda _rank: table(tokens(1)[0]).square().sum()).backward()
            run.note("the gradient", table.weight.grad)
            run.note("mapped", torch.func.vmap(table)(tokens()))

        self.compare(lambda: nn.Embedding(29, WIDTH, padding_idx=0), train)

    def test_gradients_that_were_kept_follow_the_sum(self):
        def train(run):
            model = run.model
            own = model.head.bias.grad = torch.ones_like(model.head.bias)
            run.loss().backward()
            kept = model.head.weight.grad
            model.blocks[0].requires_grad_(True)
            run.loss().backward()
            run.note("the script's own", own)
            run.note("kept across a thaw", kept)

        def make():
            net = Net()
            net.blocks[0].requires_grad_(False)
            return net

        self.compare(make, train)

    def test_a_compiled_model_with_tied_weights(self):
        def make():
            net = Net()
            net.head.weight = net.embedding.weight
            return net

        def train(run):
            model = torch.compile(run.model, backend="eager") if run.is_sharded else run.model
            run.train(loss_of=partial(model))

        self.compare(make, train, copying_gather=True)


class Narrow(Case):
    def test_a_checkpoint_recomputes_with_the_same_inputs(self):
        gradients = []
        for call in (
            lambda module, *inputs: module(*inputs),
            partial(checkpoint, use_reentrant=False),
        ):
            model = slt.fully_shard(made(partial(Rotated, call)), param_dtype=torch.bfloat16)
            model(features()).backward()
            gradients.append(whole(model.inner.gain.grad))
        self.assert_close(*gradients, tolerance=0)

    def test_values_that_forward_rewrites_are_not_rounded(self):
        def rewrite(net, _inputs):
            net.head.weight.data.copy_(net.head.weight.data.clamp(-5, 5))
            net.head.bias.data = net.head.bias.data * 1

        net = made(Net)
        expected = [whole(parameter) for parameter in net.head.parameters()]
        slt.fully_shard(net, param_dtype=torch.bfloat16).register_forward_pre_hook(rewrite)
        net.forward(0), net(0)
        self.assert_close([whole(p) for p in net.head.parameters()], expected, tolerance=0)
        net.register_forward_pre_hook(lambda net, _: net.head.weight.copy_(net.head.weight * 1))
        with self.refused(slt.UsageError, "'head.weight'", "`.data`"), torch.no_grad():
            net(0)


class Copies(Case):
    def test_copies_and_other_classes_run_their_own_forward(self):
        class Doubled(nn.Linear):
            def forward(self, x):
                return 2 * super().forward(x)

        def train(run):
            x, other = features(), copy.deepcopy(run.model)
            self.assertFalse([name for name, each in vars(other).items() if callable(each)])
            for module in (run.model, other):
                module.__class__ = Doubled
                run.note("the output", module(x))

        self.compare(lambda: nn.Linear(WIDTH, 5), train)

    def test_a_clone_of_the_attributes_runs_its_own_parameters(self):
        def train(run):
            for copy_of in (
                lambda attributes: attributes.copy(),
                lambda attributes: dict(attributes.items()),
                lambda attributes: {**attributes},
                copy.copy,
            ):
                clone = cloned(run.model, copy_of)
                run.note("its state", clone.state_dict()["head.weight"])
                run.train(loss_of=clone, count=1)

        def shard(net, **options):
            return slt.fully_shard(net, tables=[net.embedding], **options)

        self.compare(Net, train, shard=shard, copying_gather=False)

    def test_one_rank_saves_the_optimizer_as_pytorch_does(self):
        def train(run):
            optimizer = run.optimizer()
            for _ in run.steps(optimizer):
                if slt.rank() == 0:
                    torch.save(optimizer.state_dict(), file := io.BytesIO())
                    saved = torch.load(io.BytesIO(file.getvalue()))["state"]
                    run.note("a moment", saved[0]["exp_avg"])

        self.compare(Net, train)

    def test_one_rank_looks_at_gradients_before_the_clip(self):
        def train(run):
            run.loss().backward()
            if slt.rank() == 0:
                run.note("the largest", run.model.head.weight.grad.abs().max())
            run.clip(0.01)

        self.compare(Net, train)

    def test_a_float8_buffer_is_rank_0s(self):
        net = made(Net)
        net.register_buffer(
            "codes", torch.full((3,), 1.0 + slt.rank()).to(DEVICE, torch.float8_e4m3fn)
        )
        self.assertEqual(slt.fully_shard(net).codes.float().tolist(), [1, 1, 1])


class Refusals(Case):
    def setUp(self):
        self.net = slt.fully_shard(made(Net))

    def test_a_wrapper_that_replicates(self):
        with self.refused(slt.UsageError, "DataParallel", "Remove"):
            nn.DataParallel(nn.Sequential(self.net))

    def test_a_collective_on_a_gradient(self):
        self.net(0).backward()
        group = dist.ProcessGroup(dist.HashStore(), 0, 1)
        with self.refused(slt.UsageError, "the gradient of 'head.bias'", "Remove that line"):
            group.allreduce([self.net.head.bias.grad])

    def test_a_new_head_with_an_optimizer_of_its_own(self):
        self.net.head = nn.Linear(WIDTH, 3).to(DEVICE)
        self.net.head(features()).sum().backward()
        with self.refused(slt.UsageError, "'head.weight' came after"):
            torch.optim.SGD(self.net.head.parameters()).step()
        with self.refused(slt.UsageError, "'head.weight' came after"):
            self.net.forward(0)

    def test_a_tie_through_data(self):
        self.net.head.weight.data = self.net.embedding.weight.data
        with self.refused(slt.UsageError, "cannot tie", "before fully_shard"):
            Run(self.net).train()

    def test_gradients_in_one_buffer(self):
        self.net.head.bias.grad = torch.zeros(99, device=DEVICE)[:29]
        with self.refused(slt.UsageError, "a view of another tensor"):
            self.net(0).backward()

    def test_a_gradient_that_is_cleared_in_mid_backward(self):
        self.net(0).backward()
        self.net.embedding.weight.register_hook(lambda _gradient: self.net.head.zero_grad())
        with self.refused(slt.UsageError, "cleared during backward()"):
            self.net(0).backward()

    def test_statistics_in_parameters(self):
        norm = self.net.blocks[0].norm.requires_grad_(False)
        with self.refused(slt.UsageError, "register_buffer"):
            functional.batch_norm(features(), norm.bias, norm.weight, training=True)

    def test_another_class_on_a_modules_very_attributes(self):
        head, x = self.net.head, features()
        attributes, expected = vars(head), head(x)
        self.assert_close(head(x), expected, 0)
        other = nn.Identity()
        other.__dict__ = attributes
        with self.refused(slt.UsageError, "Identity", "`__dict__.copy()`"):
            other(x)
        other.__dict__ = attributes.copy()
        self.assert_close([other(x), head(x)], [x, expected], 0)

    @on_ranks(2, 3)
    def test_a_step_that_uses_a_ranks_own_loss(self):
        class Polyak(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self, loss):
                for parameter in self.param_groups[0]["params"]:
                    parameter.sub_(parameter.grad * loss)

        self.net(0).backward()
        Polyak(self.net.parameters(), {}).step(0.1 * slt.rank())
        with self.refused(slt.MismatchError, "slt.mean"):
            self.net(0)
