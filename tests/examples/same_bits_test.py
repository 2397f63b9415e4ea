"""Weights, logs, held-out losses and samples do not depend on how a run is sharded."""

import itertools
import unittest

from trainer_case import ON_GPU, TrainerCase

STRATEGIES = ("full_shard", "shard_grad_op", "no_shard")


@unittest.skipIf(ON_GPU, "NCCL's own reductions depend on the number of ranks")
class SameBitsOnAnyRanks(TrainerCase):
    def check_all_layouts(self, *flags: object) -> None:
        expected = self.outcome(*flags)
        self.assertIn("held-out loss", expected[1])
        for ranks, transport, strategy in itertools.product(
            (1, 2, 3, 5, 8), ("threads", "processes"), STRATEGIES
        ):
            layout = ("--ranks", ranks, "--transport", transport, "--strategy", strategy)
            with self.subTest(layout=layout):
                self.assertTrue(self.outcome(*flags, *layout) == expected)

    def test_float32(self) -> None:
        self.check_all_layouts("--held-out", 0.3)

    def test_bfloat16(self) -> None:
        self.check_all_layouts("--held-out", 0.3, "--param-dtype", "bfloat16")

    def test_other_options(self) -> None:
        for flags in (
            ("--dropout", 0.2, "--schedule", "cosine", "--warmup", 1),
            ("--param-dtype", "float16", "--reduce-dtype", "float16"),
            ("--reduce-dtype", "bfloat16"),
            ("--threads", 2),
            ("--ema", 0.5, "--clip-norm", "max", "--clip", 0.01, "--eval-every", 2),
        ):
            with self.subTest(flags=flags):
                sharded = self.outcome(*flags, "--ranks", 3, "--copying-gather")
                self.assertTrue(sharded == self.outcome(*flags))

    def test_wrapping_and_prefetch(self) -> None:
        expected = self.outcome()
        for flags in (
            ("--wrap", "none"),
            ("--wrap", "size"),
            ("--wrap", "size", "--min-num-params", 1000, "--limit-all-gathers", 1),
            ("--backward-prefetch", "after", "--no-forward-prefetch", "--copying-gather"),
        ):
            with self.subTest(flags=flags):
                self.assertTrue(self.outcome("--ranks", 3, *flags) == expected)


class Repeatable(TrainerCase):
    def test_only_the_seed_changes_a_run(self) -> None:
        flags = ("--ranks", 2, "--dropout", 0.1)
        first = self.outcome(*flags)
        self.assertTrue(self.outcome(*flags, *["--blocking-nccl"] * ON_GPU) == first)
        self.assertNotEqual(self.outcome(*flags, "--seed", 1)[0], first[0])

    def test_layouts_and_dtypes_agree_closely(self) -> None:
        self.train()
        expected = self.steps()
        for flags, tolerance in (
            *((("--ranks", 4, "--strategy", strategy), 1e-5) for strategy in STRATEGIES),
            (("--ranks", 4, "--strategy", "hybrid_shard", "--shard-ranks", 2), 1e-5),
            (("--ranks", 2, "--no-sync", "--cpu-offload"), 1e-5),
            (("--ranks", 3, "--micro-batch", 5), 1e-5),
            (("--ranks", 2, "--param-dtype", "bfloat16"), 2e-2),
            (("--ranks", 2, "--param-dtype", "float16"), 5e-3),
        ):
            self.train(*flags)
            for step, reference in zip(self.steps(), expected, strict=True):
                for key in ("loss", "grad_norm"):
                    self.assertAlmostEqual(
                        step[key] / reference[key], 1, delta=tolerance, msg=flags
                    )
