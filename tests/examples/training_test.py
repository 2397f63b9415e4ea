"""What a good run does with its data, its weights and its output."""

import json
import math
import os
import random
import shutil
import struct
from unittest import mock

from trainer_case import (
    SEQ,
    TrainerCase,
    contents,
    llmc_header,
    only_on_double,
    pack_ids,
    read_tensors,
    write_tensors,
)


class Training(TrainerCase):
    @only_on_double
    def test_a_steady_step_waits_only_for_the_one_before(self) -> None:
        self.assert_one_wait_a_step(2, "--param-dtype", "float16", "--dropout", 0.1)

    def test_it_learns_a_pattern(self) -> None:
        text = self.write("pattern", b"0123456789" * 30)
        output = self.train(
            *("--text", text, "--ranks", 2, "--layers", 1, "--global-batch", 4),
            *("--steps", 120, "--lr", 0.02, "--sample-tokens", 12),
        )
        self.assertEqual([step["step"] for step in self.steps()], list(range(1, 121)))
        self.assertLess(self.steps()[-1]["loss"], 0.05)
        self.assertIn("sample:\n012345678901\n", output)
        self.assertRegex(output, r"rank 1 memory: .* unsharded ")

    def test_the_cosine_warms_up_and_falls(self) -> None:
        self.train("--schedule", "cosine", "--warmup", 2, "--steps", 4, "--lr", 0.01)
        self.assertEqual([step["lr"] for step in self.steps()], [0.005, 0.01, 0.01, 0.0055])

    def test_it_stops_when_the_held_out_loss_does_not_fall(self) -> None:
        output = self.train("--lr", 0, "--steps", 50, "--eval-every", 3, "--patience", 2)
        self.assertIn("stopped after step 9", output)
        self.assertEqual([s["step"] for s in self.steps() if "validation_loss" in s], [3, 6, 9])

    def test_a_loss_scale_that_overflows_is_lowered(self) -> None:
        self.train("--param-dtype", "float16", "--loss-scale", 2**22, "--steps", 12, "--ranks", 2)
        first, second, *_, last = self.steps()
        self.assertEqual((first["loss_scale"], second["loss_scale"]), (2**22, 2**21))
        self.assertEqual((first.get("skipped"), last.get("skipped")), (True, None))

    def test_dropout_is_in_training_only(self) -> None:
        plain, dropped = (self.outcome("--lr", 0, "--dropout", rate) for rate in (0, 0.5))
        self.assertNotEqual(dropped[0], plain[0])
        self.assertEqual(dropped[1], plain[1])

    def test_the_backward_pass_drops_what_the_forward_pass_did(self) -> None:
        # With a key and so a mask that stay put, the loss is a smooth function of the weights.
        # Clipped far below AdamW's epsilon, the first update is -lr * clipped gradient / epsilon,
        # which lowers the loss by its length times the gradient's norm.
        flags = ("--dropout", 0.5, "--steps", 1, "--weight-decay", 0, "--clip", 1e-10, "--lr", 0.1)
        self.train(*flags)
        before = self.steps()[0]
        self.train("--init", self.export, *flags)
        fall = before["loss"] - self.steps()[0]["loss"]
        self.assertAlmostEqual(fall / (0.1 * 1e-10 / 1e-8 * before["grad_norm"]), 1, delta=0.02)

    def test_a_loss_that_is_not_finite_is_skipped_and_logged_as_null(self) -> None:
        self.train("--steps", 0)
        tensors = read_tensors(self.export)
        shape, values = tensors["transformer.ln_f.bias"]
        tensors["transformer.ln_f.bias"] = shape, struct.pack("<f", math.nan) + values[4:]
        write_tensors(self.export, tensors)
        result = self.attempt("--init", self.export, "--ranks", 2)
        self.assertIn("3 of 3 steps changed nothing", result.stderr)
        self.assertIn("is kept", result.stderr)
        self.assertEqual(result.returncode, 1)
        for step in self.steps():
            self.assertEqual((step["loss"], step["grad_norm"], step["skipped"]), (None, None, True))

    def test_other_names_for_the_sizes_are_honoured(self) -> None:
        self.train("--steps", 0)
        flags = ("--init", self.export, "--export", self.folder / "new")
        expected = self.train(*flags, "--log", self.folder / "new" / "log").split("held-out")[1]
        config = self.export / "config.json"
        config.write_text(config.read_text().replace('"n_head"', '"num_attention_heads"'))
        self.assertEqual(self.train(*flags).split("held-out")[1], expected)
        self.assert_refused((*flags, "--log", config), "overwrite the model")
        self.assert_refused(("--tokens", self.write("npy", b"\x93NUMPY" * 20)), ".npy")

    def test_the_sample_is_utf8_without_control_bytes(self) -> None:
        sample = self.train("--steps", 0, "--layers", 1, "--sample-tokens", 400).split("sample:")[1]
        self.assertIn("\\x", sample)
        self.assertNotRegex(sample, r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

    def test_a_processor_without_bfloat16_widens(self) -> None:
        self.train("--param-dtype", "bfloat16")
        expected = self.steps()[-1]["grad_norm"]
        with mock.patch.dict(os.environ, DNNL_MAX_CPU_ISA="AVX2"):
            self.train("--param-dtype", "bfloat16")
        self.assertAlmostEqual(self.steps()[-1]["grad_norm"] / expected, 1, delta=1e-2)


class Data(TrainerCase):
    def losses_of_samples(self, *flags: object) -> list[float]:
        """With frozen weights and one sample a step, a loss identifies its sample."""
        self.train("--lr", 0, "--layers", 1, "--global-batch", 1, "--steps", 10, *flags)
        return [step["loss"] for step in self.steps()]

    def test_epochs(self) -> None:
        data = random.Random(2).randbytes(6 * SEQ + 1)
        six = ("--text", self.write("six", data))
        ordered = self.losses_of_samples(*six, "--no-shuffle")
        self.assertEqual(len(set(ordered)), 5)
        self.assertEqual(ordered[:5], ordered[5:])
        third = self.write("third", data[2 * SEQ : 3 * SEQ + 1])
        self.assertEqual(set(self.losses_of_samples("--text", third)), {ordered[2]})

        shuffled = self.losses_of_samples(*six)
        self.assertCountEqual(shuffled[:5], ordered[:5])
        self.assertCountEqual(shuffled[5:], ordered[:5])
        self.assertNotEqual(shuffled[:5], shuffled[5:])

        last = self.losses_of_samples(*six, "--no-shuffle", "--held-out", 0)[5]
        output = self.train(*six, "--layers", 1, "--steps", 0)
        self.assertAlmostEqual(float(output.split("held-out loss:")[1].split()[0]), last, places=5)

    def test_one_sample_is_enough(self) -> None:
        output = self.train("--text", self.write("one", b"x" * (SEQ + 1)), "--ranks", 2)
        self.assertIn("nothing was held out", output)

    def test_the_three_formats_agree(self) -> None:
        log, _, export = self.outcome()
        ids = list(self.text.read_bytes())
        for header in (b"", llmc_header(len(ids))):
            file = self.write("ids", header + pack_ids(ids))
            found_log, ending, found_export = self.outcome("--tokens", file, "--vocab", 256)
            self.assertTrue((found_log, found_export) == (log, export))
            self.assertRegex(ending, r"sample:\n\d+ \d+ \d+ \d+\n")


class Folders(TrainerCase):
    def test_names_as_other_programs_save_them(self) -> None:
        self.train()
        expected, tensors = contents(self.export), read_tensors(self.export)
        source = self.folder / "source"
        shutil.copytree(self.export, source)
        (source / "merges.txt").write_text("a b\n")
        stored = {name.removeprefix("transformer."): value for name, value in tensors.items()}
        stored["h.0.attn.bias"] = [1, 1, 2, 2], bytes(16)
        stored["h.0.attn.masked_bias"] = [], bytes(4)
        stored["lm_head.weight"] = stored["wte.weight"]
        write_tensors(source, stored)
        shutil.rmtree(self.export)
        self.train("--init", source, "--steps", 0, "--ranks", 3, "--param-dtype", "bfloat16")
        self.assertTrue(contents(self.export) == {**expected, "merges.txt": b"a b\n"})

    def test_a_run_can_replace_its_own_start(self) -> None:
        self.train()
        before = contents(self.export)
        self.train("--init", self.export, "--ranks", 2, "--seq", SEQ - 2)
        after = contents(self.export)
        self.assertTrue(after["model.safetensors"] != before["model.safetensors"])
        self.assertEqual(json.loads(after["config.json"])["n_positions"], SEQ)
