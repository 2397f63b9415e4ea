"""train_llama learns on any mesh what it learns on one rank."""

import itertools
import math
import random
import shutil
import unittest

from llama_case import LlamaCase, runnable
from llama_meshes import SEQUENCE, mesh
from trainer_case import ON_GPU, SEQ, only_on_double, pack_ids, read_tensors


class OnAGpu(LlamaCase):
    @only_on_double
    def test_a_steady_step_waits_only_for_the_one_before(self) -> None:
        self.assert_one_wait_a_step(2, "--tensor", 2, SEQUENCE)
        self.assert_one_wait_a_step(4, "--pipeline", 2)


class LikeOneRank(LlamaCase):
    def test_norm_weights_stay_equal_under_sequence_parallelism(self) -> None:
        # A checkpoint has one copy of a weight, so a resume would change another that strayed.
        flags = ("--lr", 0.01, "--steps", 12)
        expected = self.result(*flags)
        self.assertGreater(max(abs(x - 1) for x in expected.weights["model.norm.weight"]), 0.05)
        saving = ("--checkpoint", self.folder / "run", "--resume", "--save-every", 10)
        for layout in runnable(mesh(2, 2, SEQUENCE), mesh(1, 4, SEQUENCE)):
            with self.subTest(layout=layout):
                shutil.rmtree(self.folder / "run", ignore_errors=True)
                unbroken = self.result(*flags, *saving, *layout)
                self.assert_close(unbroken, expected)
                shutil.rmtree(self.folder / "run" / "step-12")
                self.assertTrue(self.result(*flags, *saving, *layout) == unbroken)

    def test_a_vocabulary_that_no_degree_divides(self) -> None:
        ids = random.Random(1).sample(range(211), 211)
        flags = ("--tokens", self.write("ids", pack_ids(ids)), "--vocab", 211, "--kv-heads", 6)
        self.assert_like_one_rank([mesh(1, 2), mesh(1, 3), mesh(1, 4)], *flags)
        self.assertEqual(read_tensors(self.export)["model.embed_tokens.weight"][0], [211, 18])

    def test_ranks_with_no_share_of_the_tokens_the_vocabulary_or_a_layer(self) -> None:
        text = self.write("bits", bytes(random.Random(1).choices((0, 1, 2), k=60)))
        few = ("--text", text, "--vocab", 3, "--inner", 3, "--heads", 2, "--kv-heads", 1)
        batches = ("--seq", 3, "--micro-batch", 1, "--global-batch", 2)
        meshes = runnable(mesh(1, 4), mesh(1, 4, SEQUENCE), mesh(3, 4, SEQUENCE))
        self.assert_like_one_rank(meshes, *few, *batches)

    def test_dropout_is_the_same_where_ranks_hold_the_same_activation(self) -> None:
        meshes = runnable(mesh(2, 2), mesh(1, 4), mesh(1, 4, SEQUENCE), mesh(3, 2, SEQUENCE))
        self.assert_like_one_rank(meshes, "--dropout", 0.3)

    def test_dropout_differs_between_data_ranks(self) -> None:
        alike = ("--text", self.write("alike", b"abcdefg"[:SEQ] * 9), "--micro-batch", 1)

        def loss(data: int, rate: float) -> float:
            self.train(*alike, *mesh(data, 2), "--global-batch", data, "--dropout", rate)
            return self.steps()[0]["loss"]

        self.assertEqual(loss(2, 0), loss(1, 0))
        self.assertNotAlmostEqual(loss(2, 0.5), loss(1, 0.5), places=4)

    def test_every_way_to_shard(self) -> None:
        ways = (
            ("--strategy", "shard_grad_op", "--copying-gather"),
            ("--strategy", "no_shard", "--no-sync"),
            ("--strategy", "hybrid_shard", "--shard-ranks", 1, "--cpu-offload"),
            ("--wrap", "none", "--ranks-per-host", 2, "--host-copy"),
            ("--backward-prefetch", "off", "--no-forward-prefetch", "--limit-all-gathers", 1),
        )
        sequences = itertools.cycle(((SEQUENCE,), ()))
        self.assert_like_one_rank([mesh(2, 2, *way, *next(sequences)) for way in ways])

    def test_every_way_to_update(self) -> None:
        for tolerance, *flags in (
            (1e-4, "--optimizer", "muon", "--ema", 0.5, "--eval-every", 2),
            (1e-4, "--clip-norm", "l1", "--schedule", "cosine", "--warmup", 1),
            (1e-4, "--clip-norm", "max", "--clip", 0.01, "--threads", 2),
            (3e-2, "--param-dtype", "bfloat16"),
            (1e-2, "--param-dtype", "float16", "--loss-scale", 2**22, "--steps", 8),
        ):
            meshes = runnable(mesh(1, 4), mesh(2, 4, SEQUENCE))
            self.assert_like_one_rank(meshes, *flags, tolerance=tolerance)

    def test_codecs_cost_no_more_accuracy_than_at_degree_1(self) -> None:
        """A rank encodes blocks of its own share, so two degrees round differently."""
        codecs = ("--gather-codec", "int8", "--gradient-codec", "int8")
        model = ("--width", 42, "--head-dim", 8)
        exact = self.result(*model).weights

        def error(*flags: object) -> float:
            found = self.result(*model, *codecs, *flags).weights
            return math.hypot(*(math.dist(found[name], exact[name]) for name in exact))

        self.assertLess(error(*mesh(2, 2)), 1.5 * error(*mesh(2, 1)))

    def test_the_first_weights_and_the_sample(self) -> None:
        flags = ("--steps", 0, "--sample-tokens", 2 * SEQ)
        _, ending, export = self.outcome(*flags)
        for layout in mesh(2, 2), mesh(1, 4, SEQUENCE):
            _, found_ending, found_export = self.outcome(*flags, *layout)
            self.assertTrue(found_export == export)
            self.assertEqual(found_ending.split("sample:")[1], ending.split("sample:")[1])

    def test_it_learns_a_pattern(self) -> None:
        output = self.train(
            *("--text", self.write("pattern", b"0123456789" * 30), *mesh(1, 2, SEQUENCE)),
            *("--layers", 1, "--global-batch", 2, "--steps", 120, "--lr", 0.02),
            *("--sample-tokens", 12),
        )
        self.assertIn("sample:\n012345678901\n", output)


@unittest.skipIf(ON_GPU, "NCCL's own reductions depend on the number of ranks")
class SameBits(LlamaCase):
    def test_on_any_data_ranks_at_one_degree(self) -> None:
        others = (
            (2, "--strategy", "no_shard"),
            (2, "--transport", "processes"),
            (3, "--strategy", "full_shard"),
        )
        for degree, *flags in (
            (1, "--dropout", 0.1),
            (2, "--param-dtype", "bfloat16", "--dropout", 0.1),
            (2, SEQUENCE, "--optimizer", "muon", "--ema", 0.5),
            (4, "--param-dtype", "float16"),
            (4, SEQUENCE),
        ):
            expected = self.outcome(*mesh(1, degree), *flags)
            for data, *more in others:
                with self.subTest(degree=degree, flags=flags, data=data, more=more):
                    self.assertTrue(self.outcome(*mesh(data, degree), *flags, *more) == expected)
