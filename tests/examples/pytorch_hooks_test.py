"""Run under torchrun: examples/pytorch beside FSDP2, and beside plain PyTorch on odd modules."""

import argparse
import copy
import gc
import sys
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "examples" / "pytorch"))
import binding  # noqa: E402
import sharding  # noqa: E402
import train  # noqa: E402


def flags_for(model):
    return argparse.Namespace(model=model, text=ROOT / "README.md", batch=1, positions=32)


def on_shardlib(flags, steps, dtype=torch.float32):
    model, _, tokens = train.model_and_tokens(flags)
    sharded = sharding.FullySharded(WORLD, model, train.blocks_of(model), dtype)
    optimizer = sharding.AdamW(sharded, lr=1e-3)
    figures = []
    for step in range(steps):
        sharded.backward(train.loss_at(step, WORLD.rank, model, tokens, flags))
        report = optimizer.step(max_norm=1.0)
        figures.append((report.loss, report.grad_norm))
    return torch.tensor(figures), model, optimizer


def on_fsdp2(flags, steps):
    model, _, tokens = train.model_and_tokens(flags)
    for unit in [*train.blocks_of(model), model]:
        fully_shard(unit, mesh=dist.init_device_mesh("cpu", (WORLD.size,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    figures = []
    for step in range(steps):
        loss = train.loss_at(step, WORLD.rank, model, tokens, flags)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
        mean = loss.detach() / WORLD.size
        dist.all_reduce(mean)
        figures.append((float(mean), float(norm)))
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor(figures)


@dataclass
class Outputs:
    own: torch.Tensor
    passed_on: torch.Tensor


class Passing(nn.Linear):
    def forward(self, x, extra):
        return Outputs(super().forward(x[None] + extra), extra)


class Odd(nn.Module):
    """Nested units, a recomputed one, odd outputs, and tied, frozen and unused parameters."""

    def __init__(self):
        super().__init__()
        self.outer = nn.Sequential(nn.Linear(5, 7), nn.Sequential(nn.Tanh(), nn.Linear(7, 5)))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4))
        self.blocks[3][0].weight = self.blocks[0][0].weight
        self.blocks[1][0].bias.requires_grad_(False)
        self.blocks[2].unused = nn.Parameter(torch.ones(3))
        self.passing = nn.ModuleList(Passing(5, 5) for _ in range(2))
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        self.scale = self.scale * 1
        extra = x = self.outer(x)
        for index, block in enumerate(self.blocks):
            x = x + (checkpoint(block, x, use_reentrant=False) if index == 1 else block(x))
        for block in self.passing:
            x = block(x, extra).own.relu_()[0]
        return (self.scale * x).square().mean()


class Hooks(unittest.TestCase):
    def follows_fsdp2(self, name, steps):
        ours, model, optimizer = on_shardlib(flags_for(name), steps)
        theirs = on_fsdp2(flags_for(name), steps)
        if WORLD.rank == 0:
            print(f"{name}: losses differ by {(ours - theirs)[:, 0].abs().max():.1e} at most")
        torch.testing.assert_close(ours[:, 0], theirs[:, 0], atol=1e-4, rtol=0)
        torch.testing.assert_close(ours[:, 1], theirs[:, 1], atol=0, rtol=1e-3)
        return ours, model, optimizer

    def test_distilgpt2(self):
        try:
            transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
        except OSError as error:
            self.skipTest(f"the model hub is out of reach: {error}")
        self.follows_fsdp2("distilbert/distilgpt2", 3)

    def test_llama_learns_resumes_and_exports(self):
        figures, model, optimizer = self.follows_fsdp2("llama", 12)
        self.assertLess(figures[-1, 0], figures[0, 0] - 0.5)
        in_bf16 = on_shardlib(flags_for("llama"), 12, torch.bfloat16)[0]
        torch.testing.assert_close(in_bf16[:, 0], figures[:, 0], atol=0.05, rtol=0)

        with tempfile.TemporaryDirectory() as own:
            folders = [Path(own)]
            dist.broadcast_object_list(folders)
            optimizer.save(folders[0] / "checkpoint")
            resumed = on_shardlib(flags_for("llama"), 0)[2]
            resumed.load(folders[0] / "checkpoint")
            self.assertEqual(resumed.steps, 12)
            resumed.export_weights(folders[0])
            if WORLD.rank == 0:
                model.config.save_pretrained(folders[0])
            WORLD.barrier()
            whole = transformers.LlamaForCausalLM.from_pretrained(folders[0])
            tokens = torch.arange(9)[None]
            torch.testing.assert_close(whole(tokens).logits, model(tokens).logits)
            WORLD.barrier()

    def test_an_odd_module_follows_plain_pytorch(self):
        torch.manual_seed(0)
        plain = Odd()
        model = copy.deepcopy(plain)
        units = [model.outer, model.outer[1], *model.blocks, *model.passing]
        sharded = sharding.FullySharded(WORLD, model, units)
        scale = model.scale
        ours = sharding.AdamW(sharded, lr=0.02, weight_decay=0.5)
        theirs = torch.optim.AdamW(plain.parameters(), lr=0.02, weight_decay=0.5)
        for _ in range(4):
            batch = torch.randn(WORLD.size, 4, 5)
            for micro_batch in batch[WORLD.rank].split([1, 3]):
                sharded.backward(model(micro_batch), weight=len(micro_batch))
            (loss := plain(batch)).backward()
            theirs.step()
            theirs.zero_grad()
            self.assertAlmostEqual(ours.step().loss, loss.item(), places=5)
        with self.assertRaisesRegex(binding.ShardlibError, "FullySharded.backward"):
            model(batch[0]).backward()

        self.assertTrue(model.blocks[2].unused.isnan().all())
        self.assertIsNot(model.scale, scale)
        sharded.backward(model(batch[0]))
        self.assertIs(model.scale, scale)

        ours.close()
        sharded.close()
        del model, sharded, ours
        gc.collect()
        self.assertEqual(scale.item(), 2)  # DLPack has kept its memory

    def test_what_would_train_wrongly_is_an_error(self):
        def refused(cause, module, use):
            sharded = sharding.FullySharded(WORLD, module, list(module))
            with self.assertRaisesRegex(binding.ShardlibError, cause):
                sharded.backward(use(module).sum())

        def pair():
            return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False))

        x = torch.ones(3)
        refused("1.weight was frozen", pair(), lambda m: m.requires_grad_()(x))
        refused("ran twice", pair(), lambda m: m(m(x)))
        refused("outside that unit", pair(), lambda m: m[1](x) + m[0].bias)
        refused("writes", nn.Sequential(nn.Embedding(3, 3, max_norm=1)), lambda m: m(x.long()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    WORLD = sharding.Group()
    dist.init_process_group("gloo")
    passed = unittest.main(exit=False, failfast=True).result.wasSuccessful()
    dist.destroy_process_group()
    sys.exit(not passed)
