"""What cannot work raises on every rank, and says what to change. The job then goes on."""

import warnings

import shardlib.torch as slt
import torch
from harness import DEVICE, Case, Run, made, on_ranks, whole
from nets import Net
from shardlib import MismatchError, UsageError
from torch import nn


def is_last_rank():
    return slt.rank() == slt.world_size() - 1


def sharded_net():
    return slt.fully_shard(made(Net))


class Tagged(nn.Parameter):
    pass


def sharing_memory(net):
    net.head.weight = nn.Parameter(net.embedding.weight.detach())


def scripted_module():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated
        return torch.jit.script(nn.Identity())


class FullyShard(Case):
    def assert_untouched(self, net):
        self.assertIs(type(net.embedding.weight), nn.Parameter)

    def test_options_that_are_wrong_on_one_rank(self):
        net = made(Net)
        for options, parts in (
            ({"strategy": "zero3"}, ("'zero3'", "full_shard")),
            ({"param_dtype": torch.int8}, ("param_dtype", "torch.bfloat16")),
            ({"reduce_dtype": "bf16"}, ("reduce_dtype", "torch.float32")),
            ({"units": [nn.Linear(1, 1)]}, ("Linear", "units=model.layers")),
            ({"units": "blocks"}, ("str", "units=model.layers")),
        ):
            with self.subTest(options), self.refused(UsageError, *parts):
                slt.fully_shard(net, **options if is_last_rank() else {})
        self.assert_untouched(net)
        Run(slt.fully_shard(net)).train(count=1)

    def test_models_that_cannot_be_sharded_on_one_rank(self):
        def with_part(part):
            return lambda net: setattr(net, "part", part)

        sparse = nn.Parameter(torch.eye(3, device=DEVICE).to_sparse())
        for spoil, parts in (
            (lambda net: net.head.half(), ("'head.weight'", "float16", "model.float()")),
            (lambda net: net.head.double(), ("float64", "model.float()")),
            (with_part(nn.LazyLinear(3)), ("'part.weight'", "Run the model once")),
            (with_part(Tagged(torch.ones(3))), ("Tagged", "plain nn.Parameter")),
            (with_part(sparse), ("sparse_coo", "plain nn.Parameter")),
            (with_part(nn.DataParallel(nn.ReLU())), ("DataParallel", "Remove that")),
            (with_part(nn.Embedding(3, 3, max_norm=1)), ("'part'", "weight.renorm_")),
            (sharing_memory, ("'embedding.weight'", "'head.weight'", "one nn.Parameter")),
            (with_part(scripted_module()), ("TorchScript", "Shard the module")),
        ):
            net = made(Net)
            if is_last_rank():
                spoil(net)
            with self.subTest(parts[0]), self.refused(UsageError, *parts):
                slt.fully_shard(net)
            self.assert_untouched(net)

    def test_what_is_not_a_module(self):
        with self.refused(UsageError, "nn.Module", "generator"):
            slt.fully_shard(made(Net).parameters())

    def test_a_second_call(self):
        net = made(Net)
        slt.fully_shard(net.blocks[0])
        with self.refused(UsageError, "'blocks.0.scale'", "once", "units=[...]"):
            slt.fully_shard(net)

    def test_another_device(self):
        other = "cuda" if DEVICE.type == "cpu" else "cpu"
        with self.refused(UsageError, f"slt.init('{other}')"):
            slt.init(other)

    @on_ranks(2, 3)
    def test_ranks_with_different_models_or_options(self):
        with self.refused(MismatchError, "blocks.2.scale", "same model"):
            slt.fully_shard(made(lambda: Net(depth=2 if is_last_rank() else 3)))
        with self.refused(MismatchError, "'head.weight'", "trained", "same model"):
            net = made(Net)
            net.head.requires_grad_(is_last_rank())
            slt.fully_shard(net)
        with self.refused(MismatchError, "torch.bfloat16", "same model and options"):
            slt.fully_shard(made(Net), param_dtype=torch.bfloat16 if is_last_rank() else None)


class Parameters(Case):
    def test_another_shape_dtype_or_memory(self):
        model = sharded_net()
        weight, before = model.head.weight, whole(model.head.weight)
        for change in (
            model.half,
            lambda: setattr(weight, "data", torch.zeros(3, device=DEVICE)),
            weight.t_,
            lambda: weight.set_(torch.zeros_like(weight)),
        ):
            with self.refused(UsageError, ".weight'", "before fully_shard"), torch.no_grad():
                change()
        self.assert_close(whole(weight), before, 0)

    def test_new_data_for_a_view(self):
        row = sharded_net().head.weight.detach()[0]
        with self.refused(UsageError, "'head.weight'", ".data.copy_("):
            row.data = torch.zeros_like(row)

    def test_its_memory_for_a_plain_tensor_or_another_process(self):
        model, plain = sharded_net(), made(Net)
        with self.refused(UsageError, "'head.bias'", ".clone()"):
            plain.head.bias.data = model.head.bias.data
        plain.head.bias.data = model.head.bias.data.clone()
        self.assert_close(whole(plain.head.bias), whole(model.head.bias), 0)
        with self.refused(UsageError, "'embedding.weight'", "copy.deepcopy(model)"):
            model.share_memory()

    def test_an_address_and_an_edit_through_numpy(self):
        weight = sharded_net().head.weight
        with self.refused(UsageError, "'head.weight'", ".clone()"):
            weight.data_ptr()
        with self.assertRaisesRegex(ValueError, "read-only"):
            weight.numpy(force=True)[0] = 0

    def test_one_that_came_later(self):
        model = sharded_net()
        model.head = made(lambda: nn.Linear(13, 29))
        with self.refused(UsageError, "'head.weight'", "once the model is complete"):
            model(0)

    def test_one_without_values(self):
        with torch.device("meta"):
            model = slt.fully_shard(Net())
        for read in (model.head.weight.sum, lambda: model(0)):
            with self.refused(UsageError, "meta device", "slt.load("):
                read()

    def test_unfreezing_one_that_cannot_train(self):
        net = made(Net)
        net.head.extra = nn.Parameter(torch.ones(3, dtype=torch.float64, device=DEVICE), False)
        slt.fully_shard(net).requires_grad_()
        with self.refused(UsageError, "'head.extra'", "float64", "model.float()"):
            net(0).backward()
        net.head.extra.requires_grad_(False)
        Run(net).train(count=1)


