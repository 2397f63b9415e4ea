"""Saving, killing and resuming the trainer, and the tool that works on its checkpoints."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
import unittest

from trainer_case import ON_GPU, Completed, TrainerCase, contents, read_tensors

# NCCL's own reductions depend on the number of ranks.
RANKS = (2, 2, 2) if ON_GPU else (2, 4, 3)
EVENTFUL = ("--dropout", 0.1, "--param-dtype", "bfloat16")


class ResumeCase(TrainerCase):
    def setUp(self) -> None:
        super().setUp()
        self.run_folder = self.folder / "run"
        self.saving = ("--checkpoint", self.run_folder, "--resume")

    def saved(self) -> list[str]:
        return sorted(path.name for path in self.run_folder.iterdir())


class Resume(ResumeCase):
    @unittest.skipIf(ON_GPU, "there are not that many devices")
    def test_64_processes_train_save_and_resume(self) -> None:
        expected = self.outcome(*EVENTFUL, "--steps", 4)
        many = (*EVENTFUL, *self.saving, "--ranks", 64, "--transport", "processes")
        self.train(*many, "--steps", 2)
        self.assertTrue(self.outcome(*many, "--steps", 4)[1:] == expected[1:])

    def test_muon_and_every_saving_go_on_with_the_same_bits_under_a_trace(self) -> None:
        flags = [*EVENTFUL, "--optimizer", "muon", "--ranks", 4, "--ranks-per-host", 2]
        flags += ["--host-copy", "--gather-codec", "fp8", "--gradient-codec", "int4"]
        for kind in "master", "gradient", "state":
            flags += [f"--{kind}-dtype", "bfloat16"]
        expected = self.outcome(*flags, "--steps", 4)
        trace = self.folder / "trace.json"
        output = self.train(*flags, *self.saving, "--steps", 2, "--trace", trace)
        self.assertTrue(self.outcome(*flags, *self.saving, "--steps", 4)[1:] == expected[1:])
        self.assertIn("the slowest rank is", output)
        events = json.loads(trace.read_text())["traceEvents"]
        updates = sorted(event["pid"] for event in events if event["name"] == "update")
        self.assertEqual(updates, [0, 0, 1, 1, 2, 2, 3, 3])

    def test_other_ranks_go_on_with_the_same_bits(self) -> None:
        expected = self.outcome(*EVENTFUL, "--ranks", RANKS[0], "--steps", 8)
        self.log.unlink()
        self.train(*EVENTFUL, *self.saving, "--ranks", RANKS[1], "--steps", 5, "--save-every", 2)
        self.assertEqual(self.saved(), ["step-2", "step-4", "step-5"])
        shutil.rmtree(self.run_folder / "step-5")
        flags = (*EVENTFUL, *self.saving, "--ranks", RANKS[2], "--steps", 8)
        strategy = "shard_grad_op" if ON_GPU else "no_shard"
        self.assertTrue(self.outcome(*flags, "--strategy", strategy)[1:] == expected[1:])
        self.assertEqual(self.log.read_text(), expected[0])

        shutil.rmtree(self.export)
        self.log.unlink()
        self.assertTrue(self.outcome(*flags) == ("", *expected[1:]))
        self.assertEqual(self.saved(), ["step-2", "step-4", "step-8"])

    @unittest.skipIf(ON_GPU, "the same code saves on CPUs, where a run starts far sooner")
    def test_a_run_that_is_killed_again_and_again(self) -> None:
        flags = (*EVENTFUL, "--schedule", "cosine", "--steps", 150)
        expected = self.outcome(*flags, "--ranks", 2)
        chance = random.Random(1)
        for attempt in range(12):
            self.log.write_text("")
            more = ("--ranks", chance.randint(1, 4), "--save-every", 1, "--keep-last", 2)
            kind = ("--transport", "processes") if attempt % 3 == 0 else ()
            background = ("--background-save",) if attempt % 2 == 0 else ()
            command = self.command(*flags, *self.saving, *more, *kind, *background)
            with subprocess.Popen(
                command, stdout=subprocess.DEVNULL, start_new_session=True
            ) as job:
                while job.poll() is None and self.log.read_text().count("\n") < 3:
                    time.sleep(0.001)
                time.sleep(chance.random() / 100)
                os.killpg(job.pid, signal.SIGKILL)
            self.assertEqual(job.returncode, -signal.SIGKILL)
        self.log.unlink()
        log, *rest = self.outcome(*flags, *self.saving, "--ranks", 3, "--keep-last", 1)
        self.assertTrue(tuple(rest) == expected[1:])
        self.assertTrue(expected[0].endswith(log) and log != expected[0])
        self.assertEqual(self.saved(), ["step-150"])

    def test_each_view_keeps_the_average_and_the_loss_scale(self) -> None:
        flags = ("--ranks", 2, "--ema", 0.9, "--param-dtype", "float16", "--eval-every", 2)
        expected = self.outcome(*flags, "--steps", 5)
        self.assertIn("loss_scale", self.steps()[-1])
        for view in ("local", "full"):
            self.log.unlink()
            self.train(*flags, *self.saving, "--view", view)
            self.assertTrue(
                self.outcome(*flags, *self.saving, "--view", view, "--steps", 5) == expected
            )
            shutil.rmtree(self.run_folder)

    def test_a_checkpoint_can_start_a_new_run(self) -> None:
        expected = self.outcome(*self.saving, "--optimizer", "muon")[2]
        self.assertTrue(
            self.outcome("--init", self.run_folder / "step-3", "--steps", 0)[2] == expected
        )

    def test_what_cannot_be_resumed_is_refused(self) -> None:
        self.assert_refused(("--resume",), "--checkpoint")
        self.assert_refused(("--checkpoint", self.text), "text")
        self.train(*self.saving, "--save-every", 1, "--ranks", 2)
        log = self.log.read_text()
        self.assert_refused(("--checkpoint", self.run_folder), "step-3", "--resume")
        self.assert_refused((*self.saving, "--width", 18), "has the shape")
        self.assert_refused((*self.saving, "--layers", 2), "unexpected")
        self.assert_refused((*self.saving, "--heads", 5), "3 heads")
        self.assert_refused((*self.saving, "--seed", 1), "seed 0", "seed 1", "--allow-new-data")
        other = self.write("other", self.text.read_bytes()[::-1])
        self.assert_refused((*self.saving, "--text", other), "checksum", "--allow-new-data")
        self.assertIn("the data was", self.train(*self.saving, "--text", other, "--allow-new-data"))
        self.assertIn("--lr was 0.001, and is 1e-05", self.train(*self.saving, "--lr", 1e-5))
        shard = next((self.run_folder / "step-3").glob("shard-00002-model-00001-*"))
        sound = shard.read_bytes()
        shard.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        self.assert_refused((*self.saving, "--steps", 5), shard.name, "checksum")
        shard.unlink()
        self.assert_refused((*self.saving, "--steps", 5), "newest", shard.name)
        self.assertEqual(self.log.read_text(), log)


@unittest.skipIf(ON_GPU, "it does not depend on the trainer's device")
class Tool(ResumeCase):
    def tool(self, *words: object) -> Completed:
        command = [os.environ["CKPT"], *map(str, words)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)

    def succeed(self, *words: object) -> str:
        result = self.tool(*words)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def test_inspect_verify_and_merge(self) -> None:
        self.train(*self.saving, "--ranks", 3)
        step, merged = self.run_folder / "step-3", self.folder / "merged"
        self.assertRegex(self.succeed("inspect", step), r"wte\.weight +F32 +\[256, 15\]")
        self.assertIn("every checksum", self.succeed("verify", step))
        self.assertIn("no manifest", self.succeed("verify", self.export))

        self.assertIn("100%", self.succeed("merge", step, merged))
        weights, everything = read_tensors(self.export), read_tensors(merged)
        self.assertTrue(weights.items() <= everything.items())
        manifest = json.loads((step / "manifest.json").read_text())
        self.assertEqual(everything.keys(), manifest["tensors"].keys())
        self.assertEqual(contents(merged)["config.json"], contents(self.export)["config.json"])

        drops = ("--drop", "*.exp_avg*", "--drop", "adamw.*", "--drop", "lm_head.*")
        self.succeed("merge", *drops, step, merged, "--strip-prefix", "transformer.")
        stripped = {name.removeprefix("transformer."): item for name, item in weights.items()}
        self.assertTrue(read_tensors(merged) == stripped)
        self.succeed("merge", self.export, merged, "--dtype", "bfloat16")
        self.assertIn("BF16", self.succeed("inspect", merged))
        self.assertEqual(json.loads((merged / "config.json").read_text())["dtype"], "bfloat16")

    def test_a_limit_on_the_size_of_files(self) -> None:
        self.train("--max-file-size", "10KB")
        merged = self.folder / "merged"
        self.succeed("merge", self.export, merged, "--max-file-size", "10000")
        self.assertIn("model.safetensors.index.json", contents(merged))
        self.assertTrue(contents(merged) == contents(self.export))
        for size in ("0", "0KB", "-5MB", "KB", "5 cows", "1.5GB", "1e3", "", "99999999999GB"):
            refused = self.tool("merge", self.export, merged, "--max-file-size", size)
            self.assert_one_error(refused, "--max-file-size")

    def test_errors_exit_with_1(self) -> None:
        self.train(*self.saving)
        step, out = self.run_folder / "step-3", self.folder / "out"
        self.assert_one_error(self.tool(), "--help")
        self.assert_one_error(self.tool("inspect", self.folder / "absent"), "absent")
        self.assert_one_error(self.tool("inspect", self.run_folder), "step-N")
        self.assert_one_error(self.tool("merge", self.export, self.export), "overwrite")
        self.assert_one_error(self.tool("merge", self.export, step), "is a checkpoint")
        self.assert_one_error(self.tool("merge", step, out, "--dtype", "int8"), "int8")
        shard = next(step.glob("shard-*"))
        shard.write_bytes(shard.read_bytes()[:-1] + b"\x7f")
        self.assert_one_error(self.tool("verify", step), shard.name, "checksum")
        self.assert_one_error(self.tool("merge", step, out), shard.name, "checksum")
        self.assertFalse(out.exists())
