"""Each fault ends every rank promptly, with one message and a non-zero exit."""

import json
import os
import resource
import signal
import subprocess
import unittest
from pathlib import Path

from trainer_case import (
    ON_GPU,
    SEQ,
    TrainerCase,
    contents,
    llmc_header,
    pack_ids,
    read_tensors,
    write_tensors,
)


class BadFlags(TrainerCase):
    def test_values(self) -> None:
        for flag, value, remedy in (
            ("--strategy", "zero3", "full_shard, shard_grad_op, no_shard"),
            ("--param-dtype", "int8", "float32, bfloat16, float16"),
            ("--schedule", "linear", "constant, cosine"),
            ("--transport", "tcp", "threads, processes"),
            ("--ranks", "0", "from 1 to"),
            ("--steps", "-1", "from 0 to"),
            ("--seq", "1.5", "whole number"),
            ("--lr", "nan", "number from 0"),
            ("--heads", "4", "multiple of the heads"),
        ):
            self.assert_refused((flag, value), flag, value, remedy)

    def test_combinations(self) -> None:
        self.assert_refused(("--colour",), "--colour", "--help")
        self.assert_refused(("--tokens", self.text, "--text", self.text), "--text", "--tokens")
        self.assert_refused(("--init", self.folder, "--layers", 2), "--init", "--layers")
        self.assert_refused(("--warmup", 2), "--schedule cosine")
        self.assert_refused(("--patience", 2), "--eval-every")
        self.assert_refused(("--shard-ranks", 2), "hybrid_shard")
        self.assert_refused(("--transport", "mpi"), "NCCL" if ON_GPU else "mpirun")

    @unittest.skipUnless(ON_GPU, "CPU ranks can be threads")
    def test_gpu_ranks_are_not_threads(self) -> None:
        self.assert_refused(("--transport", "threads"), "each GPU rank is a process")

    def test_too_little_memory(self) -> None:
        self.assert_refused(("--layers", 4000, "--width", 15000), "the model", "are free")
        huge_batch = ("--seq", 2000, "--micro-batch", 8000, "--global-batch", 8000, "--heads", 15)
        text = self.write("long", bytes(2001))
        self.assert_refused(("--text", text, *huge_batch), "--micro-batch", "are free")


class BadData(TrainerCase):
    def test_text(self) -> None:
        self.assert_refused(("--text", self.folder / "absent"), "absent", "No such file")
        self.assert_refused(("--text", self.folder), "not a regular file")
        self.assert_refused(("--text", self.write("nothing", b"")), "it is empty")
        self.assert_refused(("--text", self.write("short", b"x" * SEQ)), "too short", "--seq")

    def test_tokens(self) -> None:
        ids = pack_ids([1] * 40 + [300] + [1] * 9)
        for data, phrase in (
            (ids, "token 300 at position 40"),
            (ids + b"\0", "odd number of bytes"),
            (llmc_header(51) + ids, "header promises 1126"),
            (llmc_header(50)[:100], "header promises 1124"),
            (llmc_header(50, version=7) + ids, "version 1"),
        ):
            self.assert_refused(("--tokens", self.write("ids", data), "--vocab", 300), phrase)


class BadModel(TrainerCase):
    def setUp(self) -> None:
        super().setUp()
        self.model = self.folder / "model"
        self.train("--steps", 0, "--export", self.model)
        self.init = ("--init", self.model)

    def test_config(self) -> None:
        self.assert_refused((*self.init, "--seq", SEQ + 1), "7 positions")
        path = self.model / "config.json"
        good = json.loads(path.read_text())
        for change, phrase in (
            ({"model_type": "llama"}, "model_type"),
            ({"activation_function": "relu"}, "gelu_new"),
            ({"n_layer": "3"}, "n_layer"),
            ({"n_head": 4}, "does not divide"),
            ({"n_layer": 4}, "missing 'transformer.h.3."),
            ({"n_layer": 2}, "unexpected 'transformer.h.2."),
            ({"n_inner": 61}, "[15, 61]"),
            ({"tie_word_embeddings": False}, "missing 'lm_head.weight'"),
        ):
            path.write_text(json.dumps(good | change))
            self.assert_refused(self.init, phrase)
        path.write_text("{")
        self.assert_refused(self.init, "not a JSON object")
        path.write_text('{"n_embd":' + "[" * 300_000 + "]" * 300_000 + "}")
        self.assert_refused(self.init, "config.json", "32 levels")
        path.write_text(json.dumps(good | {"many": [{}] * 200_000, "n_head": 4}))
        self.assert_refused(self.init, "does not divide")
        path.write_text(json.dumps(good) + " " * 2**20)
        self.assert_refused(self.init, "config.json", "1 MiB")
        path.unlink()
        self.assert_refused(self.init, "config.json")

    def test_weights(self) -> None:
        tensors = read_tensors(self.model)
        shape, values = tensors["transformer.wte.weight"]
        write_tensors(self.model, {**tensors, "lm_head.weight": (shape, bytes(len(values)))})
        self.assert_refused(self.init, "lm_head.weight", "differ")
        path = self.model / "model.safetensors"
        path.write_bytes(path.read_bytes()[:-5])
        self.assert_refused(self.init, str(path))
        path.unlink()
        self.assert_refused(self.init, "model.safetensors")


class BadOutput(TrainerCase):
    def test_unwritable_paths_are_found_before_training(self) -> None:
        self.assert_refused(("--export", self.text / "below"), str(self.text))
        self.assert_refused(("--log", self.folder / "absent" / "log"), "--log", "No such file")
        self.assert_refused(("--log", self.text), "overwrite the training data")

    @unittest.skipIf(ON_GPU, "the limit would also hit the memory that processes share")
    def test_a_failed_export_leaves_the_old_one_whole(self) -> None:
        def limit_file_size() -> None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

        self.train()
        before = contents(self.export)
        result = self.attempt("--ranks", 2, "--seed", 1, prepare=limit_file_size)
        self.assertIn("step 3/3", result.stdout)
        self.assert_one_error(result, "model.safetensors")
        self.assertTrue(contents(self.export) == before)


def children_of(parent: int) -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == parent:
                children.append(int(stat.parent.name))
        except OSError:  # that process has just ended
            continue
    return sorted(children)


class DeadRank(TrainerCase):
    def test_a_killed_rank_ends_the_others(self) -> None:
        command = self.command("--ranks", 3, "--transport", "processes", "--steps", 10**9)
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, encoding="utf-8") as trainer:
            try:
                self.assertTrue(any(line.startswith("step 1/") for line in trainer.stdout or ()))
                ranks = children_of(trainer.pid)
                os.kill(ranks[1], signal.SIGKILL)
                output, errors = trainer.communicate(timeout=20)
            finally:
                trainer.kill()
        result = subprocess.CompletedProcess(command, trainer.returncode, output, errors)
        self.assert_one_error(result, "rank 1")
        self.assertFalse([rank for rank in ranks if Path(f"/proc/{rank}").exists()])
        self.assertFalse(self.export.exists())
