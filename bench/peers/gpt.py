"""The `gpt` workload on transformers' GPT-2 124M, with 256 tokens a rank: gpt.py fsdp2|shardlib."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

Update = Callable[[torch.Tensor], None]

# Without instructions for it, PyTorch's bf16 products take twenty times as long as its fp32 ones.
HAS_BF16 = bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
DTYPE = torch.bfloat16 if HAS_BF16 else torch.float32


def on_fsdp2(model: Any) -> Update:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in [*model.transformer.h, model]:
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(DTYPE, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def update(loss: torch.Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return update


def on_shardlib(model: Any) -> Update:
    sys.path.append(str(Path(__file__).resolve().parents[2] / "examples" / "pytorch"))
    import sharding

    sharded = sharding.FullySharded(sharding.Group(), model, model.transformer.h, DTYPE)
    optimizer = sharding.AdamW(sharded, lr=1e-4)

    def update(loss: torch.Tensor) -> None:
        sharded.backward(loss)
        if optimizer.step(max_norm=1.0).skipped:
            sys.exit("a step was skipped")

    return update


def measure() -> dict[str, float]:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    )
    update = {"fsdp2": on_fsdp2, "shardlib": on_shardlib}[sys.argv[1]](model)
    torch.manual_seed(1 + dist.get_rank())

    def step() -> None:
        tokens = torch.randint(common.VOCABULARY, (1, 256))
        update(model(tokens, labels=tokens).loss)

    step_ms = common.median_ms(step, 5)
    return {"step_ms": step_ms, "peak_mib": common.peak_mib(), "bits": 8 * DTYPE.itemsize}


common.run(measure)
