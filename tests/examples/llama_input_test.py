"""What train_llama reads and what it refuses. The variable GPT_TRAINER names train_gpt."""

import json
import os
import random
import re
import subprocess

from llama_case import DEEP, GRAINS, MIXTRAL, LlamaCase
from llama_meshes import SEQUENCE, mesh, scheduled
from trainer_case import (
    SEQ,
    TRAINER,
    contents,
    llmc_header,
    pack_ids,
    read_tensors,
    write_tensors,
)

EMBEDDING = "model.embed_tokens.weight"


def wide_header(count: int, version: int = 7) -> bytes:
    return llmc_header(count, version, magic=20240801)


class Flags(LlamaCase):
    def test_it_has_every_flag_of_train_gpt(self) -> None:
        def flags_of(program: str) -> set[str]:
            text = subprocess.check_output([program, "--help"], text=True)
            return set(re.findall(r"^ +(--[a-z-]+)", text, re.MULTILINE))

        gpt = flags_of(os.environ["GPT_TRAINER"])
        self.assertGreater(len(gpt), 50)
        own = {"--tensor", SEQUENCE, "--kv-heads", "--head-dim", "--inner", "--grains"}
        own |= {"--pipeline", "--pipeline-schedule", "--pipeline-chunks"}
        own |= {"--expert", "--expert-capacity", "--experts", "--experts-per-token"}
        self.assertEqual(flags_of(TRAINER), gpt | own)

    def test_refusals(self) -> None:
        for flags, *phrases in (
            (("--tensor", 0), "--tensor", "from 1 to"),
            (("--tensor", 4), "--tensor 4", "2"),
            (mesh(1, 3), "--tensor 3", "2 key-value heads"),
            (("--kv-heads", 4), "--kv-heads 4", "6"),
            (("--head-dim", 5), "--head-dim", "even"),
            (("--heads", 4), "--heads 4", "--width 18", "transformers"),
            (mesh(2, 2, "--strategy", "hybrid_shard", "--shard-ranks", 4), "2 data ranks"),
            (("--init", self.folder, "--inner", 8), "--init", "--inner"),
            (("--layers", 4000, "--width", 15000, "--inner", 60000, "--tensor", 2), "are free"),
        ):
            self.assert_refused(flags, *phrases)

    def test_refusals_of_pipelines_and_experts(self) -> None:
        for flags, *phrases in (
            (("--pipeline", 0), "--pipeline", "from 1 to"),
            ((*DEEP, "--pipeline", 3), "--pipeline 3", "2"),
            (mesh(1, 1, pipeline=5), "5 stages", "2 layers"),
            (mesh(1, 1, *scheduled("interleaved"), pipeline=3), "6 stages", "2 layers"),
            (("--pipeline", 2, *scheduled("zero-bubble")), "zero-bubble", "gpipe"),
            (("--pipeline", 2, "--pipeline-chunks", 2), "--pipeline-chunks", "interleaved"),
            (("--expert", 2), "--expert 2", "none"),
            (("--experts", 3, *mesh(1, 1, expert=4)), "--expert 4", "only 3"),
            (("--init", self.folder, "--experts", 2), "--init", "use --expert"),
            ((*MIXTRAL, "--expert", 2, "--tensor", 2), "--expert 2", "--tensor 2"),
            ((*MIXTRAL, "--experts-per-token", 7), "--experts-per-token 7", "6"),
            (("--experts-per-token", 2), "--experts"),
        ):
            self.assert_refused(flags, *phrases)

    def test_what_would_spoil_the_same_bits_is_refused(self) -> None:
        self.assert_refused(GRAINS, "--grains 4", "2 key-value heads")
        for flags in (
            ("--tensor", 5, "--ranks", 5),
            ("--no-sync",),
            ("--strategy", "hybrid_shard", "--shard-ranks", 1),
            ("--ranks-per-host", 2, "--ranks", 4),
            ("--gradient-codec", "int8"),
            ("--gradient-dtype", "bfloat16"),
        ):
            self.assert_refused((*DEEP, *GRAINS, *flags), "--grains", flags[0])

    def test_the_order_of_the_data_is_that_of_one_rank(self) -> None:
        # With frozen weights and one sample a step, a loss identifies its sample.
        one_by_one = ("--lr", 0, "--global-batch", 1, "--steps", 12)
        losses = [step["loss"] for step in self.result(*one_by_one).steps]
        self.train("--lr", 0, "--global-batch", 4, "--micro-batch", 1, *mesh(3, 2))
        for k, step in enumerate(self.steps()):
            self.assertAlmostEqual(step["loss"], sum(losses[4 * k : 4 * k + 4]) / 4, places=5)


