"""What the end-to-end tests share. The variable TRAINER names the program under test."""

import json
import os
import random
import re
import shutil
import socket
import struct
import subprocess
import tempfile
import unittest
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

TRAINER = os.environ["TRAINER"]
ON_GPU = TRAINER.endswith(("_cuda", "_double"))
only_on_double = unittest.skipUnless(TRAINER.endswith("_double"), "it reads the double's counters")

# No size divides by another, or by a number of ranks.
SEQ = 7
MODEL = ("--layers", 3, "--heads", 3, "--width", 15)
BATCHES = ("--seq", SEQ, "--micro-batch", 2, "--global-batch", 11)
BRIEF = ("--steps", 3, "--sample-tokens", 4)

Completed = subprocess.CompletedProcess[str]
Tensor = tuple[list[int], bytes]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def pack_ids(ids: Sequence[int], kind: str = "H") -> bytes:
    return struct.pack(f"<{len(ids)}{kind}", *ids)


def llmc_header(count: int, version: int = 1, magic: int = 20240520) -> bytes:
    return struct.pack("<3i", magic, version, count).ljust(1024, b"\0")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: (entry["shape"], data[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def write_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    header, body = {}, b""
    for name, (shape, values) in tensors.items():
        offsets = [len(body), len(body) + len(values)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        body += values
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + body)


def contents(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class TrainerCase(unittest.TestCase):
    """Each test has a folder of its own, with a small text in it."""

    fresh_model: Sequence[object] = MODEL

    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.text = self.write("text", bytes(random.Random(1).choices(b"abcdefg \n", k=200)))
        self.log = self.folder / "log"
        self.export = self.folder / "export"

    def write(self, name: str, data: bytes) -> Path:
        (self.folder / name).write_bytes(data)
        return self.folder / name

    def command(self, *flags: object) -> list[str]:
        """The flags, after defaults for whatever they leave open."""
        model = () if "--init" in flags else self.fresh_model
        data = () if "--tokens" in flags else ("--text", self.text)
        outputs = ("--log", self.log, "--export", self.export)
        sharing = ("--share-gpu",) if ON_GPU else ()
        return [TRAINER, *map(str, (*model, *data, *BATCHES, *BRIEF, *outputs, *sharing, *flags))]

    def attempt(self, *flags: object, prepare: Callable[[], None] | None = None) -> Completed:
        return subprocess.run(
            self.command(*flags),
            capture_output=True,
            encoding="utf-8",
            timeout=120,
            preexec_fn=prepare,
            check=False,
        )

    def train(self, *flags: object) -> str:
        result = self.attempt(*flags)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def steps(self) -> list[dict[str, Any]]:
        def refuse(constant: str) -> None:
            self.fail(f"{constant} is not JSON")

        lines = self.log.read_text().splitlines()
        return [json.loads(line, parse_constant=refuse) for line in lines]

    def outcome(self, *flags: object) -> tuple[str, str, dict[str, bytes]]:
        """The log, the held-out loss with the sample, and the export."""
        ending = self.train(*flags).partition("exported to")[2]
        return self.log.read_text(), ending, contents(self.export)

    def assert_one_wait_a_step(self, ranks: int, *flags: object) -> None:
        """That wait is the trainer's, for the step before."""
        self.write("text", self.text.read_bytes()[:200] * 5)  # the end of an epoch is a pause

        def waits(steps: int) -> list[int]:
            with mock.patch.dict(os.environ, CUDA_DOUBLE_PRINT_WAITS="1"):
                result = self.attempt("--ranks", ranks, "--steps", steps, *flags)
            self.assertEqual(result.returncode, 0, result.stderr)
            shutil.rmtree(self.export)
            return sorted(map(int, re.findall(r"host waits: (\d+)", result.stderr)))

        added = [more - fewer for fewer, more in zip(waits(3), waits(7), strict=True)]
        self.assertEqual(added, [4] * ranks)

    def assert_one_error(self, result: Completed, *phrases: str) -> None:
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertRegex(result.stderr, r"\Aerror: [^\n]+\n\Z")
        for phrase in phrases:
            self.assertIn(phrase, result.stderr)

    def assert_refused(self, flags: Sequence[object], *phrases: str) -> None:
        """Checks also that no step was taken."""
        with self.subTest(flags=flags):
            result = self.attempt("--ranks", 2, *flags)
            self.assert_one_error(result, *phrases)
            self.assertNotIn("step 1/", result.stdout)
