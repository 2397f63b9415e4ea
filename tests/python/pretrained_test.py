"""Models that are made on the meta device and filled, and `save_pretrained`."""

import os
import unittest
from unittest import mock

import harness
import peft
import shardlib.torch as slt
import torch
import transformers
from harness import DEVICE, Case, made, on_ranks, whole
from nets import WORDS, Net
from safetensors.torch import load_file, save_file
from shardlib.torch._values import Values
from torch import nn
from transformers import (
    BertForMaskedLM,
    BertForSequenceClassification,
    BertModel,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    MixtralForCausalLM,
    T5ForConditionalGeneration,
)
from transformers import core_model_loading as conversions

SIZES = {"vocab_size": WORDS, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDER = SIZES | {"intermediate_size": 19}
CONFIGS = {
    "gpt2": SIZES | {"n_positions": 9, "bos_token_id": 0, "eos_token_id": 0},
    "llama": WIDER | {"tie_word_embeddings": True},
    "mixtral": SIZES | {"intermediate_size": 20, "num_key_value_heads": 1, "num_local_experts": 11},
    "bert": WIDER | {"max_position_embeddings": 9},
    "t5": SIZES | {"d_ff": 19, "d_kv": 5, "decoder_start_token_id": 0},
}


def folder(name):
    return harness.SCRATCH / f"pretrained-{name}-{slt.world_size()}"


def tiny(kind, **changes):
    return kind(kind.config_class(**CONFIGS[kind.config_class.model_type] | changes)).eval()


def blank(make, *arguments, **options):
    with torch.device("meta"):
        model = make(*arguments, **options)
    return slt.fully_shard(model)


def publish(name, model, edit=None, **options):
    """`edit` changes the stored tensors."""
    if slt.rank() == 0:
        model.save_pretrained(folder(name), **options)
        if edit is not None:
            path = folder(name) / "model.safetensors"
            save_file(edit(load_file(path)), path, {"format": "pt"})
    slt.barrier()
    return folder(name)


def tensors(model):
    return {name: whole(t) for name, t in (*model.named_parameters(), *model.named_buffers())}


def logits(model):
    ids = torch.arange(1, 8, device=DEVICE)[None]
    return model(input_ids=ids, labels=ids).logits.detach()


def in_old_names(stored):
    return {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in stored.items()
    }


def as_gpt2_is_published(stored):
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 9, 9).tril() for layer in range(2)}
    return masks | {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}


def with_lora(model):
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False)
    model.name_or_path = None  # or peft looks for a config there
    return peft.get_peft_model(model, config)


