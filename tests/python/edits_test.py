"""What a script does to its parameters and buffers, apart from training them."""

import gc
import io
from functools import partial

import harness
import shardlib.torch as slt
import torch
from harness import DEVICE, Case, made, on_ranks, whole
from nets import WIDTH, Block, Net, features
from torch import nn
from torch.nn.utils import prune


class ClampedInForward(Block):
    def forward(self, x):
        self.scale.data.clamp_(max=0.905)
        self.up.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


def swap_and_restore(model):
    backup = model.head.weight.data
    model.head.weight.data = torch.zeros_like(backup)
    model.head.weight.data = backup * 0.9


def exchange_data(model):
    first, second = (block.up.weight for block in model.blocks[:2])
    first.data, second.data = second.data, first.data


def set_rows(model):
    model.embedding.weight[3] = 0
    model.embedding.weight[torch.tensor([1, 28], device=DEVICE)] *= 2
    model.head.weight.T[2:5].add_(0.1)
    model.head.bias[model.head.bias > 0] = 0.05


def normalise(model):
    model.embedding.weight.renorm_(2, 0, 1.0)
    model.head.weight.div_(model.head.weight.norm(dim=1, keepdim=True))
    model.blocks[0].up.weight /= model.blocks[0].up.weight.norm()


def mix_blocks(model):
    first, second, third = (block.up.weight for block in model.blocks)
    first.lerp_(second, 0.25)
    second.copy_(model.blocks[0].down.weight.T)
    torch.add(first, second, alpha=0.5, out=third)


def draw_anew(model):
    torch.manual_seed(5)
    model.blocks[1].up.reset_parameters()
    nn.init.orthogonal_(model.blocks[2].up.weight)
    nn.init.trunc_normal_(model.blocks[0].down.weight, std=0.3)
    model.head.weight.add_(torch.randn_like(model.head.weight), alpha=0.01)


def through_a_vector(model):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector * 0.9, model.parameters())


class Edits(Case):
    def test_a_clamp_after_each_step_holds(self):
        def train(run):
            scale = run.model.blocks[0].scale
            for _ in run.steps(run.optimizer(lr=0.2), lambda rank: run.model(rank) - 9 * scale):
                with torch.no_grad():
                    scale.clamp_(max=1)
            self.assertEqual(scale.item(), 1)

        self.compare(Net, train)

    def test_a_clamp_of_data_within_forward_holds(self):
        for strategy in ("full_shard", "shard_grad_op"):
            self.compare(partial(Net, block=ClampedInForward), strategy=strategy)

    def test_edits_after_each_step(self):
        for edit in (
            swap_and_restore,
            exchange_data,
            set_rows,
            normalise,
            mix_blocks,
            draw_anew,
            through_a_vector,
        ):

            def train(run, edit=edit):
                for _ in run.steps(count=2):
                    with torch.no_grad():
                        edit(run.model)

            with self.subTest(edit.__name__):
                self.compare(Net, train)

    def test_weights_that_are_perturbed_for_a_second_gradient(self):
        """This is sharpness-aware minimisation."""

        def train(run):
            parameters, optimizer = list(run.model.parameters()), run.optimizer()
            for _ in range(2):
                run.loss().backward()
                norm = nn.utils.get_total_norm([p.grad for p in parameters])
                shifts = [0.5 * p.grad / norm for p in parameters]
                with torch.no_grad():
                    torch._foreach_add_(parameters, shifts)
                optimizer.zero_grad()
                run.loss().backward()
                with torch.no_grad():
                    torch._foreach_sub_(parameters, shifts)
                optimizer.step()
                optimizer.zero_grad()

        self.compare(Net, train)

    def test_pruning_tying_and_removing_after_sharding(self):
        def train(run):
            model = run.model
            prune.l1_unstructured(model.blocks[0].up, "weight", 0.3)
            run.train(count=1)
            prune.remove(model.blocks[0].up, "weight")
            model.head.weight = model.embedding.weight
            del model.blocks[1]
            gc.collect()
            run.train(count=2)

        self.compare(Net, train)

    @on_ranks(2, 3)
    def test_a_random_edit_takes_the_draw_of_rank_0(self):
        model, plain = slt.fully_shard(made(Net)), made(Net)
        for each, seed in ((model, slt.rank()), (plain, 0)):
            torch.manual_seed(seed)
            nn.init.normal_(each.head.weight)
        self.assert_close(whole(model.head.weight), whole(plain.head.weight), 0)

    def test_an_update_between_forward_and_backward_raises_as_in_pytorch(self):
        model = slt.fully_shard(made(Net))
        optimizer = slt.AdamW(model.parameters())
        model(0).backward()
        loss = model(0)
        optimizer.step()
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            loss.backward()


