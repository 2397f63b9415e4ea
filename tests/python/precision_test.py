"""Training in 16 bits."""

import math
from functools import partial

import shardlib.torch as slt
import torch
from harness import DEVICE, Case, made
from nets import Net, features
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint


class _Narrowed(torch.autograd.Function):
    """With `_Unaveraged`, it lets each rank's own gradient be rounded before the mean is taken."""

    @staticmethod
    def forward(_context, master, dtype):
        return master.to(dtype)

    @staticmethod
    def backward(_context, gradient):
        return gradient.float() / slt.world_size(), None


class _Unaveraged(torch.autograd.Function):
    @staticmethod
    def forward(_context, loss):
        return loss.clone()

    @staticmethod
    def backward(_context, gradient):
        return gradient * slt.world_size()


def loss_in(dtype, run, rank):
    """A plain model computes on rounded copies of its fp32 masters."""
    if run.is_sharded:
        return run.model(rank)
    copies = {name: _Narrowed.apply(p, dtype) for name, p in run.model.named_parameters()}
    return _Unaveraged.apply(functional_call(run.model, copies, rank))


class Distinct(nn.Module):
    """It looks no row up twice, whose sum the package rounds once and PyTorch each time."""

    def __init__(self, through=None):
        super().__init__()
        self.net = Net(through)

    def forward(self, rank):
        net = self.net
        x = net.through(net.blocks, net.embedding(torch.randperm(29)[:11].to(DEVICE)), rank)
        return net.head(x).float().logsumexp(1).mean()


def with_checkpoints(is_reentrant, blocks, x, _rank):
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=is_reentrant)
    return x


