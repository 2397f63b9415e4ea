"""Checks that a GPU's trainer has the losses and the gradient norms of one that runs on the CPU."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

# The flags, and the relative error that another order of sums may cause.
VARIANTS = {
    "float32": ((), 1e-4),
    "bfloat16": (("--param-dtype=bfloat16",), 2e-2),
    "dropout": (("--dropout=0.1",), 1e-4),
    "muon": (("--optimizer=muon",), 1e-4),
    "offload": (("--cpu-offload",), 1e-4),
}
STEPS = 10
FLAGS = (
    *("--layers=2", "--heads=3", "--width=48", "--seq=31", "--micro-batch=2", "--global-batch=5"),
    *(f"--steps={STEPS}", "--lr=0.003", "--schedule=constant", "--eval-samples=2"),
    "--sample-tokens=2",
)


def train(command: Sequence[str], folder: Path) -> list[dict[str, float]]:
    files = ("--text", str(folder / "text"), "--log", str(folder / "log"))
    done = subprocess.run([*command, *FLAGS, *files], stdout=subprocess.DEVNULL, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} ended with status {done.returncode}")
    steps = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
    if len(steps) != STEPS:
        sys.exit(f"{command[0]} logged {len(steps)} steps, and not {STEPS}")
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference")
    parser.add_argument("trainer", help="flags that are unknown here go to it")
    parser.add_argument("variant", choices=VARIANTS)
    options, trainer_flags = parser.parse_known_args()
    flags, tolerance = VARIANTS[options.variant]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = random.Random(1).choices(["a ", "shard ", "of ", "each ", "tensor\n"], k=2000)
        (folder / "text").write_text("".join(words))
        expected = train([options.reference, *flags], folder)
        found = train([options.trainer, *flags, *trainer_flags], folder)

    all_agree = True
    for key in ("loss", "grad_norm"):
        # The log has null for a value that is not finite.
        pairs = [
            (ours[key] or 0, theirs[key]) for ours, theirs in zip(found, expected, strict=True)
        ]
        error = max(abs(ours / theirs - 1) for ours, theirs in pairs)
        print(
            f"{key}: from {pairs[0][0]:.4f} to {pairs[-1][0]:.4f}, at most {error:.1e} "
            f"from {Path(options.reference).name}'s on the CPU; {tolerance:.0e} is allowed"
        )
        all_agree &= error <= tolerance
    sys.exit(0 if all_agree else 1)


if __name__ == "__main__":
    main()