class Reads(Case):
    def test_each_way_to_read_a_parameter(self):
        def pickled(weight):
            torch.save(weight, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()))

        def train(run):
            run.train(count=1)
            weight, scale = run.model.blocks[1].up.weight, run.model.blocks[1].scale
            for read in (
                lambda: weight.detach().cpu().numpy().copy(),
                lambda: weight.data[3:, ::2].T.tolist(),
                lambda: weight.double().std(0),
                lambda: weight.detach().view(torch.int32) >> 31,
                lambda: torch.from_dlpack(weight.detach()),
                lambda: torch.cat([block.up.weight for block in run.model.blocks]),
                lambda: [float(scale.detach()), scale.item(), float(f"{scale.detach():.7f}")],
                lambda: torch.equal(weight, weight.clone()),
                lambda: pickled(weight),
            ):
                run.note("a read", read())

        self.compare(Net, train)

    def test_what_was_read_outlasts_the_unit(self):
        def train(run):
            kept = []
            for block in run.model.blocks:
                block.up.register_forward_hook(lambda up, *_: kept.append(up.weight.detach() + 0))
            run.train(count=2)
            for weight in kept[:3] + kept[-3:]:
                run.note("a copy", weight)

        self.compare(Net, train)

    def test_a_module_keeps_its_names_and_shapes(self):
        def described(model):
            named = model.named_parameters()
            return str(model), [(n, p.shape, p.dtype, p.device, p.is_leaf) for n, p in named]

        model = slt.fully_shard(made(Net)).to(DEVICE).float()
        self.assertEqual(described(model), described(made(Net)))
        self.assertIsInstance(model.head.weight, nn.Parameter)
        self.assertIn("head.weight", repr(model.head.weight))


class Freezing(Case):
    def test_frozen_from_the_start(self):
        def make():
            net = Net()
            for part in (net.embedding, net.blocks[1], net.blocks[2].up.weight):
                part.requires_grad_(False)
            net.blocks[0].codes = nn.Parameter(torch.arange(37, dtype=torch.int16), False)
            net.blocks[0].wide = nn.Parameter(torch.randn(41, dtype=torch.float64), False)
            return net

        for strategy in ("full_shard", "no_shard"):
            self.compare(make, strategy=strategy)

    def test_freezing_and_unfreezing_in_mid_run(self):
        def make():
            net = Net()
            net.blocks[:2].requires_grad_(False)
            return net

        def train(run):
            blocks = run.model.blocks
            changes = (
                (blocks[1], True),
                (blocks[2], False),
                (blocks[0].up, True),
                (blocks[2], True),
                (blocks, False),
            )
            for step in run.steps(count=len(changes)):
                part, trains = changes[step]
                part.requires_grad_(trains)

        for strategy in ("full_shard", "shard_grad_op"):
            self.compare(make, train, strategy=strategy)

    def test_unfreezing_in_the_middle_of_an_accumulation(self):
        def train(run):
            run.model.head.requires_grad_(True)
            optimizer = run.optimizer()
            run.train(optimizer, count=1)
            run.loss().backward()
            run.clip()
            run.model.requires_grad_(True)
            run.train(optimizer, count=2)

        self.compare(lambda: Net().requires_grad_(False), train)


class Buffers(Case):
    def test_buffers_of_every_dtype(self):
        dtypes = (torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64)
        dtypes += (torch.bfloat16, torch.complex64)

        def make():
            net = Net()
            for number, dtype in enumerate(dtypes):
                net.blocks[0].register_buffer(f"kept_{number}", (torch.rand(7) * 9).to(dtype))
            net.register_buffer("large", torch.tensor(2**53 + 1))
            net.register_buffer("strided", torch.randn(5, 3).T, persistent=False)
            return net

        model = slt.fully_shard(made(make, seed=slt.rank()), param_dtype=torch.bfloat16)
        model(0).backward()
        self.assert_close(dict(model.named_buffers()), dict(made(make).named_buffers()), 0)

    def test_batch_statistics_stay_each_ranks(self):
        def make():
            return nn.Sequential(nn.Linear(WIDTH, 7, bias=False), nn.BatchNorm1d(7, momentum=None))

        def train(run):
            run.train(loss_of=lambda rank: run.model(features(5, WIDTH) + rank).sin().mean())
            self.assertEqual(run.model[1].num_batches_tracked, 3)

        self.compare(make, train)

    def test_a_cumulative_average_goes_on_after_a_resume(self):
        def fresh():
            return slt.fully_shard(made(partial(nn.BatchNorm1d, 1, momentum=None)))

        def give(model, mean):
            model(torch.tensor([[mean - 1.0], [mean + 1.0]], device=DEVICE))

        saved, resumed = fresh(), fresh()
        for mean in (1, 2, 3):
            give(saved, mean)
        slt.save(folder := harness.SCRATCH / f"average-on-{slt.world_size()}", saved)
        slt.load(folder, resumed)
        give(resumed, 10)
        self.assertAlmostEqual(resumed.running_mean.item(), 4, places=6)