class Precision(Case):
    def test_bfloat16_with_fp32_masters(self):
        def train(run):
            optimizer = run.optimizer()
            for _ in range(2):
                for _ in range(2):
                    run.loss(partial(loss_in, torch.bfloat16, run)).backward()
                run.clip()
                optimizer.step()
                optimizer.zero_grad()
                with torch.no_grad():  # the copy in bfloat16 must follow an edit too
                    run.model.net.head.weight.mul_(0.5)

        for strategy in ("full_shard", "no_shard"):
            self.compare(Distinct, train, param_dtype=torch.bfloat16, strategy=strategy)

    def test_bfloat16_with_checkpoints_and_another_optimizer(self):
        def shard(model, is_reentrant, **options):
            model.net.through = partial(with_checkpoints, is_reentrant)
            return slt.fully_shard(model, param_dtype=torch.bfloat16, **options)

        def train(run):
            optimizer = torch.optim.SGD(run.model.parameters(), 0.5, momentum=0.9)
            run.train(optimizer, partial(loss_in, torch.bfloat16, run), count=2)

        for is_reentrant in (False, True):
            self.compare(Distinct, train, shard=shard, is_reentrant=is_reentrant)

    def test_inputs_are_converted_and_parameters_keep_their_dtype(self):
        plain = made(lambda: nn.Linear(13, 7)).bfloat16()
        model = slt.fully_shard(made(lambda: nn.Linear(13, 7)), param_dtype=torch.bfloat16)
        x = features()
        self.assert_close(model(x), plain(x.bfloat16()), 0)
        model(x).sum().backward()
        self.assertEqual((model.weight.dtype, model.weight.grad.dtype), (torch.float32,) * 2)

    def test_parameters_keep_their_identity_and_gradients_within_forward(self):
        net = made(Net)
        net.blocks[1].up.weight = net.blocks[0].up.weight
        net.head.requires_grad_(False)
        count, seen = len(list(net.parameters())), []
        slt.fully_shard(net, param_dtype=torch.bfloat16)

        def before(_module, _inputs):
            self.assertEqual(len(list(net.parameters())), count)
            net.zero_grad()
            net.head.requires_grad_(True)
            net.blocks[2].scale.requires_grad = False

        def after(_module, _inputs, loss):
            seen.append(torch.autograd.grad(loss, net.head.bias, retain_graph=True)[0])

        net.register_forward_pre_hook(before)
        net.register_forward_hook(after)
        for _ in range(2):
            torch.manual_seed(0)
            net(0).backward()
        self.assert_close(net.head.bias.grad, seen[1].float(), 1e-6)
        self.assertIsNone(net.blocks[2].scale.grad)

    def test_edits_within_forward_reach_the_masters_unrounded(self):
        def edit(net, _inputs):
            net.head.weight.data[0].zero_()
            for kept, new in zip(*(block.parameters() for block in net.blocks[:2]), strict=True):
                kept.data.mul_(0.999).add_(new.data, alpha=0.001)

        def train(run):
            run.model.register_forward_pre_hook(edit)
            run.model(0)

        self.compare(Net, train, param_dtype=torch.bfloat16, tolerance=1e-6)

    def test_a_narrow_reduction(self):
        def train(run):
            run.loss(partial(loss_in, torch.bfloat16, run)).backward()
            run.note("a gradient", run.model.net.head.weight.grad * 10)

        dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.bfloat16}
        self.compare(Distinct, train, tolerance=2**-6, **dtypes)

    def test_a_model_that_is_bfloat16_itself(self):
        def train(run):
            before = run.model.net.head.weight.detach().clone()
            run.train(run.optimizer(lr=0.03, eps=0.03), count=2)
            self.assertGreater((run.model.net.head.weight - before).abs().max(), 2**-6)

        # Only one rank's gradients are rounded just as the plain model's are.
        tolerance = 0 if slt.world_size() == 1 else 2**-7
        self.compare(lambda: Distinct().bfloat16(), train, tolerance=tolerance)

    def test_frozen_bfloat16_beside_trained_float32(self):
        def make():
            model = Net(lambda blocks, x, _: blocks[2](blocks[1](blocks[0](x).bfloat16()).float()))
            model.blocks[1].bfloat16().requires_grad_(False)
            return model

        def train(run):
            optimizer = torch.optim.SGD(run.model.parameters(), 0.1)
            # Each rank's loss then has the weight 1, so that both runs round alike.
            (run.loss() * slt.world_size() if not run.is_sharded else run.loss()).backward()
            if run.is_sharded:
                optimizer.param_groups[0]["lr"] *= slt.world_size()
            optimizer.step()

        self.compare(make, train)

    def test_autocast(self):
        def train(run):
            def loss_of(rank):
                with torch.autocast(DEVICE.type, torch.bfloat16):
                    loss = run.model(rank)
                return loss if run.is_sharded else _Unaveraged.apply(loss)

            for parameter in () if run.is_sharded else run.model.parameters():
                parameter.register_hook(lambda gradient: gradient / slt.world_size())
            run.train(loss_of=loss_of, count=2)

        self.compare(Net, train)

    def test_float16_with_a_scaler_skips_an_overflow_on_one_rank(self):
        def train(run, fused):
            scaler = torch.amp.GradScaler(DEVICE.type, init_scale=256, growth_interval=2)
            kind = partial(torch.optim.AdamW, fused=True) if fused else run.AdamW
            optimizer = kind(run.model.parameters(), lr=1e-2, eps=1e-3)
            for step in range(4):

                def loss_of(rank, step=step):
                    loss = loss_in(torch.float16, run, rank)
                    overflows = step == 1 and rank == slt.world_size() - 1
                    if overflows:  # in one element, which only one rank holds
                        spike = run.model.net.head.bias[3].clone()
                        spike.register_hook(lambda gradient: gradient * math.inf)
                        loss = loss + spike
                    return loss

                scaler.scale(run.loss(loss_of)).backward()
                if step == 2:
                    scaler.unscale_(optimizer)
                    run.clip()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                self.assertEqual(scaler.get_scale(), (256, 128, 128, 256)[step])

        for fused in (False, True):
            with self.subTest(fused=fused):
                scaled = partial(train, fused=fused)
                self.compare(Distinct, scaled, param_dtype=torch.float16, tolerance=2e-4)
