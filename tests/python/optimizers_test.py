"""PyTorch's optimizers and the package's, on the shards."""

import copy
import inspect
from functools import partial

import shardlib.torch as slt
import torch
import transformers.optimization
from harness import Case, Run, made, on_ranks
from nets import Net, tokens
from torch import nn, optim

small_net = partial(Net, depth=1)
# These have tests of their own.
APART = {"Optimizer", "LBFGS", "SparseAdam", "Muon"}
OPTIONS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True, "eps": 1e-3},
    "Adam": {"amsgrad": True, "weight_decay": 0.1, "eps": 1e-3},
    "Adagrad": {"initial_accumulator_value": 1e-3, "lr_decay": 0.1},
    **{name: {"eps": 1e-3} for name in ("AdamW", "Adamax", "NAdam", "RAdam")},
}


def optimizers_with(option):
    """All that this PyTorch has, so that a new one is tested too."""
    for name, kind in vars(optim).items():
        is_optimizer = isinstance(kind, type) and issubclass(kind, optim.Optimizer)
        if is_optimizer and name not in APART and option in inspect.signature(kind).parameters:
            yield name, partial(kind, lr=1e-2, **OPTIONS.get(name, {}))


class Lion(optim.Optimizer):
    """Written as scripts write their own, on `.data`."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            moment = self.state[parameter].setdefault("moment", torch.zeros_like(parameter.data))
            direction = (0.9 * moment + 0.1 * parameter.grad.data).mul(1e2).tanh()
            parameter.data = parameter.data - 0.01 * direction
            moment.lerp_(parameter.grad, 0.01)


class Optimizers(Case):
    def assert_state_is_sharded(self, optimizer, parameter):
        """The ranks together hold each element once."""
        state = optimizer.state[parameter].values()
        kept = [each for each in state if torch.is_tensor(each) and each.shape == parameter.shape]
        self.assertTrue(kept)
        for tensor in kept:
            held = tensor.sharded_values.local.untyped_storage().nbytes() // tensor.itemsize
            self.assertEqual(round(slt.mean(held).item() * slt.world_size()), parameter.numel())

    def check(self, make_optimizer, is_elementwise=True, **options):
        def train(run):
            optimizer = make_optimizer(run.model.parameters())
            run.train(optimizer)
            weight = run.model.head.weight
            for key, kept in optimizer.state[weight].items():
                run.note(key, kept)
            if run.is_sharded and is_elementwise:
                self.assert_state_is_sharded(optimizer, weight)

        self.compare(small_net, train, **options)

    def check_all(self, **form):
        (option,) = form
        chosen = dict(optimizers_with(option))
        self.assertLessEqual({"SGD", "Adam", "AdamW", "Adagrad"}, set(chosen))
        for name, kind in chosen.items():
            with self.subTest(name):
                self.check(partial(kind, **form), is_elementwise=name != "Adafactor")

    def test_all_in_their_plain_form(self):
        self.check_all(foreach=False)

    def test_all_in_their_foreach_form(self):
        self.check_all(foreach=True)

    def test_all_in_their_fused_form(self):
        self.check_all(fused=True)

    def test_one_that_a_script_has_written(self):
        self.check(Lion)

    def test_the_adafactor_of_transformers(self):
        self.check(partial(transformers.optimization.Adafactor, beta1=0.5), is_elementwise=False)

    def test_steps_without_an_optimizer(self):
        def train(run):
            for _ in range(2):
                run.loss().backward()
                for parameter in run.model.parameters():
                    parameter.grad.data = parameter.grad.data * 2
                    parameter.data -= 0.1 * parameter.grad
                    parameter.grad.data.zero_()

        self.compare(small_net, train)

    def test_muon_works_on_whole_matrices(self):
        def train(run):
            run.train(optim.Muon([p for p in run.model.parameters() if p.ndim == 2], lr=1e-2))

        # It orthogonalises in bfloat16, where the last bit of a gradient can tip a rounding.
        self.compare(small_net, train, tolerance=1e-3)

    def test_sparse_gradients(self):
        for kind in (optim.SGD, optim.Adagrad):

            def train(run, kind=kind):
                optimizer = kind(list(run.model.parameters()), lr=0.1)
                for _ in range(3):
                    run.loss(lambda _: run.model(tokens()).sin().sum()).backward()
                    optimizer.step()
                    optimizer.zero_grad()

            with self.subTest(kind.__name__), torch.sparse.check_sparse_tensor_invariants():
                self.compare(partial(nn.Embedding, 29, 5, sparse=True), train)

    def test_the_options_of_the_packages_adamw(self):
        for options in ({}, {"amsgrad": True}, {"maximize": True}, {"lr": torch.tensor(0.02)}):

            def train(run, options=options):
                optimizer = run.optimizer(weight_decay=0.2, betas=(0.7, 0.8), **options)
                run.train(optimizer)
                for key, kept in optimizer.state[run.model.head.weight].items():
                    run.note(key, kept)
                if run.is_sharded:
                    self.assert_state_is_sharded(optimizer, run.model.head.weight)

            self.compare(small_net, train)

    def test_state_passes_between_the_two_adamws(self):
        def train(run):
            first = run.optimizer()
            run.train(first, count=2)
            second = optim.AdamW(run.model.parameters())
            second.load_state_dict(copy.deepcopy(first.state_dict()))
            run.train(second, count=1)
            third = run.optimizer()
            third.load_state_dict(second.state_dict())
            run.train(third, count=1)
            if run.is_sharded:
                self.assert_state_is_sharded(third, run.model.head.weight)

        self.compare(small_net, train)

    def test_two_optimizers_share_a_model(self):
        def train(run):
            model = run.model
            others = optim.SGD([*model.embedding.parameters(), *model.head.parameters()], 0.1)
            blocks = run.optimizer(model.blocks.parameters())
            for _ in range(3):
                run.loss().backward()
                run.clip()
                for optimizer in (blocks, others):
                    optimizer.step()
                    optimizer.zero_grad()

        self.compare(Net, train)

    @on_ranks(3)
    def test_no_rank_holds_much_more_than_its_share(self):
        model = made(lambda: nn.Sequential(*(nn.Linear(301, 301) for _ in range(3))))
        run = Run(slt.fully_shard(model))
        optimizer = run.optimizer()
        run.train(optimizer, lambda _: model(model[0].bias).sum(), count=1)
        held = sum(s["exp_avg"].sharded_values.local.numel() for s in optimizer.state.values())
        self.assertLess(held, 0.35 * sum(p.numel() for p in model.parameters()))
