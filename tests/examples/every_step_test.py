"""Stops a trainer at every step of a short run, and compares all that it then writes.

The variable KG_TRAINER names train_kg.
"""

import os
import shutil
import subprocess
from pathlib import Path

from trainer_case import TrainerCase

LM_FEATURES = (
    (),
    ("--dropout", 0.2, "--param-dtype", "bfloat16", "--no-sync"),
    ("--schedule", "cosine", "--warmup", 2, "--clip", 0.1, "--clip-norm", "max"),
    ("--param-dtype", "float16", "--loss-scale", 2**21, "--view", "local"),
    ("--ema", 0.8, "--eval-every", 2, "--view", "full"),
    ("--eval-every", 1, "--patience", 2, "--lr", 0.3),
    ("--optimizer", "muon", "--background-save", "--no-shuffle"),
    ("--param-dtype", "bfloat16", "--master-dtype", "bfloat16", "--state-dtype", "bfloat16"),
    ("--gradient-dtype", "bfloat16", "--gather-codec", "int8", "--gradient-codec", "int4"),
    ("--strategy", "hybrid_shard", "--shard-ranks", 1, "--transport", "processes"),
    ("--lr", 1e30, "--clip", 0),
)
KG_FEATURES = (
    (),
    ("--clip", 0.01, "--sharding", "row_wise", "--wire", "bf16"),
    ("--operator", "identity", "--destination-operator", "identity", "--loss", "bpr"),
    (
        "--operator",
        "linear",
        "--in-batch-negatives",
        3,
        "--n3",
        0.01,
        "--sharding",
        "data_parallel",
    ),
)


def files_under(folder: Path) -> dict[str, bytes]:
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


class EveryStepCase(TrainerCase):
    def setUp(self) -> None:
        super().setUp()
        self.out = self.folder / "out"
        self.log, self.export = self.out / "log", self.out / "export"
        self.saving = ("--checkpoint", self.out / "run", "--save-every", 1, "--resume")

    def outputs(self, command: list[object]) -> dict[str, bytes]:
        self.out.mkdir(exist_ok=True)
        done = subprocess.run(
            list(map(str, command)), capture_output=True, timeout=120, check=False
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertNotIn(b" now.\n", done.stdout, "a setting is said to have changed")
        return {"ending": done.stdout.partition(b"exported to")[2], **files_under(self.out)}

    def check(self, command: list[object]) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        expected = self.outputs([*command, *self.saving])
        steps = len(list((self.out / "run").iterdir()))
        self.assertGreater(steps, 2)
        for stop in range(steps + 1):
            # What a kill leaves: no later checkpoint, and a log that has run ahead of the last one.
            for later in range(stop + 1, steps + 1):
                shutil.rmtree(self.out / "run" / f"step-{later}")
            shutil.rmtree(self.export)
            if self.log.exists() and stop < steps:
                lines = expected["log"].splitlines(keepends=True)
                self.log.write_bytes(b"".join(lines[: stop + 2])[:-9])
            found = self.outputs([*command, *self.saving])
            differing = {
                name for name in {*found, *expected} if found.get(name) != expected.get(name)
            }
            self.assertEqual(differing, set(), f"after a stop at step {stop}")


class EveryStep(EveryStepCase):
    def test_train_gpt(self) -> None:
        for flags in LM_FEATURES:
            with self.subTest(flags=flags):
                self.check(self.command("--ranks", 2, "--steps", 6, *flags))

    def test_train_kg(self) -> None:
        edges = [f"e{i}\tplus {k}\te{(i + k) % 13}\n" for i in range(13) for k in (1, 2, 3)]
        for name, part in ("train", edges[8:]), ("valid", edges[4:8]), ("test", edges[:4]):
            self.write(f"{name}.txt", "".join(part).encode())
        small = ("--width", 6, "--negatives", 5, "--global-batch", 25, "--micro-batch", 7)
        start = (os.environ["KG_TRAINER"], "--data", self.folder, "--export", self.export, "--json")
        for flags in KG_FEATURES:
            with self.subTest(flags=flags):
                self.check([*start, *small, "--ranks", 3, "--epochs", 2, *flags])
