"""The `llama` workload on transformers' Llama, at 512 tokens a step: llama.py fsdp2|dtensor.

Each contender has the fastest settings that were found for it. docs/performance.md lists the rest.
"""

import sys
from collections.abc import Iterable
from typing import Any

import common
import torch
import torch.distributed as dist
import training
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from transformers import LlamaConfig, LlamaForCausalLM

# SmolLM2-135M, but with heads that two ranks can share evenly.
CONFIG = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=12,
    num_key_value_heads=4,
    head_dim=48,
    tie_word_embeddings=True,
    use_cache=False,
    attn_implementation="sdpa",
)

# An input that is made a DTensor once has its gradient reduced once, and not for each projection.
BLOCK_PLAN = {
    "self_attn": PrepareModuleInput(
        input_kwarg_layouts={"hidden_states": Replicate()},
        desired_input_kwarg_layouts={"hidden_states": Replicate()},
    ),
    "self_attn.[qkv]_proj": ColwiseParallel(),
    "self_attn.o_proj": RowwiseParallel(),
    "mlp": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
    "mlp.gate_proj": ColwiseParallel(),
    "mlp.up_proj": ColwiseParallel(),
    "mlp.down_proj": RowwiseParallel(),
}
VOCABULARY_PLAN = {
    "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
    "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
}


def adamw(*groups: Iterable[torch.Tensor]) -> Any:
    parameters = [{"params": group} for group in groups]
    return torch.optim.AdamW(parameters, lr=1e-4, weight_decay=0.1, fused=True)


def on_fsdp2(model: Any) -> dict[str, float]:
    training.shard_with_fsdp2(model, model.model.layers, reshard_after_forward=False)
    return training.time_steps(model, adamw(model.parameters()), CONFIG.vocab_size)


def on_dtensor(model: Any) -> dict[str, float]:
    mesh = dist.init_device_mesh("cpu", (common.RANKS,))
    for block in model.model.layers:
        parallelize_module(block, mesh, BLOCK_PLAN)
    parallelize_module(model, mesh, VOCABULARY_PLAN)
    model.lm_head.weight = model.model.embed_tokens.weight  # Splitting has untied them.
    training.compute_under_autocast(model)

    # A foreach or fused call takes either DTensors or plain tensors.
    split = [p for p in model.parameters() if isinstance(p, DTensor)]
    whole = [p for p in model.parameters() if not isinstance(p, DTensor)]

    def norm_of(group: list[torch.Tensor]) -> Any:
        return torch.nn.utils.get_total_norm([p.grad for p in group], foreach=True)

    def clip(_model: Any) -> None:
        norm = torch.hypot(norm_of(split).full_tensor(), norm_of(whole))
        for group in split, whole:
            torch.nn.utils.clip_grads_with_norm_(group, 1.0, norm, foreach=True)

    with loss_parallel():
        optimizer = adamw(split, whole)
        return training.time_steps(model, optimizer, CONFIG.vocab_size, data_ranks=1, clip=clip)


def measure() -> dict[str, float]:
    torch.manual_seed(0)
    return {"fsdp2": on_fsdp2, "dtensor": on_dtensor}[sys.argv[1]](LlamaForCausalLM(CONFIG))


common.run(measure)
