"""The `llama` workload on transformers' Llama: llama.py fsdp2|dtensor|pipelining.

Each contender has the fastest settings that were found for it. docs/performance.md lists the rest.
"""

import sys
from collections.abc import Iterable
from typing import Any

import common
import torch
import torch.distributed as dist
import training
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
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

MICRO_BATCHES_OF_A_PIPELINE = 4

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


def cut_to_stage(model: Any, is_first: bool) -> None:
    """Leaves half of the blocks, and the embedding or else the last norm and the head."""
    body, half = model.model, CONFIG.num_hidden_layers // 2
    body.layers = body.layers[:half] if is_first else body.layers[half:]
    if is_first:
        body.norm = model.lm_head = torch.nn.Identity()
    else:
        body.embed_tokens = torch.nn.Identity()
    whole = model.forward
    model.forward = lambda x: whole(**{"input_ids" if is_first else "inputs_embeds": x}).logits


def on_pipelining(model: Any) -> dict[str, float]:
    is_first = dist.get_rank() == 0
    cut_to_stage(model, is_first)
    # On one data rank FSDP2 only keeps bf16 weights beside the masters, which beats autocast.
    alone = dist.init_device_mesh("cpu", (common.RANKS, 1), mesh_dim_names=("stage", "data"))
    training.shard_with_fsdp2(model, model.model.layers, alone["data"], reshard_after_forward=False)
    tied = (model.model.embed_tokens if is_first else model.lm_head).weight
    stage = PipelineStage(model, dist.get_rank(), common.RANKS, common.DEVICE)

    def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    schedule = Schedule1F1B(stage, MICRO_BATCHES_OF_A_PIPELINE, loss_of)
    optimizer = adamw(model.parameters())
    counted = [p for p in model.parameters() if is_first or p is not tied]

    def step() -> None:
        shape = MICRO_BATCHES_OF_A_PIPELINE, training.POSITIONS + 1
        tokens = torch.randint(CONFIG.vocab_size, shape)
        if is_first:
            schedule.step(tokens[:, :-1].contiguous())
        else:
            schedule.step(target=tokens[:, 1:].contiguous(), return_outputs=False)
        # The package leaves a tied tensor, and the norm of all stages, to its user.
        dist.all_reduce(tied.grad.to_local())
        squares = torch.nn.utils.get_total_norm([p.grad for p in counted], foreach=True) ** 2
        dist.all_reduce(squares.to_local())
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, squares.sqrt(), foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return training.figures_of(step)


def measure() -> dict[str, float]:
    torch.manual_seed(0)
    peers = {"fsdp2": on_fsdp2, "dtensor": on_dtensor, "pipelining": on_pipelining}
    return peers[sys.argv[1]](LlamaForCausalLM(CONFIG))


common.run(measure)
