"""shardlib-plan, which $PLAN names."""

import json
import os
import re
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

LLAMA_405B = {
    "model_type": "llama",
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
}


def plan(config, *flags, name="config.json", beside=None):
    with tempfile.TemporaryDirectory() as folder:
        content = config if isinstance(config, bytes) else json.dumps(config).encode()
        Path(folder, name).write_bytes(content)
        if beside:
            Path(folder, "config.json").write_text(json.dumps(beside))
        command = [os.environ["PLAN"], "--model", folder, *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


def row(output, strategy, precision):
    line = re.search(rf"^{re.escape(strategy)} +{precision} (.*) (yes|no)$", output, re.MULTILINE)
    return [float(word) for word in line[1].split()]


class Plan(unittest.TestCase):
    def test_parameters_are_those_that_the_models_are_known_to_have(self):
        self.assertIn("124439808 parameters", plan({"model_type": "gpt2"})[1])
        self.assertIn("405853388800 parameters", plan(LLAMA_405B, "--hosts", 2048)[1])

    def test_a_config_with_experts_is_not_taken_for_a_dense_one(self):
        for key in "num_experts", "num_local_experts", "n_routed_experts", "kv_lora_rank":
            status, output = plan({**LLAMA_405B, key: 8})
            self.assertEqual(status, 1)
            self.assertIn(key, output)
        for key, value in (
            ("ffn_config", {"moe_num_experts": 8}),
            ("architectures", ["LlamaForSequenceClassification"]),
        ):
            self.assertIn(f"has {key}", plan({**LLAMA_405B, key: value})[1])

    def test_a_parameter_takes_16_18_or_8_bytes(self):
        status, output = plan(LLAMA_405B, "--hosts", 64, "--memory", 141)
        self.assertEqual(status, 0, output)
        for precision, size in ("fp32", 16), ("mixed", 18), ("all-bf16", 8):
            state = sum(row(output, "full_shard", precision)[:3])
            self.assertAlmostEqual(state, 405853388800 * size / 512 / 2**30, delta=0.02)
        self.assertIn("Recommended: full_shard in mixed.", output)

    def test_the_smallest_cluster_fits_and_one_host_fewer_does_not(self):
        flags = ["--memory", 141, "--tables", "1000000000x128,3000x16"]
        status, output = plan(LLAMA_405B, *flags)
        self.assertEqual(status, 2)
        self.assertRegex(output, r"short by \d+\.\d+ GiB")
        hosts = int(re.search(r"would do has (\d+) hosts", output)[1])
        statuses = [plan(LLAMA_405B, *flags, "--hosts", n)[0] for n in (hosts - 1, hosts)]
        self.assertEqual(statuses, [2, 0])
        hosts = int(re.search(r"exact training has (\d+) hosts", output)[1])
        outputs = [plan(LLAMA_405B, *flags, "--hosts", n)[1] for n in (hosts - 1, hosts)]
        self.assertEqual(["rounds more" in each for each in outputs], [True, False])
        self.assertIn("would do has", plan(LLAMA_405B, "--ranks-per-host", 1, "--memory", 72)[1])
        self.assertIn("No number of hosts", plan(LLAMA_405B, "--memory", 16)[1])

    def test_headers_give_the_shapes_and_the_blocks(self):
        tensors = {"embedding": "F8_E4M3", "packed": "U8", "0.weight": "BF16", "1.weight": "BF16"}
        header, end = {}, 0
        for name, dtype in tensors.items():
            begin, end = end, end + (20 if dtype == "BF16" else 10)
            header[name] = {"dtype": dtype, "shape": [5, 2], "data_offsets": [begin, end]}
        text = json.dumps(header).encode()
        content = struct.pack("<Q", len(text)) + text + bytes(end)

        def beside(config):
            return plan(content, name="model.safetensors", beside=config)[1]

        for config in None, {"model_type": "bert"}:
            self.assertIn("30 parameters in 3 tensors", beside(config))
            self.assertIn("10 elements of integer tensors are left out", beside(config))
        self.assertIn("124439808 parameters", beside({"model_type": "gpt2"}))

    def test_a_file_as_an_editor_saves_it_reads_the_same(self):
        text = json.dumps(LLAMA_405B, indent=1).replace("\n", "\r\n") + "\r\n\r\n"
        self.assertEqual(plan(text.encode("utf-8-sig")), plan(LLAMA_405B))

    def test_bad_input_names_the_field(self):
        for field, value in [
            ("hidden_size", None),
            ("vocab_size", "many"),
            ("num_hidden_layers", -1),
            ("num_key_value_heads", 7),
            ("num_attention_heads", 129),
            ("intermediate_size", 2**24),
            ("tie_word_embeddings", 3),
            ("model_type", "bert"),
        ]:
            status, output = plan(LLAMA_405B | {field: value})
            self.assertEqual(status, 1)
            self.assertIn(f", {field} is", output)
        self.assertIn("not valid JSON", plan(b"{")[1])
        self.assertIn(", n_head is", plan({"model_type": "gpt2", "n_embd": 770, "n_head": 12})[1])
        for tables in "5", "5x", "9" * 20 + "x3":
            self.assertIn(f"--tables has '{tables}'", plan(LLAMA_405B, "--tables", tables)[1])
