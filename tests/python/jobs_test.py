"""How a job starts and ends. Each test has one of its own."""

import contextlib
import gc
import os
import signal
import sys
import unittest
from functools import partial

import harness
import processes
import shardlib.torch as slt
import torch
from harness import Run, made, run_job, whole
from nets import Net, features


def trained():
    run = Run(slt.fully_shard(made(Net), copying_gather=True))
    run.train(count=1)
    return run


class Jobs(unittest.TestCase):
    def assert_fails(self, ending, *parts):
        self.assertEqual(ending.status, 1, ending.output)
        for part in parts:
            self.assertRegex(ending.output, part)

    def test_rank_0_works_alone_after_the_others_have_ended(self):
        kept = []  # as a script's globals are

        def script():
            kept.append(model := trained().model)
            torch.manual_seed(0)
            expected, weight = model(0).item(), whole(model.head.weight)
            if slt.rank() == 0:
                torch.manual_seed(0)
                print(model(0).item() == expected, whole(model.head.weight).equal(weight))

        self.assertEqual(run_job(script, 3), [(0, "True True\n"), (0, ""), (0, "")])

    def test_rank_0_works_alone_at_the_end_of_a_function(self):
        def script():
            model = trained().model
            weight = whole(model.head.weight)
            if slt.rank() == 0:
                print(whole(model.head.weight).equal(weight), model(0).isfinite().item())

        self.assertEqual(run_job(script, 2), [(0, "True True\n"), (0, "")])

    def test_a_rank_that_raises(self):
        def script():
            run = trained()
            if slt.rank() == 1:
                raise KeyError("planted")
            run.train()

        first, failed, last = run_job(script, 3)
        self.assert_fails(failed, "KeyError: 'planted'")
        for ending in (first, last):
            self.assert_fails(ending, "shardlib.errors.RankError: .*rank [012]")

    def test_a_rank_that_is_killed_in_backward(self):
        def script():
            run = trained()
            if slt.rank() == 1:
                run.model.blocks[1].scale.register_hook(
                    lambda _: os.kill(os.getpid(), signal.SIGKILL)
                )
            run.train()

        survivor, killed = run_job(script, 2)
        self.assertEqual(killed.status, -signal.SIGKILL)
        self.assert_fails(survivor, "shardlib.errors.RankError: .*rank 1")

    def test_a_rank_that_runs_out_of_batches(self):
        def script():
            run = trained()
            run.train(count=2 - slt.rank())

        longer, _ = run_job(script, 2)
        self.assert_fails(longer, "MismatchError", r"backward\(\)", "the end of its script")

    def test_a_rank_that_exits_with_a_status(self):
        def script():
            run = trained()
            if slt.rank() == 1:
                sys.exit(3)
            run.train()

        survivor, left = run_job(script, 2)
        self.assertEqual(left.status, 3)
        self.assert_fails(survivor, "MismatchError", "rank 1 is at the end of its script")

    def test_a_model_that_one_rank_has_deleted(self):
        def script():
            model = trained().model
            if slt.rank() == 1:
                del model
                gc.collect()
                slt.barrier()
            else:
                model(0)

        user, other = run_job(script, 2)
        self.assert_fails(other, "MismatchError: .*deleted.*Keep it on every rank")
        self.assert_fails(user, "RankError: .*rank 1")

    def test_a_backward_that_raises_on_one_rank(self):
        def script():
            run = trained()
            if slt.rank() == 1:
                run.model.blocks[1].scale.register_hook(lambda _: 1 / 0)
            optimizer = run.optimizer()
            with contextlib.suppress(ZeroDivisionError):
                run.loss().backward()
            optimizer.step()

        for ending in run_job(script, 2):
            self.assert_fails(ending, r"MismatchError: .*a backward\(\) that failed")

    @unittest.skipIf(harness.MOST_RANKS < 2, "it needs 2 GPUs")
    def test_a_rank_that_stalls(self):
        reader, writer = os.pipe()
        self.addCleanup(lambda: (os.close(reader), os.close(writer)))

        def script():
            os.environ["SHARDLIB_TIMEOUT"] = "3"
            harness.connect()
            if slt.rank() == 1:
                os.read(reader, 1)
                return
            try:
                slt.barrier()
            finally:
                os.write(writer, b".")

        waiting, _ = processes.run_to_the_end(script, 2)
        self.assert_fails(waiting, "shardlib.errors.TimeoutError: .*rank 1")

    @unittest.skipUnless(harness.DEVICE.type == "cpu", "GPUs use no threads")
    def test_ranks_with_threads(self):
        def script():
            torch.set_num_threads(2)
            harness.connect()
            harness.Case().compare(partial(torch.nn.Linear, 701, 601), train)

        def train(run):
            run.train(loss_of=lambda _: run.model(features(2, 701)).square().mean(), count=2)

        self.assertEqual(processes.run_to_the_end(script, 2), [(0, "")] * 2)

    def test_a_device_that_is_not_supported(self):
        (ending,) = processes.run_to_the_end(lambda: slt.init("mps"), 1)
        self.assert_fails(ending, "UsageError: .*'mps'. Use the CPU or a CUDA device")
