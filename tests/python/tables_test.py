"""`nn.Embedding` and `nn.EmbeddingBag` as sharded tables, against plain PyTorch."""

import copy
from functools import partial
from unittest import mock

import shardlib.torch as slt
import torch
from harness import DEVICE, Case, Run, made, on_ranks, whole
from nets import WIDTH, Block, features
from shardlib.torch._values import Values
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

USERS, ITEMS = 23, 41


def ids(rows, *shape, dtype=torch.int64):
    return torch.randint(rows, shape, dtype=dtype).to(DEVICE)


def bags(rank, dtype=torch.int64):
    """Ids, and offsets with the last. Ranks differ in their number of bags, and one is empty."""
    offsets = torch.tensor([0, 3, 3, 4, 21, 23, 29][: 4 + rank], dtype=dtype).to(DEVICE)
    return ids(ITEMS, int(offsets[-1]), dtype=dtype), offsets


def look_both_up(model, rank):
    items, offsets = bags(rank)
    return model.users(ids(USERS, len(offsets) - 1)) + model.items(items, offsets[:-1])


class Recommender(nn.Module):
    """`look_up(model, rank)` gives the rows that its block takes."""

    def __init__(self, look_up=look_both_up, users=nn.Embedding, items=nn.EmbeddingBag, **options):
        super().__init__()
        self.users = users(USERS, WIDTH, **options)
        self.items = items(ITEMS, WIDTH, **options)
        self.blocks = nn.ModuleList([Block()])
        self.look_up = look_up

    def forward(self, rank):
        return self.blocks[0](self.look_up(self, rank)).float().sin().sum() / 7


def with_tables(model, **options):
    kinds = nn.Embedding | nn.EmbeddingBag
    tables = [module for module in model.modules() if isinstance(module, kinds)]
    return slt.fully_shard(model, tables=tables, **options)


def clip(run, limit=0.5):
    """PyTorch's own clip takes no sparse gradients."""
    if run.is_sharded:
        return run.clip(limit)
    gradients = [p.grad for p in run.model.parameters() if p.grad is not None]
    norm = torch.stack([each.to_dense().norm() for each in gradients]).norm()
    run.note("the norm", norm)
    for gradient in gradients:
        gradient.mul_((limit / (norm + 1e-6)).clamp(max=1))


def by_rows(rule, passes=1, between=lambda run: None, set_to_none=True, **options):
    """Trains the tables by `rule`, and the rest by AdamW."""

    def train(run):
        rows = rule([run.model.users.weight, run.model.items.weight], lr=0.1, **options)
        optimizers = [rows, run.optimizer(run.model.blocks.parameters())]
        for _ in range(3):
            for _ in range(passes):
                run.loss().backward()
            between(run)
            clip(run)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
        for state in rows.state.values():
            for key, kept in state.items():
                run.note(key, kept.to_dense() if isinstance(kept, torch.Tensor) else kept)

    return train


class TablesCase(Case):
    def check(self, make=Recommender, train=Run.train, gathers=False, **options):
        """Unless it `gathers`, no table and no gradient may be made whole in training."""

        def watched(run):
            with mock.patch.object(Values, "gather", autospec=True) as gather:
                gather.side_effect = original
                train(run)
                slt.barrier()  # a rank that is ahead would go on to read the weights
            names = {call.args[0].name for call in gather.call_args_list}
            for name in ("'users.weight'", "'items.weight'", "'weight'"):
                self.assertTrue(gathers or not names & {name, f"the gradient of {name}"}, names)

        original = Values.gather
        self.compare(make, watched, shard=with_tables, **{"copying_gather": False} | options)

    def check_lookup(self, look_up, gathers=False, **options):
        self.check(partial(Recommender, look_up, **options), gathers=gathers)


