"""The `gpt` workload on FSDP2: transformers' GPT-2 124M in bf16, with 256 tokens a rank."""

import common
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GPT2Config, GPT2LMHeadModel


def measure() -> dict[str, float]:
    model = GPT2LMHeadModel(
        GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    )
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in [*model.transformer.h, model]:
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        tokens = torch.randint(common.VOCABULARY, (1, 256))
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return {"step_ms": common.median_ms(step, 5), "peak_mib": common.peak_mib()}


common.run(measure)
