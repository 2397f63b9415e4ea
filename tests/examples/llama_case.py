"""What the end-to-end tests of train_llama share."""

import math
from array import array
from dataclasses import dataclass
from typing import Any

from llama_meshes import Flags, ranks_of
from trainer_case import ON_GPU, TrainerCase, read_tensors

GRAINS = ("--grains", 4)
# No pipeline divides the layers, no four grains the key-value heads, and no four ranks the experts.
DEEP = ("--layers", 5, "--width", 20, "--heads", 10, "--kv-heads", 5)
MIXTRAL = (*DEEP, "--experts", 6)


def runnable(*meshes: Flags) -> list[Flags]:
    """Those that the device has the ranks for."""
    return [flags for flags in meshes if not ON_GPU or ranks_of(flags) <= 4]


@dataclass
class Result:
    steps: list[dict[str, Any]]
    held_out_loss: float
    weights: dict[str, array]


class LlamaCase(TrainerCase):
    # At degree 4, two ranks share each key-value head, and take two query heads and one.
    fresh_model = (
        *("--layers", 2, "--width", 18, "--inner", 29),
        *("--heads", 6, "--kv-heads", 2, "--head-dim", 4),
    )

    def result(self, *flags: object) -> Result:
        output = self.train(*flags)
        weights = {name: array("f", data) for name, (_, data) in read_tensors(self.export).items()}
        return Result(self.steps(), float(output.split("held-out loss:")[1].split()[0]), weights)

    def assert_close(self, found: Result, expected: Result, tolerance: float = 1e-4) -> None:
        for step, reference in zip(found.steps, expected.steps, strict=True):
            self.assertEqual(step.keys(), reference.keys())
            for key, value in reference.items():
                allowed = tolerance * value if isinstance(value, float) else None
                self.assertAlmostEqual(step[key], value, delta=allowed, msg=f"{key} of {step}")
        self.assertAlmostEqual(found.held_out_loss / expected.held_out_loss, 1, delta=tolerance)
        self.assertEqual(found.weights.keys(), expected.weights.keys())
        for name, weight in expected.weights.items():
            error = math.dist(found.weights[name], weight) / math.hypot(*weight)
            self.assertLessEqual(error, tolerance, name)

    def assert_like_one_rank(
        self, meshes: list[Flags], *flags: object, tolerance: float = 1e-4
    ) -> None:
        expected = self.result(*flags)
        for layout in meshes:
            with self.subTest(flags=flags, layout=layout):
                self.assert_close(self.result(*flags, *layout), expected, tolerance)
