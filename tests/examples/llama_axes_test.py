"""On pipelines and with experts, train_llama learns what it learns on one rank."""

import json
import math
import random
import struct
import unittest

from llama_case import MIXTRAL, LlamaCase, runnable
from llama_meshes import SCHEDULES, SEQUENCE, mesh, scheduled
from trainer_case import ON_GPU, SEQ, read_tensors, write_tensors

EVERY_AXIS = mesh(1, 2, pipeline=2, expert=2)


class Pipelines(LlamaCase):
    def test_fewer_micro_batches_than_stages_and_a_short_one(self) -> None:
        layouts = [mesh(1, 1, *scheduled(name), pipeline=3) for name in SCHEDULES]
        batches = ("--layers", 7, "--global-batch", 3, "--dropout", 0.2)
        self.assert_like_one_rank(runnable(*layouts, mesh(3, 1, pipeline=2)), *batches)

    @unittest.skipIf(ON_GPU, "the schedule does not depend on the device")
    def test_a_layer_to_each_stage_and_three_stages_to_a_rank(self) -> None:
        chunks = (*scheduled("interleaved"), "--pipeline-chunks", 3)
        layouts = [mesh(1, 1, pipeline=6), mesh(2, 1, *chunks, pipeline=2)]
        self.assert_like_one_rank(layouts, "--layers", 6, "--global-batch", 13)

    def test_stages_that_have_only_the_embedding_or_the_head(self) -> None:
        layouts = [
            mesh(1, 1, pipeline=3),
            mesh(1, 2, SEQUENCE, *scheduled("interleaved"), pipeline=2),
        ]
        self.assert_like_one_rank(layouts)

    def test_a_tied_embedding_stays_one_tensor(self) -> None:
        # A checkpoint has one copy of it, so a resume would change another that strayed.
        flags = (*mesh(2, 1, pipeline=2), "--lr", 0.01, "--steps", 12)
        unbroken = self.outcome(*flags)
        saving = ("--checkpoint", self.folder / "run", "--resume")
        self.train(*flags, *saving, "--steps", 10)
        self.assertTrue(self.outcome(*flags, *saving) == unbroken)

    def test_a_trace_shows_each_schedule(self) -> None:
        trace = self.folder / "trace.json"
        for name, expected in ("gpipe", ["FFFBBB", "FFFBBB"]), ("1f1b", ["FFBFBB", "FBFBFB"]):
            layout = mesh(1, 1, *scheduled(name), pipeline=2)
            self.train(*layout, "--steps", 1, "--global-batch", 6, "--trace", trace)
            events = json.loads(trace.read_text())["traceEvents"]
            found = ["", ""]
            for event in sorted(events, key=lambda event: event.get("ts", 0)):
                if event["name"].startswith(("forward stage", "backward stage")):
                    found[event["pid"]] += event["name"][0].upper()
            self.assertEqual(found, expected)


