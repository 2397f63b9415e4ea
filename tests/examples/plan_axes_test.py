"""shardlib-plan on pipelines and experts."""

import re
import unittest

from plan_test import DEEPSEEK_V3, LLAMA_405B, MIXTRAL_8X7B, UNEVEN, picture, plan, row, verdicts

AS_PUBLISHED = "--ranks", 2048, "--pipeline", 16, "--expert", 64
MIXED = "--strategy", "full_shard", "--param-dtype", "bfloat16"


def sent(output, axis):
    """The bytes within a host and between hosts."""
    return [*map(float, re.search(rf"^{axis} +\d+ +(\S+) +(\S+)$", output, re.MULTILINE).groups())]


def gigabytes(*counts):
    return [round(count / 1e9, 2) for count in counts]


class Pipelines(unittest.TestCase):
    def test_the_idle_share_and_the_live_micro_batches_follow_the_schedule(self):
        even = LLAMA_405B | {"num_hidden_layers": 16, "vocab_size": 1}
        for schedule, chunks, live in (
            ("gpipe", 1, [12] * 4),
            ("1F1B", 1, [4, 3, 2, 1]),
            ("interleaved", 2, None),
        ):
            flags = "--pipeline", 4, "--micro-batches", 12, "--pipeline-schedule", schedule
            output = plan(even, *flags, *MIXED)[1]
            self.assertIn(f"idles for {100 * 3 / (12 * chunks + 3):.1f}%", output)
            places = [picture(output)[f"pipeline {place}"] for place in range(4)]
            if live:
                self.assertEqual([int(cells[1]) for cells in places], live)
            else:
                self.assertEqual(places[0][0], "embedding, 0-1, 8-9")
                self.assertEqual(places[3][0], "6-7, 14-15, head")

    def test_a_pipeline_is_suggested_where_the_network_is_slow(self):
        flags = "--hosts", 64, "--memory", 200, "--micro-batch-tokens", 1024, "--micro-batches", 8
        self.assertIn(
            "Suggested mesh: data=", plan(LLAMA_405B, *flags, "--network-bandwidth", 400)[1]
        )
        output = plan(LLAMA_405B, *flags, "--network-bandwidth", 2)[1]
        self.assertIn("Suggested mesh: pipeline=", output)
        self.assertRegex(verdicts(output)["data=512,tensor=1"], r"\d+% slower")

    def test_the_picture_keeps_grains_whole(self):
        four_heads = UNEVEN | {"num_attention_heads": 8, "num_key_value_heads": 4}
        drawn = picture(plan(four_heads, "--cpu", "--ranks", 3, "--tensor", 3, "--grains", 4)[1])
        self.assertEqual(drawn["MLP units"], ["0-200", "201-300", "301-400"])


class Experts(unittest.TestCase):
    def test_parameters_are_those_of_transformers(self):
        self.assertIn("46702792704 parameters", plan(MIXTRAL_8X7B, "--hosts", 8, *MIXED)[1])
        plain = DEEPSEEK_V3 | {
            "q_lora_rank": None,
            "n_shared_experts": 2,
            "tie_word_embeddings": True,
        }
        self.assertIn("680425483776 parameters", plan(plain, *AS_PUBLISHED, *MIXED)[1])

    def test_deepseek_v3_on_2048_gpus(self):
        status, output = plan(DEEPSEEK_V3, *AS_PUBLISHED)
        self.assertEqual(status, 0, output)
        self.assertEqual(plan({}, *AS_PUBLISHED, "--model", "deepseek-v3"), (0, output))
        self.assertIn("671026404352 parameters", output)
        self.assertIn("train_llama cannot train this model", output)
        # The last place has 3 layers and the head. A rank shares 4 experts with one other, and the
        # rest with 127.
        self.assertIn("Place 15 of the pipeline holds most", output)
        expert = 3 * 7168 * 2048
        attention = 7168 * (1536 + 576 + 128 * 128) + 128 * (192 * 1536 + 256 * 512)
        dense = 3 * (attention + expert + 256 * 7168) + 129280 * 7168
        held = 3 * 4 * expert / 2 + dense / 128
        state = sum(row(output, "full_shard", "mixed")[:3])
        self.assertAlmostEqual(state, 18 * held / 2**30, delta=0.02)
        drawn = picture(output)
        self.assertEqual(drawn["pipeline 15"], ["58-60, head", "1", "1920-2047", "host 240-255"])
        self.assertEqual(drawn["data 1, expert 63: experts 252-255"], ["rank 127", "host 15"])

    def test_traffic_along_each_axis(self):
        output = plan(DEEPSEEK_V3, *AS_PUBLISHED, *MIXED, "--micro-batch-tokens", 1000)[1]
        stream = 64 * 1000 * 7168
        self.assertEqual(sent(output, "pipeline"), gigabytes(0, 2 * stream * 4))
        # In each of 4 layers, a token's 8 rows move 4 times.
        rows = 4 * 8 * 4 * stream * 2
        self.assertEqual(sent(output, "expert"), gigabytes(rows * 7 / 64, rows * 56 / 64))
        self.assertEqual(sent(output, "tensor"), [0, 0])

    def test_activations_grow_with_the_live_micro_batches(self):
        def activations(count):
            flags = "--seq", 1024, "--micro-batch", 1, "--pipeline-schedule", "gpipe"
            output = plan(DEEPSEEK_V3, *AS_PUBLISHED, *MIXED, *flags, "--micro-batches", count)[1]
            self.assertNotIn("srun", output)
            return row(output, "full_shard", "as given")[5]

        self.assertAlmostEqual(activations(32) / activations(16), 2, delta=0.05)

    def test_an_expert_axis_is_suggested(self):
        output = plan(DEEPSEEK_V3, "--ranks", 2048)[1]
        self.assertRegex(output, r"Suggested mesh: \S*expert=")
        self.assertRegex(verdicts(output)["data=2048,tensor=1"], "short by|less precision")

    def test_what_would_change_the_tensors_is_refused(self):
        for config, key, value in (
            (DEEPSEEK_V3, "moe_layer_freq", 2),
            (DEEPSEEK_V3, "attention_bias", True),
            (DEEPSEEK_V3, "index_head_dim", 128),
            (DEEPSEEK_V3, "num_experts_per_tok", 257),
            (MIXTRAL_8X7B, "n_shared_experts", 1),
        ):
            status, output = plan(config | {key: value})
            self.assertEqual(status, 1)
            self.assertIn(key, output)
