"""The memory that shardlib-plan foresees, beside what $TRAINER then reports."""

import itertools
import json
import math
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from plan_test import UNEVEN, plan
from trainer_case import TRAINER, write_tensors

DEVICE = ("--cpu",) if Path(TRAINER).name == "train_llama" else ()


def write_model(folder, config):
    """A folder as transformers writes it, with weights of zero."""
    width, inner, head = (config[key] for key in ("hidden_size", "intermediate_size", "head_dim"))
    queries, keys = (config[f"num_{kind}_heads"] * head for kind in ("attention", "key_value"))
    block = {
        "input_layernorm": [width],
        "post_attention_layernorm": [width],
        "self_attn.q_proj": [queries, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, queries],
    }
    perceptron = [inner, width], [inner, width], [width, inner]
    if experts := config.get("num_local_experts"):
        block["block_sparse_moe.gate"] = [experts, width]
        names = [f"block_sparse_moe.experts.{n}.w{i}" for n in range(experts) for i in (1, 3, 2)]
    else:
        names = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    block |= dict(zip(names, itertools.cycle(perceptron)))
    if config["model_type"] == "qwen3":
        block |= {"self_attn.q_norm": [head], "self_attn.k_norm": [head]}
    shapes = {"model.embed_tokens": [config["vocab_size"], width], "model.norm": [width]}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    tensors = {
        f"{name}.weight": (each, bytes(4 * math.prod(each))) for name, each in shapes.items()
    }
    write_tensors(folder, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "text").write_bytes(bytes(range(256)) * 8)


def figures(output):
    """Each memory line's total, state, buffers and activations."""
    lines = re.findall(
        r"memory: (\S+) MiB \(state (\S+), buffers (\S+), activations (\S+)\)", output
    )
    return [[*map(float, line)] for line in lines]


class BesideTheTrainer(unittest.TestCase):
    def assert_reports(self, planned, folder, flags):
        quick = "--steps", "0", "--held-out", "0", "--sample-tokens", "0", "--threads", "1"
        command = [TRAINER, "--init", folder, "--text", folder / "text", *quick]
        done = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=120)
        self.assertEqual(done.returncode, 0, done.stderr)
        reported = max(figures(done.stdout))
        self.assertGreater(reported[0], 4)  # so that rounding to 0.1 hides little
        for own, real in zip(planned, reported, strict=True):
            self.assertAlmostEqual(own, real, delta=0.11, msg=done.stdout)

    def check(self, config, runs):
        with tempfile.TemporaryDirectory() as name:
            write_model(Path(name), config)
            for run in runs:
                with self.subTest(run):
                    output = plan(config, *DEVICE, *run.split())[1]
                    flags = run.replace("--two-levels ", "").split()
                    self.assert_reports(figures(output)[0], Path(name), flags)

    def test_meshes_strategies_and_dtypes(self):
        bf16 = "--param-dtype bfloat16"
        self.check(
            UNEVEN,
            [
                "--ranks 1",
                "--ranks 3 --strategy shard_grad_op --ema 0.9 --seq 129",
                f"--ranks 2 --tensor 2 {bf16} --seq 201 --micro-batch 3",
                f"--ranks 4 --tensor 4 --sequence-parallel {bf16} --seq 67 --micro-batch 3",
                "--ranks 4 --tensor 2 --strategy no_shard --param-dtype float16 --wrap none",
                f"--ranks 4 --tensor 2 --copying-gather {bf16} --master-dtype bfloat16 "
                "--gradient-dtype bfloat16 --state-dtype bfloat16 --reduce-dtype bfloat16",
                "--ranks 4 --tensor 2 --cpu-offload --limit-all-gathers 1 --global-batch 2",
                "--ranks 4 --gather-codec int8 --gradient-codec int4",
            ],
        )

    def test_head_norms_and_an_untied_head(self):
        qwen = UNEVEN | {"model_type": "qwen3", "tie_word_embeddings": False}
        self.check(qwen, ["--ranks 4 --tensor 2 --sequence-parallel --seq 101 --micro-batch 1"])

    def test_pipelines_and_grains(self):
        self.check(
            UNEVEN,
            [
                "--ranks 2 --pipeline 2 --global-batch 12 --pipeline-schedule gpipe",
                "--ranks 4 --pipeline 2 --global-batch 32 --pipeline-schedule interleaved",
                "--ranks 4 --pipeline 4 --global-batch 8 --strategy full_shard",
                "--ranks 1 --grains 2 --param-dtype bfloat16",
            ],
        )

    def test_experts(self):
        mixtral = {"model_type": "mixtral", "num_local_experts": 3, "tie_word_embeddings": False}
        runs = [
            "--ranks 4 --expert 2 --param-dtype bfloat16",
            "--ranks 3 --expert 3 --expert-capacity 1.5",
            "--ranks 4 --expert 2 --tensor 2 --sequence-parallel --grains 2",
        ]
        if DEVICE:
            runs.append("--ranks 8 --expert 2 --pipeline 2 --tensor 2 --global-batch 24")
        self.check(UNEVEN | mixtral, runs)

    @unittest.skipUnless(DEVICE, "the double has few devices")
    def test_many_ranks(self):
        self.check(
            UNEVEN,
            [
                "--ranks 8 --tensor 8 --sequence-parallel --seq 99",
                "--ranks 6 --tensor 2 --sequence-parallel --seq 99",
                "--ranks 8 --tensor 2 --strategy hybrid_shard --shard-ranks 2",
                "--ranks 4 --two-levels --ranks-per-host 2 --host-copy",
            ],
        )

    def test_the_suggested_flags_run_and_fit(self):
        config = UNEVEN | {"attention_dropout": 0.1}
        output = plan(config, *DEVICE, "--ranks", 4, "--seq", 256, "--memory", 0.04)[1]
        flags = re.search(r"Suggested mesh.*\n  train_llama\w* (.*)", output)[1]
        self.assertIn("--sequence-parallel", flags)
        self.assertLess(figures(output)[1][0], 0.04 * 1024)
        with tempfile.TemporaryDirectory() as name:
            write_model(Path(name), config)
            self.assert_reports(figures(output)[1], Path(name), flags.split())
