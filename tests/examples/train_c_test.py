"""The C programs: train_c, which $TRAINER names, and those beside it."""

import json
import math
import os
import random
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path


def run(program, *arguments):
    command = [Path(os.environ["TRAINER"]).with_name(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def train(folder, ranks):
    return run("train_c", folder, ranks)


def gpt2_tensors(layers=2, width=6, vocabulary=37, positions=5):
    """The shapes and bytes of a small model in distilgpt2's form, masks included."""
    shapes = {"wte.weight": [vocabulary, width], "wpe.weight": [positions, width]}
    modules = {"ln_f": [width]}
    for layer in range(layers):
        shapes[f"h.{layer}.attn.bias"] = [1, 1, positions, positions]
        modules |= {
            f"h.{layer}.ln_1": [width],
            f"h.{layer}.ln_2": [width],
            f"h.{layer}.attn.c_attn": [width, 3 * width],
            f"h.{layer}.attn.c_proj": [width, width],
            f"h.{layer}.mlp.c_fc": [width, 4 * width],
            f"h.{layer}.mlp.c_proj": [4 * width, width],
        }
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    draw = random.Random(0).random
    return {
        f"transformer.{name}": (
            shape,
            b"".join(struct.pack("<f", draw()) for _ in range(math.prod(shape))),
        )
        for name, shape in shapes.items()
    }


def publish(folder, tensors):
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    (folder / "merges.txt").write_text("a b")


def read_tensors(folder):
    raw = (folder / "model.safetensors").read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    return {
        name: (entry["shape"], raw[start:][slice(*entry["data_offsets"])])
        for name, entry in json.loads(raw[8:start]).items()
        if name != "__metadata__"
    }


class TrainC(unittest.TestCase):
    def test_it_learns_the_same_on_any_ranks_and_resumes_on_others(self):
        with tempfile.TemporaryDirectory() as root:
            alone = [train(Path(root, "a"), 1).stdout for _ in range(2)]
            self.assertEqual([train(Path(root, "b"), ranks).stdout for ranks in (4, 3)], alone)
        self.assertEqual(alone[1].split()[-3], "200")
        self.assertLess(float(alone[1].split()[-1]), 1e-4)

    def test_an_error_has_its_message(self):
        done = train("unused", 0)
        self.assertEqual(done.returncode, 1)
        self.assertIn("cannot launch 0 ranks", done.stderr)

    def test_tables_learn_beside_an_optimizer_of_its_own(self):
        self.assertEqual(run("recommend_c").stdout, "after 50 updates the loss is 0.000\n")

    def test_a_model_on_a_mesh_learns(self):
        self.assertEqual(run("mesh_c").stdout, "rank 0 has 4 of 7 rows, and the loss is 0.000\n")


class LoadGpt2(unittest.TestCase):
    def test_the_weights_pass_through_a_training_checkpoint_unchanged(self):
        tensors = gpt2_tensors()
        weights = {name: each for name, each in tensors.items() if not name.endswith(".attn.bias")}
        (last,) = struct.unpack("<f", tensors["transformer.wte.weight"][1][-4:])
        with tempfile.TemporaryDirectory() as root:
            publish(Path(root, "in"), tensors)
            for ranks in 1, 3:
                out = Path(root, str(ranks))
                done = run("load_gpt2_c", Path(root, "in"), out, ranks)
                self.assertEqual(done.stdout, f"2 layers; wte.weight ends in {last:.9g}\n")
                self.assertEqual(read_tensors(out / "model"), weights)
                self.assertEqual((out / "model" / "merges.txt").read_text(), "a b")
                self.assertIn("exp_avg_sq", (out / "checkpoint" / "manifest.json").read_text())

    def test_a_missing_tensor_is_still_an_error(self):
        tensors = gpt2_tensors()
        del tensors["transformer.h.1.attn.c_attn.bias"]
        with tempfile.TemporaryDirectory() as root:
            publish(Path(root, "in"), tensors)
            done = run("load_gpt2_c", Path(root, "in"), Path(root, "out"))
        self.assertEqual(done.returncode, 1)
        self.assertIn("missing 'h.1.attn.c_attn.bias'", done.stderr)
