"""No file is lost to train_gpt, and none that it writes misleads."""

import json
import os
import signal
import struct
import subprocess
import time

from trainer_case import TrainerCase, contents, free_port


class Outputs(TrainerCase):
    def setUp(self) -> None:
        super().setUp()
        self.run_folder = self.folder / "run"
        self.saving = ("--checkpoint", self.run_folder, "--resume")

    def start(self, *flags: object, **how: object) -> subprocess.Popen:
        """A run that goes on until it is stopped, once it has taken some steps."""
        command = self.command("--steps", 10**8, *flags)
        job = subprocess.Popen(command, **{"stdout": subprocess.DEVNULL, **how})
        self.addCleanup(job.wait)
        self.addCleanup(job.kill)
        while not self.log.exists() or self.log.read_text().count("\n") < 3:
            self.assertIsNone(job.poll())
            time.sleep(0.01)
        return job

    def test_a_job_holds_its_folder_until_it_dies(self) -> None:
        job = self.start(*self.saving)
        self.assert_refused(self.saving, "another job is saving")
        job.kill()
        self.train(*self.saving)
        self.assertEqual(os.listdir(self.run_folder), ["step-3"])

    def test_ctrl_c_saves_although_it_has_ended_the_reader(self) -> None:
        job = self.start(
            *self.saving, "--eval-every", 1, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        job.stdout.close()
        job.send_signal(signal.SIGINT)
        self.assertEqual(job.wait(), 0)
        self.assertTrue((self.run_folder / f"step-{len(self.steps())}").exists())

    def test_a_hang_up_saves(self) -> None:
        job = self.start(
            *self.saving, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
        )
        job.send_signal(signal.SIGHUP)
        self.assertEqual(job.wait(), 0)
        self.assertTrue((self.run_folder / f"step-{len(self.steps())}").exists())

    def test_a_resume_cuts_only_its_own_log(self) -> None:
        self.train(*self.saving)
        self.train("--seed", 1, "--steps", 6)
        before = self.log.read_text()
        self.train(*self.saving)
        self.assertEqual(self.log.read_text(), before)
        self.train(*self.saving, "--steps", 4)
        self.assertEqual([step["step"] for step in self.steps()], [1, 2, 3, 4, 5, 6, 4])

    def test_a_resume_keeps_the_model_that_it_began_with(self) -> None:
        self.train()
        (self.export / "tokenizer.json").write_text("{}")
        new = ("--export", self.folder / "new")
        self.train("--init", self.export, *new, *self.saving)
        self.train(*new, *self.saving, "--export", self.folder / "later", "--steps", 4)
        self.assertIn("tokenizer.json", contents(self.folder / "later"))
        config = json.loads((self.export / "config.json").read_text())
        (self.export / "config.json").write_text(json.dumps({**config, "eos_token_id": 5}))
        (self.export / "tokenizer.json").write_text("[]")
        self.train("--init", self.export, *new, *self.saving, "--steps", 4)
        self.assertTrue(contents(self.folder / "new") == contents(self.folder / "later"))
        (self.export / "config.json").write_text(json.dumps({**config, "layer_norm_epsilon": 0.1}))
        done = self.attempt("--init", self.export, *new, *self.saving)
        self.assert_one_error(done, "layer_norm_epsilon is 1e-05", "but 0.1", "own --init")
        self.assertNotIn("resumed from", done.stdout)

    def test_a_last_step_that_diverges_replaces_no_export(self) -> None:
        self.train()
        before = contents(self.export)
        self.assert_one_error(self.attempt("--steps", 1, "--lr", 1e30), "is kept")
        self.assertTrue(contents(self.export) == before)

    def test_the_last_healthy_checkpoint_outlives_a_divergence(self) -> None:
        for keep in 1, 3:
            flags = (*self.saving, "--checkpoint", self.folder / f"run{keep}", "--keep-last", keep)
            self.train(*flags, "--save-every", 1)
            self.attempt(*flags, "--save-every", 1, "--steps", 12, "--lr", 1e30)
            kept = sorted(int(name[5:]) for name in os.listdir(self.folder / f"run{keep}"))
            self.assertEqual(kept, [3, 4, *range(13 - keep, 13)])
            output = self.train("--init", self.folder / f"run{keep}" / "step-3", "--steps", 0)
            self.assertRegex(output, r"held-out loss: \d")

    def test_an_export_replaces_another_model_only_if_asked(self) -> None:
        self.train()
        (self.export / "tokenizer.json").write_text("{}")
        self.train("--seed", 1)
        before = contents(self.export)
        self.assert_refused(("--layers", 2), "lacks", "--overwrite")
        self.assert_refused(("--heads", 5), "n_head", "--overwrite")
        self.assertTrue(contents(self.export) == before)
        self.train("--layers", 2, "--overwrite")
        self.assertEqual(contents(self.export).keys(), {"config.json", "model.safetensors"})

    def test_an_export_takes_what_the_model_needs(self) -> None:
        self.train()
        (self.export / "1_Pooling").mkdir()
        needed = {"chat_template.jinja": "x", "1_Pooling/config.json": "{}"}
        needed["modules.json"] = '[{"path": "1_Pooling"}]'
        for name, text in {**needed, "my_notes.txt": "private"}.items():
            (self.export / name).write_text(text)
        new = self.folder / "new"
        narrow = ("--param-dtype", "bfloat16", "--master-dtype", "bfloat16")
        self.assertIn(
            "leaves out my_notes.txt", self.train("--init", self.export, "--export", new, *narrow)
        )
        self.assertEqual({name: (new / name).read_text() for name in needed}, needed)
        self.assertFalse((new / "my_notes.txt").exists())
        self.assertEqual(json.loads((new / "config.json").read_text())["dtype"], "bfloat16")

    def test_no_output_is_an_input_or_another_output(self) -> None:
        self.train(*self.saving)
        step, tokenizer = self.run_folder / "step-3", self.export / "tokenizer.json"
        tokenizer.write_text("{}")
        os.link(tokenizer, self.folder / "hard")
        (self.folder / "soft").symlink_to("later")
        for flags in (
            ("--init", self.export, "--export", self.folder / "new", "--log", tokenizer),
            (
                "--init",
                self.export,
                "--export",
                self.folder / "new",
                "--trace",
                self.folder / "hard",
            ),
            ("--log", self.folder / "later", "--trace", self.folder / "soft"),
            ("--log", self.export / "config.json"),
            ("--text", self.export / "config.json"),
            (*self.saving, "--trace", step / "manifest.json"),
            (*self.saving, "--init", step, "--keep-last", 1),
        ):
            self.assert_refused(flags, "would overwrite")
        self.assertEqual(tokenizer.read_text(), "{}")

    def test_output_to_a_full_disk_is_an_error(self) -> None:
        commands = [
            self.command("--ranks", 2, "--transport", kind) for kind in ("threads", "processes")
        ]
        with open("/dev/full", "w") as full:
            for command in (*commands, [os.environ["CKPT"], "inspect", self.export]):
                done = subprocess.run(
                    command, stdout=full, stderr=subprocess.PIPE, text=True, check=False
                )
                self.assert_one_error(done, "standard output")
        self.assert_one_error(self.attempt("--trace", "/dev/full"), "/dev/full")

    def test_a_model_of_very_many_tensors_saves_or_is_refused_at_once(self) -> None:
        deep = ("--layers", 4000, "--width", 8, "--heads", 1, "--steps", 1, "--ranks", 2)
        deep += ("--global-batch", 2, "--eval-samples", 0, "--sample-tokens", 0)
        self.assert_refused((*deep, *self.saving, "--view", "full"), "limit")
        self.train(*deep, *self.saving)
        self.assertTrue((self.run_folder / "step-1" / "manifest.json").exists())

    def test_ids_that_are_not_uint16_are_named(self) -> None:
        ids = [7 * i % 300 for i in range(200)]
        for data, phrase in (
            (struct.pack("<200I", *ids), "32-bit ids"),
            (struct.pack("<200I", *(i * 400 for i in ids)), "32-bit ids"),
            (struct.pack("<201i", *ids, -100), "32-bit ids"),
            (struct.pack("<200f", *ids), "floating-point"),
            (struct.pack("<200q", *ids), "64-bit ids"),
            (2 * self.text.read_bytes(), "plain text"),
        ):
            self.assert_refused(("--tokens", self.write("ids", data), "--vocab", 65536), phrase)

    def test_ranks_of_two_jobs_that_meet_are_refused(self) -> None:
        for seed in 0, 1:
            self.train("--seed", seed, "--export", self.folder / f"model{seed}")
            self.write(f"text{seed}", self.text.read_bytes()[:: 1 - 2 * seed])
        for flag, name in ("--init", "model"), ("--text", "text"):
            meeting = {
                "WORLD_SIZE": "2",
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free_port()),
            }
            jobs = [
                subprocess.Popen(
                    self.command(flag, self.folder / f"{name}{rank}"),
                    env={**os.environ, **meeting, "RANK": str(rank)},
                    stderr=subprocess.PIPE,
                    text=True,
                )
                for rank in (0, 1)
            ]
            for job in jobs:
                self.assertIn("checksum", job.communicate(timeout=60)[1])
                self.assertEqual(job.returncode, 1)
