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
UNEVEN = {
    "model_type": "llama",
    "hidden_size": 150,
    "intermediate_size": 401,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 1999,
    "tie_word_embeddings": True,
}
MIXTRAL_8X7B = {
    "model_type": "mixtral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32000,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "ep_size": 1,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "kv_lora_rank": 512,
    "max_position_embeddings": 163840,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_attention_heads": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "v_head_dim": 128,
    "vocab_size": 129280,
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


def verdicts(output):
    """What is said of each mesh."""
    return dict(
        re.findall(r"^(\S*data=\S+(?: \+sequence)?) +(?:.*\d  )?(.*)$", output, re.MULTILINE)
    )


def picture(output):
    """The cells of each line, by its label."""
    lines = [[cell.strip() for cell in line.split("|")] for line in output.splitlines()]
    return {line[0]: [cell for cell in line[1:] if cell] for line in lines if len(line) > 1}


class Plan(unittest.TestCase):
    def test_parameters_are_those_that_the_models_are_known_to_have(self):
        self.assertIn("124439808 parameters", plan({"model_type": "gpt2"})[1])
        self.assertIn("405853388800 parameters", plan(LLAMA_405B, "--hosts", 2048)[1])

    def test_a_model_that_train_llama_refuses_is_planned(self):
        for change in {"rope_scaling": {"rope_type": "yarn"}}, {"hidden_size": 32768}:
            config = LLAMA_405B | change
            self.assertEqual(plan(config, "--hosts", 2048, "--tensor", 8)[0], 0)
            status, output = plan(config, "--seq", 128)
            self.assertEqual(status, 1)
            self.assertRegex(output, f"--micro-batch-tokens.*{next(iter(change))}")

    def test_a_config_with_experts_is_not_taken_for_a_dense_one(self):
        for key in "num_experts", "num_local_experts", "n_routed_experts", "kv_lora_rank":
            status, output = plan({**LLAMA_405B, key: 8})
            self.assertEqual(status, 1)
            self.assertIn(key, output)
        for key, value in (
            ("ffn_config", {"moe_num_experts": 8}),
            ("per_layer_config", {"0": {"intermediate_size": 8}}),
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

    def test_more_replicas_are_no_remedy(self):
        status, output = plan(LLAMA_405B, "--hosts", 8, "--strategy", "hybrid_shard")
        self.assertEqual(status, 2)
        self.assertRegex(output, "No number of hosts.*full_shard")

    def test_only_a_given_sample_length_ends_the_reserve(self):
        for flag, value, room in ("--ranks", 8, 68), ("--micro-batch", 1, 68), ("--seq", 64, 80):
            self.assertIn(f"with {room}.00 GiB each", plan(UNEVEN, flag, value)[1])

    def test_several_hosts_get_a_launcher(self):
        output = plan(LLAMA_405B, "--hosts", 256, "--seq", 64)[1]
        self.assertRegex(output, "srun --nodes 256 --ntasks-per-node 8 .*train_llama_cuda --tensor")
        self.assertNotIn("--ranks ", output)

    def test_headers_give_the_shapes_and_the_blocks(self):
        tensors = {"embedding": "F8_E4M3", "packed": "U8", "0.weight": "BF16", "1.weight": "BF16"}
        header, end = {}, 0
        for name, dtype in tensors.items():
            begin, end = end, end + (20 if dtype == "BF16" else 10)
            header[name] = {"dtype": dtype, "shape": [5, 2], "data_offsets": [begin, end]}
        text = json.dumps(header).encode()
        content = struct.pack("<Q", len(text)) + text + bytes(end)

        def beside(config, *flags):
            return plan(content, *flags, name="model.safetensors", beside=config)[1]

        for config in None, {"model_type": "bert"}:
            self.assertIn("30 parameters in 3 tensors", beside(config))
            self.assertIn("10 elements of integer tensors are left out", beside(config))
        self.assertIn("124439808 parameters", beside({"model_type": "gpt2"}))
        custom = UNEVEN | {"auto_map": {"AutoModel": "own.Model"}}
        for flag in "--tensor", "--seq":
            self.assertIn("config.json has auto_map", beside(custom, flag, 2))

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


class Meshes(unittest.TestCase):
    def test_tensor_ranks_are_suggested_only_for_a_reason(self):
        def suggested(*flags):
            output = plan(LLAMA_405B, "--hosts", 128, *flags)[1]
            return re.search(r"Suggested mesh: \S*tensor=(\d+)", output)[1], verdicts(output)

        degree, said = suggested()
        self.assertEqual((degree, said["data=1024,tensor=1"]), ("1", "suggested"))
        degree, said = suggested("--memory", 30)
        self.assertEqual(degree, "4")
        self.assertRegex(said["data=512,tensor=2 +sequence"], r"short by \d")
        # Few tokens cannot hide the gathers, and few samples leave data ranks idle.
        degree, said = suggested("--micro-batch-tokens", 512)
        self.assertGreater(int(degree), 1)
        self.assertRegex(said["data=1024,tensor=1"], r"\d+% slower")
        flags = "--memory", 1000, "--seq", 2048, "--micro-batch", 4, "--global-batch"
        self.assertEqual([suggested(*flags, samples)[0] for samples in (4096, 1024)], ["1", "4"])

    def test_what_cannot_work_or_leaves_a_host_is_not_suggested(self):
        flags = "--hosts", 256, "--ranks-per-host", 12, "--tensor", 16, "--memory", 12
        status, output = plan(LLAMA_405B, *flags)
        said = verdicts(output)
        self.assertEqual(status, 0)
        self.assertRegex(said["data=256,tensor=12 +sequence"], "cannot work.* 8 key-value heads")
        self.assertEqual(said["data=192,tensor=16"], "its tensor axis leaves a host")
        self.assertNotIn("Suggested", output)

    def test_traffic_along_the_tensor_axis(self):
        output = plan(LLAMA_405B, "--mesh", "data=1,tensor=8", "--micro-batch-tokens", 100)[1]
        # Each of two passes has 253 all-reduces of 800 rows, in fp32.
        sent = 2 * 253 * 800 * 16384 * 4 * 2 * 7 / 8
        self.assertEqual(row(output, "full_shard", "mixed")[6:8], [round(sent / 1e9, 2), 0])

    def test_the_smallest_cluster_keeps_the_tensor_axis_whole(self):
        flags = "--ranks-per-host", 4, "--tensor", 8, "--memory", 40
        output = plan(LLAMA_405B, *flags, "--hosts", 2)[1]
        hosts = int(re.search(r"would do has (\d+) hosts", output)[1])
        statuses = [plan(LLAMA_405B, *flags, "--hosts", n)[0] for n in (hosts - 2, hosts)]
        self.assertEqual(statuses, [2, 0])

    def test_the_picture_shows_uneven_shares(self):
        drawn = picture(plan(UNEVEN, "--cpu", "--mesh", "tensor=4,data=2")[1])
        self.assertEqual(drawn["query heads"], ["0-1", "2", "3-4", "5"])
        self.assertEqual(drawn["key-value heads"], ["0", "0", "1", "1"])
        self.assertEqual(drawn["MLP units"], ["0-100", "101-200", "201-300", "301-400"])
        self.assertEqual(drawn["vocabulary"], ["0-499", "500-999", "1000-1499", "1500-1998"])
        self.assertEqual(
            drawn["data 1: slice 1 of 2"], ["rank 4", "rank 5", "rank 6", "rank 7", "host 0"]
        )

    def test_the_picture_of_thousands_of_ranks_is_small(self):
        flags = "--mesh", "data=2048,tensor=8", "--strategy", "hybrid_shard", "--shard-ranks", 64
        drawn = picture(plan(LLAMA_405B, *flags)[1])
        self.assertLess(len(drawn), 16)
        self.assertEqual(
            drawn["data 2047: slice 63 of 64"][3:], ["rank 16379", "...", "rank 16383", "host 2047"]
        )

    def test_bad_flags_are_named(self):
        for flags, words in [
            ("--mesh data=2,context=4", "--mesh has 'context=4'"),
            ("--mesh pipeline=2 --expert 2", "excludes"),
            ("--pipeline 2 --tensor 8", "16 does not divide the 8 ranks"),
            ("--pipeline 8", "cannot fill 8 stages"),
            ("--pipeline 2 --pipeline-schedule zero", "gpipe, 1f1b, interleaved"),
            ("--pipeline 2 --micro-batches 1000000", "too many to simulate"),
            ("--expert 2", "the model's 0 experts"),
            ("--grains 4", "2 key-value heads"),
            ("--grains 1 --tensor 2", "raise --grains"),
            ("--mesh data=2,data=4", "--mesh has 'data=4'"),
            ("--mesh data=0", "--mesh has 'data=0'"),
            ("--mesh tensor", "--mesh has 'tensor'"),
            ("--mesh data=1048576,tensor=1048576", "past the limit"),
            ("--mesh tensor=2 --tensor 2", "excludes"),
            ("--mesh data=2,tensor=2 --ranks 8", "--mesh has 4 ranks, but --ranks is 8"),
            ("--mesh data=3 --hosts 2", "cannot lay 3 ranks out"),
            ("--ranks 12", "--ranks-per-host"),
            ("--tensor 3", "3 does not divide the 8 ranks"),
            ("--cpu --ranks 3 --tensor 3", "2 key-value heads"),
            ("--seq 4096", "the model's 2048 positions"),
            ("--seq 64 --micro-batch-tokens 64", "excludes"),
            ("--master-dtype bfloat16", "master_dtype"),
            ("--host-copy", "--two-levels"),
        ]:
            status, output = plan(UNEVEN, *flags.split())
            self.assertEqual(status, 1, flags)
            self.assertRegex(output, f"^error: .*{re.escape(words)}")
        self.assertIn("Leave out the tensor axis", plan({"model_type": "gpt2"}, "--tensor", 2)[1])
