"""Checkpoints that other programs wrote, and other programs that read ours."""

import os
import shutil
import subprocess
import unittest
import warnings
from pathlib import Path

import shardlib.torch as slt
import torch
import torch.distributed.checkpoint
import transformers
from checkpoints_test import folder, weights
from harness import DEVICE, Case, made, whole
from nets import WORDS
from torch import nn, optim
from transformers import LlamaConfig, LlamaForCausalLM

STORED = Path(__file__).parents[1] / "compatibility"


def read_by_pytorch(path, like):
    read = {name: torch.zeros_like(tensor) for name, tensor in like.items()}
    reader = torch.distributed.checkpoint.HuggingFaceStorageReader(str(path))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        torch.distributed.checkpoint.load(read, storage_reader=reader, no_dist=True)
    return read


class HookedNet(nn.Module):
    """The stored checkpoints hold it after three steps."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 5)
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.zeros(5))
        self.blocks[0].bias.requires_grad_(False)

    def initialised(self):
        for number, tensor in enumerate((*self.parameters(), self.shift)):
            tensor.data.copy_(torch.arange(tensor.numel()).add(number).sin().view_as(tensor))
        return self

    def train_on(self, optimizer, steps):
        for step in steps:
            ids = torch.arange(6, device=DEVICE) * (step + 1) % 7
            x = self.embedding(ids) + self.shift
            for block in self.blocks:
                x = block(x).tanh()
            nn.functional.cross_entropy(self.head(x), ids.roll(1)).backward()
            optimizer.step()
            optimizer.zero_grad()


class Stored(Case):
    def test_what_the_first_version_of_the_package_saved(self):
        def start(net, kind):
            optimizer = kind(net.parameters(), 1e-2, eps=1e-3)
            return net, optimizer, optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

        def go_on(net, optimizer, scheduler, steps):
            for step in steps:
                net.train_on(optimizer, [step])
                scheduler.step()
            return weights(net)

        plain = start(made(HookedNet).initialised(), optim.AdamW)
        resumed = start(slt.fully_shard(made(HookedNet)), slt.AdamW)
        step = slt.load(STORED / "python_v1", *resumed)["step"]
        self.assert_close(go_on(*resumed, range(step, 6)), go_on(*plain, range(6)))

    def test_what_the_hooks_of_the_pytorch_example_saved(self):
        plain = made(HookedNet).initialised()
        plain.train_on(reference := optim.AdamW(plain.parameters(), 1e-2, eps=1e-3), range(3))
        reference.param_groups[0]["lr"] = 4e-3  # by `set_lr`, just before the save
        plain.train_on(reference, range(3, 5))

        net = slt.fully_shard(made(HookedNet))
        optimizer = slt.AdamW(net.parameters(), 1e-2, eps=1e-3)
        self.assertEqual(slt.load(STORED / "pytorch_hooks_v1", net), {"steps": 3})
        with self.refused(slt.FileError, "no optimizer"):
            slt.load(STORED / "pytorch_hooks_v1", net, optim.SGD(net.parameters()))
        slt.load(STORED / "pytorch_hooks_v1", net, optimizer)
        net.train_on(optimizer, range(3, 5))
        self.assert_close(weights(net), weights(plain))

    def test_what_a_trainer_of_version_1_saved(self):
        net = nn.Module()
        net.embed, net.block, net.head = (
            nn.Embedding(10, 8),
            nn.Linear(21, 9),
            nn.Linear(8, 10, False),
        )
        net.head.weight, net.block.fixed = net.embed.weight, nn.Parameter(torch.zeros(5), False)
        optimizer = slt.AdamW(slt.fully_shard(net.to(DEVICE)).parameters())
        path = STORED / "checkpoint_v1" / "run" / "step-3"
        loaded = slt.load(path, net, optimizer, strict=False)
        self.assertEqual((loaded["trainer.step"], loaded["trainer.validation_loss"]), (3, 1.5))
        self.assertEqual(loaded.unexpected_keys, ["items", "seen", "users"])
        held = weights(net)
        for name in "embed.weight", "block.weight", "block.bias":
            state = optimizer.state[net.get_parameter(name)]
            held |= {f"{name}.{key}": whole(state[key]) for key in ("exp_avg", "exp_avg_sq")}
            held[f"adamw.updates.{name}"] = state["step"].long()
        self.assert_close(held, read_by_pytorch(path, held), 0)


def llama():
    sizes = {"hidden_size": 12, "intermediate_size": 19, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    return LlamaForCausalLM(config)


class OtherReaders(Case):
    sizes = (2,)

    def setUp(self):
        self.plain, model = made(llama), slt.fully_shard(made(llama))
        self.reference, optimizer = (
            optim.AdamW(self.plain.parameters(), eps=1e-3),
            slt.AdamW(model.parameters(), eps=1e-3),
        )
        ids = torch.arange(9, device=DEVICE)[None]
        for each, own in (self.plain, self.reference), (model, optimizer):
            each(ids, labels=ids).loss.backward()
            own.step()
        slt.save(folder("llama"), model, optimizer, step=1)

    def test_pytorch_reads_weights_and_moments(self):
        expected = weights(self.plain) | {
            f"{name}.exp_avg": whole(self.reference.state[parameter]["exp_avg"])
            for name, parameter in self.plain.named_parameters()
        }
        self.assert_close(read_by_pytorch(folder("llama"), expected), expected)

    def test_shardlib_ckpt_merges_it_for_transformers(self):
        beside = Path(os.environ["SHARDLIB_C_LIBRARY"]).parent
        if (tool := shutil.which("shardlib-ckpt", path=beside)) is None:
            raise unittest.SkipTest("shardlib-ckpt is not built")
        if slt.rank() == 0:
            drops = ["--drop", "*.exp_avg*", "--drop", "shardlib.*"]
            for command, *rest in ["inspect"], ["verify"], ["merge", folder("merged"), *drops]:
                subprocess.run(
                    [tool, command, folder("llama"), *rest], check=True, capture_output=True
                )
            opened, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder("merged"), output_loading_info=True
            )
            self.assertFalse(any(report.values()), report)
            self.assert_close(weights(opened), weights(self.plain))