class Experts(LlamaCase):
    def test_the_gradients_do_not_depend_on_the_degree(self) -> None:
        # AdamW hides a factor on a gradient, but the norm shows it.
        layouts = [mesh(4 // degree, 1, expert=degree) for degree in (1, 2, 4)]
        self.assert_like_one_rank(layouts, *MIXTRAL, "--layers", 2, "--dropout", 0.2)

    def test_ranks_with_no_data_and_experts_with_no_tokens(self) -> None:
        one_token = ("--seq", 1, "--global-batch", 1, "--experts-per-token", 2)
        layouts = runnable(mesh(1, 1, expert=4), mesh(2, 2, SEQUENCE, pipeline=2, expert=2))
        self.assert_like_one_rank(layouts, *MIXTRAL, "--layers", 2, *one_token)

    def test_a_capacity_changes_no_bit_or_is_an_error(self) -> None:
        flags = (*MIXTRAL, "--layers", 2, *mesh(1, 1, expert=3))
        self.assertTrue(self.outcome(*flags, "--expert-capacity", 2.5) == self.outcome(*flags))
        alike = ("--text", self.write("alike", b"a" * 200))
        self.assert_refused((*flags, *alike, "--expert-capacity", 1), "raise --expert-capacity")

    def test_a_run_that_goes_past_the_capacity_is_saved_and_loses_no_bit(self) -> None:
        # Only the last samples are all routed alike: first those to train on, then the held-out.
        varied = bytes(random.Random(2).choices(range(256), k=SEQ * 33))
        flags = (*MIXTRAL, "--layers", 2, *mesh(1, 1, pipeline=2, expert=2), "--no-shuffle")
        flags += ("--experts-per-token", 1, "--micro-batch", 6, "--steps", 4)
        text = ("--text", self.write("mixed", varied + b"a" * SEQ * 24), "--held-out", 0.22)
        expected = self.outcome(*flags, *text)[2]
        for step, validation in (3, ()), (1, ("--eval-every", 1)):
            run = (*flags, *text, "--checkpoint", self.folder / f"run{step}", "--resume")
            result = self.attempt(*run, *validation, "--expert-capacity", 1.6)
            self.assert_one_error(result, "raise --expert-capacity", f"Step {step} is saved")
            self.assertTrue(self.outcome(*run)[2] == expected)
            self.assertEqual([line["step"] for line in self.steps()], [1, 2, 3, 4])

    def test_first_weights_differ_between_experts_but_not_between_meshes(self) -> None:
        flags = (*MIXTRAL, "--steps", 0)
        expected = self.outcome(*flags)[2]
        weights = read_tensors(self.export)
        for matrix in "w1", "w2", "w3":
            name = "model.layers.4.block_sparse_moe.experts.{}." + matrix + ".weight"
            self.assertEqual(len({weights[name.format(e)][1] for e in range(6)}), 6)
        for layout in runnable(mesh(1, 1, expert=4), EVERY_AXIS):
            self.assertTrue(self.outcome(*flags, *layout)[2] == expected, layout)


@unittest.skipIf(ON_GPU, "there are not that many devices")
class EveryAxis(LlamaCase):
    fresh_model = (*LlamaCase.fresh_model, *MIXTRAL, "--layers", 3)

    def test_every_way_to_shard(self) -> None:
        ways = (
            ("--strategy", "shard_grad_op", "--copying-gather", SEQUENCE),
            ("--strategy", "no_shard", "--no-sync"),
            ("--no-sync", "--transport", "processes", *scheduled("gpipe")),
            ("--strategy", "hybrid_shard", "--cpu-offload", SEQUENCE),
            ("--wrap", "none"),
            ("--backward-prefetch", "off", "--no-forward-prefetch", "--limit-all-gathers", 1),
        )
        self.assert_like_one_rank([mesh(2, 2, *way, pipeline=2, expert=2) for way in ways])

    def test_every_way_to_update(self) -> None:
        for flags in (
            ("--optimizer", "muon", "--ema", 0.5, "--eval-every", 2),
            ("--clip-norm", "l1", "--schedule", "cosine", "--warmup", 1),
            ("--clip-norm", "max", "--clip", 0.01, "--threads", 2),
        ):
            self.assert_like_one_rank([EVERY_AXIS], *flags)

    def test_a_run_goes_on_on_another_mesh(self) -> None:
        unbroken = self.result("--steps", 4)
        for view in "sharded", "full":
            saving = ("--checkpoint", self.folder / view, "--resume", "--view", view)
            self.log.unlink()
            self.train(*saving, *EVERY_AXIS, "--steps", 2)
            resumed = self.result(*saving, *mesh(1, 1, pipeline=3, expert=4), "--steps", 4)
            self.assert_close(resumed, unbroken)

    def test_a_nan_in_one_expert_makes_every_rank_skip_everything(self) -> None:
        model = self.folder / "model"
        self.train("--steps", 0, "--export", model)
        tensors = read_tensors(model)
        name = "model.layers.2.block_sparse_moe.experts.5.w2.weight"
        shape, values = tensors[name]
        tensors[name] = shape, struct.pack("f", math.nan) + values[4:]
        write_tensors(model, tensors)
        self.train("--init", model, *EVERY_AXIS, "--sample-tokens", 0)
        self.assertEqual([step.get("skipped") for step in self.steps()], [True] * 3)
        self.assertTrue(read_tensors(self.export) == tensors)