class Training(Case):
    def test_a_loss_from_before_sharding(self):
        net = made(Net)
        loss = net(0)
        slt.fully_shard(net)
        with self.refused(UsageError, "Call fully_shard first"):
            loss.backward()

    def test_gradients_with_a_graph(self):
        model = sharded_net()
        with self.refused(UsageError, "torch.autograd.grad("), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch advises the same
            model(0).backward(create_graph=True)

    def test_a_gradient_before_backward_has_ended(self):
        model = sharded_net()
        model(0).backward()
        model.blocks[0].scale.register_hook(lambda _: model.head.weight.grad.sum())
        with self.refused(UsageError, "'head.weight'", "Use it after that"):
            model(0).backward()

    def test_optimizers_that_cannot_work(self):
        model = sharded_net()
        with self.refused(UsageError, "LBFGS", "only the gradients"):
            torch.optim.LBFGS(model.parameters()).step(lambda: model(0))
        with self.refused(UsageError, "'embedding.weight'", "tables=[...]"):
            torch.optim.SparseAdam(model.embedding.parameters()).step()

    def test_an_optimizer_with_parameters_that_are_not_sharded(self):
        model, plain = sharded_net(), made(Net)
        (model(0) + plain(0)).backward()
        before = whole(model.head.weight)
        with self.refused(UsageError, "shape (29,)", "fully_shard on its module too"):
            torch.optim.SGD([*model.parameters(), plain.head.bias], 1).step()
        with self.refused(UsageError, "Call slt.fully_shard(model)"):
            slt.AdamW(plain.parameters()).step()
        self.assert_close(whole(model.head.weight), before, 0)


@on_ranks(2, 3)
class RanksThatDiffer(Case):
    def test_lines_in_different_orders(self):
        model = sharded_net()
        parts = ("backward()", "slt.barrier()", "refusals_test.py, line", "in one order")
        with self.refused(MismatchError, *parts):
            loss = model(0)
            slt.barrier() if is_last_rank() else loss.backward()
        Run(model).train(count=1)

    def test_a_step_on_some_ranks(self):
        model = sharded_net()
        optimizer = slt.AdamW(model.parameters())
        with self.refused(MismatchError, "optimizer.step()", "backward()", "in one order"):
            model(0).backward()
            if is_last_rank():
                optimizer.step()
            model(0).backward()

    def test_learning_rates(self):
        model = sharded_net()
        before = whole(model.head.weight)
        model(0).backward()
        with self.refused(MismatchError, "lr=0.25", "lr=0.5", "slt.mean(loss)"):
            slt.AdamW(model.parameters(), 0.5 if is_last_rank() else 0.25).step()
        self.assert_close(whole(model.head.weight), before, 0)

    def test_frozen_parameters(self):
        model = sharded_net()
        model.blocks[1].requires_grad_(is_last_rank())
        with self.refused(MismatchError, "'blocks.1.scale' frozen", "alike on every rank"):
            model(0).backward()

    def test_cleared_gradients(self):
        model = sharded_net()
        model(0).backward()
        if is_last_rank():
            model.head.zero_grad()
        with self.refused(MismatchError, "no gradient for 'head.weight'"):
            slt.AdamW(model.parameters()).step()
        with self.refused(MismatchError, "'head.weight'", "clear gradients alike"):
            model(0).backward()

    def test_edits(self):
        for edit in (
            lambda weight: weight.mul_(slt.rank()),
            lambda weight: weight[3].fill_(slt.rank()),
            lambda weight: weight.copy_(torch.full_like(weight, slt.rank())),
            lambda weight: is_last_rank() and weight.zero_(),
        ):
            model = sharded_net()
            with (
                self.refused(MismatchError, "each edit on every rank", "slt.mean"),
                torch.no_grad(),
            ):
                edit(model.head.weight)
                model(0)

    def test_clipping_limits(self):
        model = sharded_net()
        model(0).backward()
        with self.refused(MismatchError, "each edit on every rank"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01 * (1 + slt.rank()))
            slt.AdamW(model.parameters()).step()

    def test_shapes_of_a_mean(self):
        with self.refused(MismatchError, "(1,)", "(2,)", "the same on every rank"):
            slt.mean(torch.ones(2 if is_last_rank() else 1))