class Lookups(TablesCase):
    def test_modes_and_padding(self):
        for mode in ("sum", "mean", "max"):
            for padding in (None, -2):
                with self.subTest(mode=mode, padding=padding):
                    items = partial(nn.EmbeddingBag, mode=mode)
                    self.check_lookup(look_both_up, items=items, padding_idx=padding)

    def test_a_padding_row_that_is_not_zero(self):
        def make():
            model = Recommender(lambda m, _: m.users(ids(3, 9)) + m.items(ids(3, 9, 2)))
            model.users.padding_idx = model.items.padding_idx = 1
            return model

        self.check(make)

    def test_the_last_offset_and_int32(self):
        items = partial(nn.EmbeddingBag, include_last_offset=True)
        self.check_lookup(lambda model, rank: model.items(*bags(rank, torch.int32)), items=items)

    def test_ids_of_any_shape(self):
        def look_up(model, rank):
            cube = model.users(ids(USERS, 3, 2 + rank, 5, dtype=torch.int32).permute(1, 2, 0))
            cube += model.users(ids(USERS))
            return cube + model.items(ids(ITEMS, 50, 3).t())

        self.check_lookup(look_up)

    def test_per_sample_weights(self):
        def look_up(is_learned, model, rank):
            items, offsets = bags(rank)
            weights = features(len(items))
            weights = weights * model.blocks[0].scale if is_learned else weights
            return model.items(items % 7, offsets[:-1], per_sample_weights=weights)

        items = partial(nn.EmbeddingBag, mode="sum", padding_idx=2)
        for is_learned in (False, True):
            self.check_lookup(partial(look_up, is_learned), items=items)

    def test_empty_batches(self):
        def look_up(model, rank):
            offsets = torch.arange(2 * rank, device=DEVICE)
            return model.users(ids(USERS, 2 * rank)) + model.items(ids(ITEMS, 3 * rank), offsets)

        self.check_lookup(look_up)

    def test_lookups_that_ranks_repeat_skip_or_leave_unused(self):
        def look_up(model, rank):
            rows = sum(model.users(ids(USERS, 4)) for _ in range(3 - rank))
            model.users(ids(USERS, 2))
            return rows if rank == 0 else rows * model.items(ids(ITEMS, 4, 3))

        self.check_lookup(look_up)

    def test_several_forwards_and_a_graph_that_is_used_twice(self):
        def train(run):
            loss = run.loss(lambda rank: run.model(rank) * run.model(rank) / 9)
            loss.backward(retain_graph=True)
            loss.backward()
            run.train(count=1)

        self.check(train=train)

    def test_one_rank_looks_up_without_gradients(self):
        def train(run):
            for _ in run.steps():
                for mode in (torch.no_grad, torch.inference_mode) if slt.rank() == 0 else ():
                    with mode():
                        run.note("rows", run.model.users(torch.arange(USERS, device=DEVICE)))

        self.check(train=train)

    def test_activation_checkpointing(self):
        def look_up(is_reentrant, model, rank):
            users, items = ids(USERS, 3), ids(ITEMS, 3, 2 + rank)
            return checkpoint(
                lambda x: x * model.users(users) * model.items(items),
                model.blocks[0](features()),
                use_reentrant=is_reentrant,
            )

        for is_reentrant in (False, True):
            self.check_lookup(partial(look_up, is_reentrant))

    def test_a_subclass_with_its_own_forward(self):
        class Scaled(nn.Embedding):
            def forward(self, given):
                return super().forward(given // 2) * 3

        self.check_lookup(look_both_up, users=Scaled)

    def test_other_uses_of_the_weight_gather_it(self):
        def make():
            model = Recommender(lambda m, rank: m.head(look_both_up(m, rank))[:, :WIDTH] / 5)
            model.head = nn.Linear(WIDTH, USERS)
            model.head.weight = model.users.weight
            return model

        self.check(make, gathers=True)

    def test_a_hook_on_the_weight_and_autograd_grad(self):
        def train(run, sparse=False):
            torch.manual_seed(slt.rank())
            (own,) = torch.autograd.grad(run.model(0), run.model.items.weight)
            run.note("its own", own.to_dense())
            run.model.users.weight.register_hook(lambda gradient: gradient * 3)
            by_rows(optim.SparseAdam if sparse else optim.Adam, eps=1e-3)(run)

        self.check(train=train)
        self.check(partial(Recommender, sparse=True), partial(train, sparse=True))


class Models(TablesCase):
    def test_strategies_and_copying_gathers(self):
        self.check(copying_gather=True)
        for strategy in ("shard_grad_op", "no_shard", "hybrid_shard"):
            self.check(strategy=strategy)

    def test_bfloat16(self):
        def train(run):
            expected = torch.bfloat16 if run.is_sharded else torch.float32
            self.assertEqual(run.model.users(ids(USERS, 2)).dtype, expected)
            run.train(optim.SGD(run.model.parameters(), lr=1))

        self.check(train=train, param_dtype=torch.bfloat16, tolerance=3e-2)
        self.check(lambda: Recommender().bfloat16(), tolerance=6e-2)

    def test_freezing_and_unfreezing(self):
        def make():
            model = Recommender().requires_grad_(False)
            model.items.requires_grad_()
            return model

        def train(run):
            for step in run.steps(count=4):
                run.model.requires_grad_().items.requires_grad_(step == 2)

        self.check(make, train)

    def test_a_table_of_two_rows_is_the_whole_model(self):
        def train(rule, run):
            optimizer = rule(run.model.parameters(), lr=0.1)
            for step in range(3):
                row = torch.tensor([step % 2], device=DEVICE)
                run.loss(lambda _, row=row: (run.model(row) * features(3)).sum()).backward()
                clip(run)
                optimizer.step()
                optimizer.zero_grad()

        self.check(partial(nn.Embedding, 2, 3), partial(train, optim.Adam))
        self.check(partial(nn.Embedding, 2, 3, sparse=True), partial(train, optim.SparseAdam))

    def test_edits_and_reads(self):
        def train(run):
            for _ in run.steps():
                with torch.no_grad():
                    run.model.users.weight.clamp_(-1, 1)
                    run.model.items.weight[10:30].fill_(0.25)
                    run.model.items.weight.renorm_(2, 0, 2)
            run.loss().backward()
            run.note("the gradient", run.model.items.weight.grad)
            run.clip(order=float("inf"))

        self.check(train=train, gathers=True)

    @on_ranks(3)
    def test_a_table_on_the_meta_device_is_drawn_in_pieces(self):
        make = partial(nn.Embedding, 300_001, 7, padding_idx=100_001)
        table = with_tables(make(device="meta"))
        with self.refused(slt.UsageError, "meta device"):
            table(ids(5, 2))
        with mock.patch.object(Values, "gather", side_effect=AssertionError):
            torch.manual_seed(slt.rank())
            table.reset_parameters()
            sums = optim.Adagrad(table.parameters()).state[table.weight]["sum"]
        self.assertLessEqual(sums.sharded_values.local.numel(), 100_001 * 7)
        drawn = whole(table.weight)
        self.assertEqual((drawn == 0).all(1).nonzero().tolist(), [[100_001]])
        if DEVICE.type == "cpu":  # what a GPU draws depends on the size of a piece
            self.assert_close(drawn, made(make).weight, 0)

    def test_ranks_start_from_rank_0_and_a_copy_is_plain(self):
        plain, twin = made(Recommender), copy.deepcopy(with_tables(made(Recommender, slt.rank())))
        self.assertIs(type(twin.items.weight), nn.Parameter)
        for model in (plain, twin):
            torch.manual_seed(0)
            model(0).backward()
        self.assert_close(twin.items.weight.grad, plain.items.weight.grad, 0)


class Refusals(Case):
    def test_a_bad_batch_on_one_rank_is_refused_on_all(self):
        model = with_tables(made(Recommender))
        good, tensor = ids(USERS, 3), partial(torch.tensor, device=DEVICE)
        for look_up, cause in (
            (lambda: model.users(tensor([0, USERS])), f"Use ids from 0 to {USERS - 1}"),
            (lambda: model.items(tensor([[-1]])), "id -1"),
            (lambda: model.users(good.float()), "ids of torch.float32"),
            (lambda: model.items(good), "offsets of one dimension"),
            (lambda: model.items(good, tensor([1])), "bad offsets"),
            (lambda: model.items(good, tensor([0, 4])), "bad offsets"),
            (lambda: model.items(good, tensor([0]), features(3)), "mode='sum'"),
        ):
            with self.subTest(cause), self.refused(slt.UsageError, cause):
                look_up() if slt.rank() == slt.world_size() - 1 else model.users(good)
                slt.barrier()
        self.assert_close(model.users(good), made(Recommender).users(good), 0)

    def test_what_cannot_be_a_table(self):
        for module, cause in (
            (nn.Linear(2, 3), "is a Linear"),
            (nn.Embedding(2, 3, scale_grad_by_freq=True), "scale_grad_by_freq"),
            (nn.Embedding(2, 3, max_norm=1), "max_norm"),
            (nn.Embedding(0, 3), "the shape (0, 3)"),
            (nn.Embedding(2, 3).double().requires_grad_(False), "torch.float64"),
            (nn.utils.parametrizations.weight_norm(nn.Embedding(2, 3)), "computes its weight"),
        ):
            with self.subTest(cause), self.refused(slt.UsageError, "'0'", cause):
                slt.fully_shard(nn.Sequential(module).to(DEVICE), tables=[module])
        with self.refused(slt.UsageError, "not a module of the model"):
            slt.fully_shard(made(Recommender), tables=[nn.Embedding(2, 3)])

    @on_ranks(2)
    def test_ranks_that_differ(self):
        model = made(Recommender)
        with self.refused(slt.MismatchError, "'users.weight'", "a table"):
            slt.fully_shard(model, tables=[model.users][: slt.rank()])
        with torch.no_grad():
            with_tables(model).users.weight.add_(slt.rank())
        with self.refused(slt.MismatchError, "Make each edit on every rank"):
            model.users(ids(USERS, 2))
