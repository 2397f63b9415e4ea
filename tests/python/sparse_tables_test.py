"""Tables with `sparse=True`, whose steps touch only the rows that were looked up."""

import contextlib
import copy
import io
import runpy
from functools import partial
from pathlib import Path

import shardlib.torch as slt
import torch
from harness import DEVICE, SCRATCH, made, on_ranks, whole
from tables_test import Recommender, TablesCase, by_rows, with_tables
from torch import optim


class SparseGradients(TablesCase):
    make = partial(Recommender, sparse=True, padding_idx=3)

    def test_a_step_makes_no_dense_gradient(self):
        for rule, options in (
            (optim.SGD, {}),
            (optim.SGD, {"foreach": True}),
            (optim.Adagrad, {"lr_decay": 0.1, "eps": 1e-3}),
            (optim.Adagrad, {"foreach": True, "maximize": True, "eps": 1e-3}),
            (optim.SparseAdam, {"eps": 1e-3}),
            (optim.SparseAdam, {"maximize": True, "eps": 1e-3, "set_to_none": False}),
        ):

            def train(run, rule=rule, options=options):
                by_rows(rule, passes=2, **options)(run)
                if run.is_sharded:
                    self.assertEqual(
                        run.model.items.weight.sharded_values.gradient._local.numel(), 0
                    )

            with self.subTest(rule=rule.__name__, **options):
                self.check(self.make, train)

    def test_one_rank_looks_up_before_the_clip(self):
        def between(run):
            if slt.rank() == slt.world_size() - 1:
                with torch.no_grad():
                    run.note("rows", run.model.users(torch.arange(3, device=DEVICE)))

        self.check(self.make, by_rows(optim.SparseAdam, between=between, eps=1e-3))

    def test_tables_in_files(self):
        folder = Path(__file__).parents[2] / "build/table-files"  # SCRATCH may be in memory

        def train(run):
            by_rows(optim.SGD)(run)
            if run.is_sharded:
                self.assertIn(str(folder.resolve()), Path("/proc/self/maps").read_text())

        if DEVICE.type == "cpu":
            self.check(self.make, train, table_folder=folder)
        with self.refused(slt.UsageError, "table_folder"):
            with_tables(made(self.make), table_folder=3)

    def test_momentum(self):
        self.check(self.make, by_rows(optim.SGD, momentum=0.9, nesterov=True))

    def test_edits_of_the_gradient_keep_its_rows(self):
        def between(run):
            run.model.users.weight.grad.div_(2)
            weight = run.model.items.weight
            weight.grad = weight.grad.coalesce()
            (weight.grad if run.is_sharded else weight.grad.values()).clamp_(min=0)
            run.loss().backward()

        self.check(self.make, by_rows(optim.SparseAdam, between=between, eps=1e-3))

    def test_a_loss_scaler_and_states_that_are_loaded_back(self):
        def train(run):
            scaler = torch.amp.GradScaler(DEVICE.type)
            make = partial(optim.SparseAdam, [run.model.items.weight], lr=0.1, eps=1e-3)
            optimizer = make()
            for _ in range(3):
                scaler.scale(run.loss()).backward()
                scaler.step(optimizer)
                scaler.update()
                run.model.zero_grad()
                weights, state = copy.deepcopy((run.model.state_dict(), optimizer.state_dict()))
                torch.nn.init.ones_(run.model.items.weight)
                run.model.load_state_dict(weights)
                optimizer = make()
                optimizer.load_state_dict(state)

        self.check(self.make, train, gathers=True)

    def test_a_run_resumes_on_more_ranks(self):
        def start(model):
            return model, optim.SparseAdam([model.users.weight, model.items.weight], eps=1e-3)

        def step(seed, model, optimizer):
            """All ranks have one batch, so their number does not matter."""
            torch.manual_seed(seed)
            model(0).backward()
            optimizer.step()
            model.zero_grad()
            return model, optimizer

        folder = SCRATCH / f"tables-{slt.world_size()}"
        slt.save(folder, *step(0, *start(with_tables(made(self.make)))))
        resumed = start(with_tables(made(self.make, seed=1)))
        slt.load(min(SCRATCH.glob("tables-?")), *resumed)
        plain, _ = step(1, *step(0, *start(made(self.make))))
        self.assert_close(step(1, *resumed)[0].state_dict(), plain.state_dict(), 1e-6)

    def test_sparse_adam_needs_a_table(self):
        model = slt.fully_shard(made(self.make))
        model(slt.rank()).backward()
        with self.refused(slt.UsageError, "'users.weight'", "tables=[...]"):
            optim.SparseAdam([model.users.weight]).step()

    @on_ranks(2)
    def test_the_example_learns(self):
        script = Path(__file__).parents[2] / "examples/pytorch/recommend.py"
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(script), run_name="__main__")
        if slt.rank() == 0:
            self.assertLess(float(printed.getvalue().split()[-1]), 0.1)

    def test_a_dense_optimizer_has_its_dense_meaning(self):
        def train(run):
            run.model.users.sparse = run.model.items.sparse = run.is_sharded
            run.train()

        self.check(self.make, train)

    @on_ranks(2)
    def test_a_hook_of_the_step_sees_all_rows(self):
        model, seen = with_tables(made(self.make)), []
        weight = model.items.weight
        optimizer = optim.SparseAdam([weight])
        optimizer.register_step_pre_hook(lambda *_: seen.append(whole(weight.grad.coalesce())))
        model(slt.rank()).backward()
        optimizer.step()
        self.assert_close(seen, [whole(weight.grad)], 0)
        with self.refused(slt.UsageError, "no indices and values"):
            weight.grad.values()
