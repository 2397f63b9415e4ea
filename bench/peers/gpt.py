"""The `gpt` workload on transformers' GPT-2 124M, at 256 tokens a rank: gpt.py fsdp2|ddp|shardlib.

Each contender changes the same script in the way that its own manual advises.
"""

import os
import sys
from pathlib import Path
from typing import Any

import common
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

# Without instructions for it, PyTorch's bf16 products take twenty times as long as its fp32 ones.
HAS_BF16 = bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
DTYPE = torch.bfloat16 if HAS_BF16 else torch.float32
ROOT = Path(__file__).resolve().parents[2]


def on_fsdp2(model: Any) -> tuple[Any, Any]:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in [*model.transformer.h, model]:
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(DTYPE, torch.float32))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def on_ddp(model: Any) -> tuple[Any, Any]:
    model.forward = torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16)(model.forward)
    replicated = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return replicated, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def on_shardlib(model: Any) -> tuple[Any, Any]:
    sys.path.insert(0, str(ROOT / "python"))
    os.environ.setdefault("SHARDLIB_C_LIBRARY", str(ROOT / "build/examples/libshardlib_c.so"))
    import shardlib.torch as slt

    slt.fully_shard(model, param_dtype=DTYPE)
    return model, slt.AdamW(model.parameters(), lr=1e-4)


def measure() -> dict[str, float]:
    torch.manual_seed(0)
    config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    contender = {"fsdp2": on_fsdp2, "ddp": on_ddp, "shardlib": on_shardlib}[sys.argv[1]]
    model, optimizer = contender(GPT2LMHeadModel(config))
    torch.manual_seed(1 + dist.get_rank())

    def step() -> None:
        tokens = torch.randint(common.VOCABULARY, (1, 256))
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    step_ms = common.median_ms(step, 5)
    return {"step_ms": step_ms, "peak_mib": common.peak_mib(), "bits": 8 * DTYPE.itemsize}


common.run(measure)