class WideIds(LlamaCase):
    def test_the_widths_agree(self) -> None:
        ids = list(self.text.read_bytes())
        narrow, wide = pack_ids(ids), wide_header(len(ids)) + pack_ids(ids, "I")
        first, second = (
            self.outcome("--tokens", self.write("ids", data), "--vocab", 211)
            for data in (narrow, wide)
        )
        self.assertTrue(first == second)

    def test_a_large_vocabulary_takes_bare_16_bit_ids(self) -> None:
        ids = random.Random(1).choices(range(60_000), k=201)
        flags = ("--vocab", 70_000, "--width", 6, "--steps", 1, "--sample-tokens", 0)
        first, second = (
            self.outcome("--tokens", self.write("ids", header + pack_ids(ids)), *flags)
            for header in (b"", llmc_header(len(ids)))
        )
        self.assertTrue(first == second)

    def test_ids_past_16_bits_find_their_own_rows(self) -> None:
        # Turning the vocabulary and the ids round alike leaves the loss as it was.
        size, row_bytes, model = 2**16 + 301, 4 * 6, self.folder / "model"
        ids = random.Random(1).choices(range(300), k=4 * SEQ)
        flags = ("--steps", 1, "--global-batch", 2, "--sample-tokens", 0, *mesh(1, 2))
        low = ("--tokens", self.write("low", llmc_header(len(ids)) + pack_ids(ids)))
        self.train(*low, *flags, "--vocab", size, "--width", 6, "--lr", 0, "--export", model)
        (expected,) = self.steps()

        tensors = read_tensors(model)
        shape, values = tensors[EMBEDDING]
        rows = [values[at : at + row_bytes] for at in range(0, len(values), row_bytes)]
        write_tensors(model, tensors | {EMBEDDING: (shape, b"".join(reversed(rows)))})
        high = pack_ids([size - 1 - each for each in ids], "I")
        for data in high, wide_header(len(ids)) + high:
            self.train("--init", model, "--tokens", self.write("high", data), *flags)
            for key in "loss", "grad_norm":
                self.assertAlmostEqual(self.steps()[0][key] / expected[key], 1, delta=1e-5)

    def test_refusals(self) -> None:
        ids = [1] * 40 + [2**16 + 1] + [1] * 9
        wide = pack_ids(ids, "I")
        large = pack_ids(random.Random(1).choices(range(2_000_000), k=99), "I")
        for data, vocabulary, phrase in (
            (wide[:-2], 70_000, "32-bit ids, but its 198 bytes"),
            (large[:-2], 70_000, "32-bit ids, but its 394 bytes"),
            (large, 70_000, "outside the vocabulary"),
            (wide + b"\x10\x27" * 2, 70_000, "at position 50"),
            (pack_ids([5] * 50, "I")[:-2], 211, "32-bit"),
            (wide_header(50) + wide, 211, "token 65537 at position 40"),
            (wide_header(50) + wide[:-4] + b"\xff" * 4, 70_000, "token 4294967295 at position 49"),
            (wide_header(51) + wide, 70_000, "header promises 1228"),
            (wide_header(50, version=1) + wide, 70_000, "version 7"),
            (pack_ids([5] * 50, "I"), 211, "32-bit"),
            (pack_ids(random.Random(1).choices(range(151_643), k=50), "Q"), 151_936, "64-bit"),
        ):
            self.assert_refused(
                ("--tokens", self.write("ids", data), "--vocab", vocabulary), phrase
            )


