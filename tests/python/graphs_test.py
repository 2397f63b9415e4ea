"""Forward passes that do more than call each block once."""

import warnings
from functools import partial

import shardlib.torch as slt
import torch
from harness import DEVICE, STRATEGIES, Case, on_ranks
from nets import WIDTH, WORDS, Block, Net, features, in_turn, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint


class WithSideLoss(Block):
    """It is made after the output, and so comes first in backward."""

    def __init__(self):
        super().__init__()
        self.side_norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        output = super().forward(x)
        self.side_loss = self.side_norm(output).pow(3).mean()
        return output


class KeepingItsInside(Block):
    def forward(self, x):
        self.inside = self.up(self.norm(x))
        return x + self.down(self.inside)


class ReturningItsWeights(Block):
    def forward(self, x):
        return super().forward(x), self.up.weight, self.norm.bias[None]


class Product(torch.autograd.Function):
    """`x @ weight.T`, with a backward of its own."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x)
        context.weight = weight
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient @ context.weight, gradient.flatten(0, -2).T @ x.flatten(0, -2)


class Paths(Case):
    def test_blocks_that_are_called_twice_and_out_of_order(self):
        def through(blocks, x, _rank):
            return in_turn([blocks[number] for number in (2, 0, 0, 1, 2)], x)

        for strategy in STRATEGIES:
            self.compare(partial(Net, through), strategy=strategy)

    def test_two_forwards_feed_one_loss(self):
        def train(run):
            run.train(loss_of=lambda rank: (run.model(rank) - 2 * run.model(rank)).sigmoid())

        self.compare(Net, train)

    def test_several_forwards_before_their_backwards(self):
        def train(run):
            optimizer = run.optimizer()
            for _ in range(2):
                first, _unused, last = run.loss(), run.loss(), run.loss()
                first.backward()
                last.backward()
                run.clip()
                optimizer.step()
                optimizer.zero_grad()

        self.compare(Net, train)

    def test_a_block_that_all_ranks_skip_gets_no_gradient_and_no_decay(self):
        def through(blocks, x, _rank):
            return in_turn([block for block in blocks if block is not blocks[blocks.skipped]], x)

        def train(run):
            optimizer = run.optimizer(weight_decay=1.0)
            for run.model.blocks.skipped in (1, 0, 2, 1):
                run.loss().backward()
                self.assertIsNone(run.model.blocks[run.model.blocks.skipped].up.weight.grad)
                run.clip()
                optimizer.step()
                optimizer.zero_grad()

        self.compare(partial(Net, through), train)

    @on_ranks(2, 3)
    def test_each_rank_takes_its_own_random_path(self):
        def through(blocks, x, _rank):
            path = torch.randint(len(blocks), (int(torch.randint(5, ())),))
            return in_turn([blocks[number] for number in path], x)

        for strategy in STRATEGIES:
            self.compare(partial(Net, through), lambda run: run.train(count=5), strategy=strategy)

    @on_ranks(2, 3)
    def test_ranks_make_different_numbers_of_forwards(self):
        def train(run):
            run.train(loss_of=lambda rank: sum(run.model(rank) for _ in range(rank + 1)))

        self.compare(Net, train)

    def test_parts_that_are_called_without_the_model(self):
        def train(run):
            def loss_of(_rank):
                hidden = run.model.blocks[1].up(run.model.blocks[2](features()))
                return run.model.head.forward(hidden @ run.model.blocks[0].up.weight).sin().mean()

            run.train(loss_of=loss_of)

        self.compare(Net, train)

    def test_a_side_loss_on_each_block(self):
        def train(run):
            model = run.model
            run.train(loss_of=lambda rank: model(rank) + sum(b.side_loss for b in model.blocks))

        self.compare(partial(Net, block=WithSideLoss), train)

    def test_a_loss_of_only_what_frozen_blocks_have_kept(self):
        def make():
            net = Net(block=KeepingItsInside)
            net.blocks.requires_grad_(False)
            return net

        def train(run):
            def loss_of(rank):
                run.model(rank)
                return sum(block.inside.square().mean() for block in run.model.blocks)

            run.train(loss_of=loss_of)

        self.compare(make, train)

    def test_blocks_that_return_their_weights(self):
        def through(blocks, x, _rank):
            returned = []
            for block in blocks:
                x, *weights = block(x)
                returned.append(weights)
            for matrix, row in returned:
                x = (x @ matrix.T).tanh() @ matrix + row
            return x

        self.compare(partial(Net, through, ReturningItsWeights))

    def test_a_penalty_on_the_parameters_outside_forward(self):
        def train(run):
            def loss_of(rank):
                first, second = (run.model.blocks[number].up.weight for number in (0, 2))
                penalty = sum(parameter.norm() for parameter in run.model.parameters())
                return run.model(rank) + 0.1 * penalty + (first * second).sum()

            run.train(loss_of=loss_of)

        self.compare(Net, train)

    def test_tied_parameters_and_a_shared_block(self):
        def make():
            net = Net(depth=4)
            net.head.weight = net.embedding.weight
            net.blocks[2].up.weight = net.blocks[0].up.weight
            net.blocks[3] = net.blocks[1]
            return net

        def train(run):
            self.assertIs(run.model.head.weight, run.model.embedding.weight)
            run.train()

        for strategy in STRATEGIES:
            self.compare(make, train, strategy=strategy)

    def test_embeddings_with_each_option(self):
        def make():
            options = ({"padding_idx": -2}, {"scale_grad_by_freq": True})
            tables = [nn.Embedding(WORDS, 5, **each) for each in options]
            return nn.ModuleList([*tables, nn.EmbeddingBag(WORDS, 5, mode="max")])

        def train(run):
            run.train(loss_of=lambda _: sum(t(tokens(7, 9)).sin().mean() for t in run.model))

        self.compare(make, train)

    def test_a_function_with_its_own_backward(self):
        def through(blocks, x, _rank):
            for block in blocks:
                x = x + block.down(Product.apply(x, block.up.weight))
            return x

        self.compare(partial(Net, through))

    def test_a_penalty_on_the_gradient_of_the_input(self):
        def train(run):
            def loss_of(_rank):
                x = features().requires_grad_()
                output = in_turn(run.model.blocks, x).square().mean()
                (slope,) = torch.autograd.grad(output, x, create_graph=True)
                return output + slope.square().sum()

            run.train(loss_of=loss_of)

        self.compare(Net, train)

    def test_autograd_grad_gives_a_ranks_own_gradient_and_keeps_none(self):
        def train(run):
            torch.manual_seed(slt.rank())
            for gradient in torch.autograd.grad(run.model(0), list(run.model.parameters())):
                run.note("a gradient", gradient)
            self.assertTrue(all(parameter.grad is None for parameter in run.model.parameters()))
            run.train(count=1)

        self.compare(Net, train)

    def test_a_loss_through_an_inner_step(self):
        def train(run):
            def loss_of(rank):
                named = dict(run.model.named_parameters())
                slopes = torch.autograd.grad(run.model(rank), [*named.values()], create_graph=True)
                stepped = {n: named[n] - 0.1 * s for n, s in zip(named, slopes, strict=True)}
                return torch.func.functional_call(run.model, stepped, rank)

            run.train(loss_of=loss_of, count=2)

        self.compare(Net, train)

    @on_ranks(2)
    def test_a_compiled_block(self):
        def train(run):
            run.model.blocks[1].compile(backend="aot_eager")
            run.train(count=2)

        self.addCleanup(torch.compiler.reset)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Dynamo")  # as when it traces the package itself
            self.compare(Net, train, copying_gather=True)

    def test_parametrizations(self):
        def make():
            net = Net()
            nn.utils.parametrizations.weight_norm(net.blocks[0].up)
            nn.utils.parametrizations.spectral_norm(net.blocks[1].up)
            return net

        self.compare(make)

    def test_a_parameter_without_elements_and_one_that_is_not_contiguous(self):
        def make():
            net = Net(lambda blocks, x, _: in_turn(blocks, x) + blocks[1].empty.sum())
            net.blocks[1].empty = nn.Parameter(torch.empty(0, 3))
            net.head.weight = nn.Parameter(torch.randn(WIDTH, WORDS).T / 4)
            return net

        self.compare(make)


def checkpointed(blocks, x, rank, *, span=1, skips=False, **options):
    chosen = [block for number, block in enumerate(blocks) if not (skips and number == rank)]
    for first in range(0, len(chosen), span):
        x = checkpoint(partial(in_turn, chosen[first : first + span]), x, **options)
    return x


class Checkpointing(Case):
    def test_both_kinds_around_one_block_and_several(self):
        for is_reentrant in (False, True):
            for options in ({}, {"span": 2, "skips": True}):
                with self.subTest(is_reentrant=is_reentrant, **options):
                    through = partial(checkpointed, use_reentrant=is_reentrant, **options)
                    self.compare(partial(Net, through))

    def test_both_kinds_nested_around_the_whole_model(self):
        warnings.filterwarnings("ignore", "None of the inputs")  # of any nested reentrant one
        for is_reentrant in (False, True):

            def train(run, is_reentrant=is_reentrant):
                def loss_of(rank):
                    one = torch.ones((), device=DEVICE, requires_grad=True)
                    return checkpoint(
                        lambda x: x * run.model(rank), one, use_reentrant=is_reentrant
                    )

                run.train(loss_of=loss_of)

            with self.subTest(is_reentrant=is_reentrant):
                through = partial(checkpointed, use_reentrant=is_reentrant)
                self.compare(partial(Net, through), train)

    def test_saved_tensors_that_a_hook_moves(self):
        def train(run):
            def loss_of(rank):
                with torch.autograd.graph.save_on_cpu():
                    return run.model(rank)

            run.train(loss_of=loss_of)

        self.compare(Net, train)