class Meta(Case):
    sizes = (1, 3)

    def test_published_folders_give_what_from_pretrained_gives(self):
        for kind, options in {
            LlamaForCausalLM: {"max_shard_size": "1KB"},
            GPT2LMHeadModel: {"edit": as_gpt2_is_published},
            BertForMaskedLM: {"edit": in_old_names},
            T5ForConditionalGeneration: {},
            MixtralForCausalLM: {},
        }.items():
            with self.subTest(kind.__name__):
                torch.manual_seed(0)
                path = publish(kind.__name__, tiny(kind).bfloat16(), **options)
                model = blank(tiny, kind)
                with mock.patch.object(Values, "gather", side_effect=AssertionError("gathered")):
                    report = slt.load(path, model)
                self.assertEqual(
                    (report, report.missing_keys, report.unexpected_keys), ({}, [], [])
                )
                expected = kind.from_pretrained(path, dtype=torch.float32).to(DEVICE)
                self.assert_close(tensors(model), tensors(expected), 0)
                self.assert_close(logits(model), logits(expected))

    def test_other_conversions(self):
        plain, square = made(lambda: tiny(LlamaForCausalLM)), "self_attn.o_proj.weight"
        steps = [
            (["mlp.both"], ["mlp.gate_proj", "mlp.up_proj"], conversions.Chunk(0)),
            (["mlp.left", "mlp.right"], ["mlp.down_proj"], conversions.Concatenate(1)),
            ([square], [square], conversions.Transpose(0, 1)),
        ]

        def convert(stored):
            for layer in "model.layers.0.", "model.layers.1.":
                parts = [stored.pop(f"{layer}mlp.{name}_proj.weight") for name in ("gate", "up")]
                stored[f"{layer}mlp.both.weight"] = torch.cat(parts)
                left, right = stored.pop(f"{layer}mlp.down_proj.weight").split([7, 12], 1)
                stored |= {f"{layer}mlp.left.weight": left, f"{layer}mlp.right.weight": right}
                stored[layer + square] = stored[layer + square].t()
            return {name: tensor.contiguous() for name, tensor in stored.items()}

        def load(steps):
            mapping = [conversions.WeightConverter(a, b, [operation]) for a, b, operation in steps]
            name = "transformers.conversion_mapping.get_model_conversion_mapping"
            with mock.patch(name, return_value=mapping):
                slt.load(path, model)

        path, model = publish("converted", plain, convert), blank(tiny, LlamaForCausalLM)
        with self.refused(slt.FileError, "Interleave", "from_pretrained"):
            load([*steps[:2], ([square], [square], conversions.Interleave(0))])
        load(steps)
        self.assert_close(tensors(model), tensors(plain), 0)

    def test_a_lost_expert_or_another_config_is_refused(self):
        def without_expert(stored):
            return {name: tensor for name, tensor in stored.items() if ".experts.4." not in name}

        path = publish("expert", tiny(MixtralForCausalLM), without_expert)
        with self.refused(slt.FileError, "missing", "experts"):
            slt.load(path, model := blank(tiny, MixtralForCausalLM))
        with self.refused(slt.UsageError, "has no values"):
            logits(model)
        path = publish("deeper", tiny(LlamaForCausalLM))
        with self.refused(slt.FileError, "unexpected 'model.layers.1."):
            slt.load(path, blank(tiny, LlamaForCausalLM, num_hidden_layers=1))

    def test_another_head(self):
        plain = made(lambda: tiny(BertForMaskedLM))
        path = publish("head", plain)
        base = blank(lambda: BertModel(plain.config, add_pooling_layer=False))
        self.assertIn("cls.predictions.bias", slt.load(path, base).unexpected_keys)
        self.assert_close(tensors(base), tensors(plain.bert), 0)

        model = blank(tiny, BertForSequenceClassification)
        with self.refused(slt.FileError, "'classifier.weight'", "strict=False"):
            slt.load(path, model)
        self.assertEqual(len(slt.load(path, model, strict=False).missing_keys), 4)
        with self.refused(slt.UsageError, "'classifier.weight' has no values"):
            model.classifier.weight.sum()
        model.init_weights()
        self.assert_close(tensors(model.bert.encoder), tensors(plain.bert.encoder), 0)
        self.assert_close(tensors(model.bert.embeddings), tensors(plain.bert.embeddings), 0)
        self.assertAlmostEqual(model.bert.pooler.dense.weight.std().item(), 0.02, delta=0.01)

    def test_a_base_model_under_adapters(self):
        plain = made(lambda: tiny(LlamaForCausalLM))
        model = blank(lambda: with_lora(tiny(LlamaForCausalLM)))
        missing = slt.load(publish("base", plain), model, strict=False).missing_keys
        self.assertEqual(missing, [n for n, _ in model.named_parameters() if "lora_" in n])
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.reset_lora_parameters("default", True)
        self.assert_close(logits(model), logits(plain))

    def test_pytorchs_own_ways_to_fill(self):
        plain = made(lambda: tiny(LlamaForCausalLM))
        for options in {}, {"assign": True}:
            model = blank(tiny, LlamaForCausalLM).to_empty(device=DEVICE)
            model.load_state_dict(plain.state_dict(), **options)
            self.assert_close(logits(model), logits(plain))
        model, plain = blank(tiny, GPT2LMHeadModel), made(lambda: tiny(GPT2LMHeadModel))
        for name, tensor in model.state_dict().items():
            tensor.copy_(plain.state_dict()[name])
        self.assert_close(logits(model), logits(plain))

    def test_buffers_are_right_or_refused(self):
        def make():
            net = Net()
            net.norm = nn.BatchNorm1d(3)
            net.register_buffer("mask", torch.ones(3, 3).tril(), persistent=False)
            net.table = torch.arange(3.0)
            return net

        net, plain = blank(make).to_empty(device=DEVICE), made(make)
        with self.refused(slt.UsageError, "has no values"):
            slt.save(folder("blank"), net)
        for each in net.norm, net.head, plain.norm, plain.head:
            torch.manual_seed(0)
            each.reset_parameters()
        self.assert_close(
            tensors(net.norm) | tensors(net.head), tensors(plain.norm) | tensors(plain.head), 0
        )
        self.assertIs(type(net.norm.running_var), torch.Tensor)

        plain.norm.num_batches_tracked += 3
        slt.save(folder("blank"), plain)
        slt.load(folder("blank"), net := blank(make))
        for name in "mask", "table":
            with self.refused(slt.UsageError, f"'{name}' was made on the meta device"):
                torch.ones(3, device=DEVICE) @ getattr(net, name)
        net.mask.copy_(plain.mask)
        self.assert_close(tensors(net), tensors(plain), 0)