class Folders(LlamaCase):
    def setUp(self) -> None:
        super().setUp()
        self.model = self.folder / "model"
        self.train("--steps", 0, "--export", self.model)
        self.init = ("--init", self.model, "--tensor", 2)
        self.config = json.loads((self.model / "config.json").read_text())

    def change(self, settings: dict[str, object]) -> None:
        (self.model / "config.json").write_text(json.dumps(self.config | settings))

    def test_what_is_not_implemented_is_refused_by_name(self) -> None:
        for settings, *phrases in (
            ({"model_type": "mistral"}, "model_type", "mistral"),
            ({"model_type": None}, "model_type is null"),
            ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
            ({"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
            ({"sliding_window": SEQ - 1}, "sliding_window"),
            ({"hidden_act": "gelu"}, "hidden_act", "gelu"),
            ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling", "dynamic"),
            ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "rope_scaling", "yarn"),
            ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters", "longrope"),
            ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
            ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
            ({"is_causal": False}, "is_causal"),
            ({"rope_interleaved": True}, "rope_interleaved"),
            ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
            ({"attention_dropout": 0.1}, "attention_dropout", "--dropout"),
            ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
            ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
            ({"model_type": "mixtral", "router_jitter_noise": 0.01}, "router_jitter_noise"),
            ({"model_type": "mixtral", "output_router_logits": True}, "output_router_logits"),
        ):
            with self.subTest(settings=settings):
                self.change(settings)
                self.assert_refused(self.init, *phrases)

    def test_settings_that_change_nothing_are_taken(self) -> None:
        tokenizer = {"AutoTokenizer": ["own.Tokenizer", None]}
        self.change({"sliding_window": SEQ, "per_layer_config": {}, "auto_map": tokenizer})
        self.train(*self.init, "--ranks", 2, "--steps", 0)

    def test_a_mixtrals_sliding_window_limits_the_samples(self) -> None:
        self.train("--experts", 2, "--steps", 0, "--export", self.model, "--overwrite")
        self.config = json.loads((self.model / "config.json").read_text())
        self.change({"sliding_window": SEQ - 1})
        self.assert_refused(self.init, "--seq 7", "6")
        self.train(*self.init, "--ranks", 2, "--seq", SEQ - 1, "--steps", 0)

    def test_a_bad_config(self) -> None:
        self.assert_refused((*self.init, "--seq", SEQ + 1), "7 positions")
        for settings, *phrases in (
            ({"num_hidden_layers": "2"}, "num_hidden_layers"),
            ({"num_attention_heads": 0}, "num_attention_heads"),
            ({"num_key_value_heads": 4}, "num_key_value_heads"),
            ({"head_dim": 5}, "head_dim"),
            ({"head_dim": 2**31}, "head_dim"),
            ({"rms_norm_eps": -1}, "rms_norm_eps"),
            ({"pad_token_id": 256}, "pad_token_id"),
            ({"rope_scaling": "llama3"}, "rope_scaling"),
            ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "freq_factor"),
            ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
            ({"num_hidden_layers": 3}, "missing", "model.layers.2."),
            ({"num_hidden_layers": 1}, "unexpected", "model.layers.1."),
            ({"intermediate_size": 30}, "mlp", "30", "config.json describes"),
            ({"num_key_value_heads": 6}, "k_proj"),
            ({"tie_word_embeddings": False}, "missing", "lm_head.weight", "tie_word_embeddings"),
            ({"attention_bias": True}, "missing", "_proj.bias"),
            ({"model_type": "qwen3"}, "missing", "_norm.weight"),
            ({"model_type": "mixtral"}, "missing", "block_sparse_moe"),
            ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ):
            with self.subTest(settings=settings):
                self.change(settings)
                self.assert_refused(self.init, *phrases)

    def test_bad_weights(self) -> None:
        tensors = read_tensors(self.model)
        shape, values = tensors[EMBEDDING]
        write_tensors(self.model, tensors | {"lm_head.weight": (shape, bytes(len(values)))})
        self.assert_refused(self.init, "lm_head.weight", "differ", "tie_word_embeddings")
        del tensors["model.layers.1.self_attn.v_proj.weight"]
        write_tensors(self.model, tensors)
        self.assert_refused(self.init, "missing", "model.layers.1.self_attn.v_proj.weight")

    def test_what_older_programs_stored_beside_the_weights(self) -> None:
        expected, tensors = read_tensors(self.model), read_tensors(self.model)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = [2], bytes(8)
        tensors["lm_head.weight"] = tensors[EMBEDDING]
        write_tensors(self.model, tensors)
        (self.model / "tokenizer.json").write_text("{}")
        self.train(*self.init, "--ranks", 4, "--steps", 0)
        self.assertTrue(read_tensors(self.export) == expected)
        self.assertEqual(contents(self.export)["tokenizer.json"], b"{}")
