"""The `gpt` workload on transformers' GPT-2 124M, at 256 tokens a rank: gpt.py fsdp2|ddp|shardlib.

Each contender changes the same script in the way that its own manual advises.
"""

import os
import sys
from pathlib import Path
from typing import Any

import common
import torch
import training
from transformers import GPT2Config, GPT2LMHeadModel

ROOT = Path(__file__).resolve().parents[2]


def on_fsdp2(model: Any) -> tuple[Any, Any]:
    training.shard_with_fsdp2(model, model.transformer.h)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def on_ddp(model: Any) -> tuple[Any, Any]:
    training.compute_under_autocast(model)
    replicated = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return replicated, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def on_shardlib(model: Any) -> tuple[Any, Any]:
    sys.path.insert(0, str(ROOT / "python"))
    os.environ.setdefault("SHARDLIB_C_LIBRARY", str(ROOT / "build/examples/libshardlib_c.so"))
    import shardlib.torch as slt

    slt.fully_shard(model, param_dtype=training.DTYPE)
    return model, slt.AdamW(model.parameters(), lr=1e-4)


def measure() -> dict[str, float]:
    torch.manual_seed(0)
    config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    contender = {"fsdp2": on_fsdp2, "ddp": on_ddp, "shardlib": on_shardlib}[sys.argv[1]]
    model, optimizer = contender(GPT2LMHeadModel(config))
    return training.time_steps(model, optimizer, common.VOCABULARY)


common.run(measure)