class SavePretrained(Case):
    def assert_opens(self, path, plain):
        self.assertFalse([name for name in os.listdir(path) if name.startswith(".")])
        self.assert_close(tensors(type(plain).from_pretrained(path)), tensors(plain), 0)

    def test_one_rank_writes_a_shared_folder(self):
        for kind in LlamaForCausalLM, MixtralForCausalLM:
            plain, model = (made(lambda kind=kind: tiny(kind)) for _ in "ab")
            slt.fully_shard(model, param_dtype=torch.bfloat16)
            path = folder(f"shared-{kind.__name__}")
            spelling = path if slt.rank() == 0 else f"{path}/../{path.name}"
            writer = transformers.modeling_utils
            with mock.patch.object(writer, "safe_save_file", wraps=writer.safe_save_file) as write:
                model.save_pretrained(spelling)
            self.assertEqual(write.call_count, slt.rank() == 0)
            self.assert_opens(path, plain)

    @on_ranks(3)
    def test_any_ranks_may_call_it(self):
        plain, model = (made(lambda: tiny(GPT2LMHeadModel)) for _ in "ab")
        slt.fully_shard(model)
        model.save_pretrained(path := folder(f"own-{min(slt.rank(), 1)}"), max_shard_size="1KB")
        self.assert_opens(path, plain)
        model.save_pretrained(folder("main"), is_main_process=slt.rank() == 2)
        self.assert_opens(folder("main"), plain)
        if slt.rank() == 0:
            model.save_pretrained(save_directory=folder("alone"), state_dict=model.state_dict())
        self.assert_close(logits(model), logits(plain))
        slt.barrier()
        self.assert_opens(folder("alone"), plain)

    def test_an_error_reaches_all_callers(self):
        model = slt.fully_shard(made(lambda: tiny(GPT2LMHeadModel)))
        with self.refused(slt.FileError, "cannot write in"):
            model.save_pretrained(__file__)
        full = mock.patch("transformers.modeling_utils.safe_save_file", side_effect=OSError("full"))
        with full, self.refused(OSError if slt.rank() == 0 else slt.FileError, "full"):
            model.save_pretrained(folder("full"))
        with self.refused(slt.UsageError, "has no values"):
            blank(tiny, GPT2LMHeadModel).save_pretrained(folder("blank-model"))

    def test_peft_gathers_only_the_adapters(self):
        plain, model = (made(lambda: with_lora(tiny(LlamaForCausalLM))) for _ in "ab")
        slt.fully_shard(model)
        with mock.patch.object(
            Values, "gather", autospec=True, side_effect=Values.gather
        ) as gather:
            model.save_pretrained(folder("lora"))
        self.assertTrue(all("lora_" in call.args[0].name for call in gather.call_args_list))
        opened = peft.PeftModel.from_pretrained(
            made(lambda: tiny(LlamaForCausalLM)), folder("lora")
        )
        self.assert_close(logits(opened), logits(plain))


class BesideTorchDistributed(unittest.TestCase):
    def test_each_rank_gets_its_own_folder(self):
        def script():
            rendezvous = f"file://{harness.SCRATCH}/pretrained-rendezvous"
            torch.distributed.init_process_group("gloo", rendezvous, rank=slt.rank(), world_size=2)
            plain, model = (made(lambda: tiny(GPT2LMHeadModel)) for _ in "ab")
            slt.fully_shard(model).save_pretrained(path := folder(f"distributed-{slt.rank()}"))
            torch.testing.assert_close(tensors(type(plain).from_pretrained(path)), tensors(plain))

        for rank in harness.run_job(script, 2):
            self.assertEqual(rank.status, 0, rank.output)
