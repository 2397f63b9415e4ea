"""Trains a transformers model in fp32 on one process, and measures a trainer against that."""

import json
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load, save
from transformers import AutoModelForCausalLM

# No size divides by another, or by a number of ranks. The steps run past the end of an epoch.
SEQ, MICRO_BATCH, GLOBAL_BATCH, STEPS = 67, 2, 7, 6
TRAINING_SAMPLES, HELD_OUT_SAMPLES = 27, 3
LR, WEIGHT_DECAY, CLIP = 1e-3, 0.1, 0.5

# train_llama holds each of these as one matrix, which is what Muon then sees.
FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


@dataclass
class Run:
    losses: list[float]
    norms: list[float]
    held_out_loss: float
    # What transformers makes of the same samples, with the weights and the config of the export.
    reopened_loss: float
    weights: dict[str, torch.Tensor]


def make_model(config: Any) -> Any:
    model = AutoModelForCausalLM.from_config(config).eval()  # no dropout
    with torch.no_grad():
        for parameter in model.parameters():  # so that no bias is 0 and no norm's weight is 1
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def make_tokens(vocabulary: int, path: Path) -> torch.Tensor:
    count = (TRAINING_SAMPLES + HELD_OUT_SAMPLES) * SEQ + 5
    tokens = (vocabulary * torch.rand(count) ** 2).long()
    path.write_bytes(struct.pack(f"<{count}H", *tokens.tolist()))
    return tokens


def loss_of(model: Any, tokens: torch.Tensor, samples: list[int]) -> torch.Tensor:
    batch = torch.stack([tokens[i * SEQ : (i + 1) * SEQ + 1] for i in samples])
    logits = model(batch[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(model: Any, tokens: torch.Tensor) -> float:
    return loss_of(model, tokens, [TRAINING_SAMPLES + i for i in range(HELD_OUT_SAMPLES)]).item()


def block_matrices(model: Any) -> dict[torch.Tensor, list[torch.Tensor]]:
    """Each matrix as a trainer holds it, with the parameters that are now views of its rows."""
    groups: dict[str, list[torch.Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and any(map(str.isdigit, name.split("."))):
            fused_name = ".".join(FUSED_WITH.get(word, word) for word in name.split("."))
            groups.setdefault(fused_name, []).append(parameter)
    matrices = {torch.cat(parts).detach(): parts for parts in groups.values()}
    for matrix, parts in matrices.items():
        for part, rows in zip(parts, matrix.split([len(part) for part in parts]), strict=True):
            part.data = rows
    return matrices


def as_published(model: Any) -> dict[str, torch.Tensor]:
    """transformers holds a Mixtral's experts stacked, and saves them apart under other names."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return load(Path(folder, "model.safetensors").read_bytes())


def run_pytorch(model: Any, tokens: torch.Tensor, uses_muon: bool) -> Run:
    fused = block_matrices(model) if uses_muon else {}
    hidden = {part for parts in fused.values() for part in parts}
    matrices = [p for p in model.parameters() if p.ndim >= 2 and p not in hidden]
    groups = [
        {"params": matrices, "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0},
    ]
    optimizers = [torch.optim.AdamW(groups, lr=LR)]
    if uses_muon:
        optimizers += [torch.optim.Muon([*fused], LR, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")]
    losses, norms = [], []
    for step in range(STEPS):
        samples = [(step * GLOBAL_BATCH + i) % TRAINING_SAMPLES for i in range(GLOBAL_BATCH)]
        loss = loss_of(model, tokens, samples)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        for matrix, parts in fused.items():
            matrix.grad = torch.cat([part.grad for part in parts])
        # PyTorch iterates in bf16, whose noise would hide a small fault.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            for optimizer in optimizers:
                optimizer.step()
        model.zero_grad()
    assert max(norms) > CLIP, "clipping must take part"
    held_out = held_out_loss(model, tokens)
    return Run(losses, norms, held_out, held_out, as_published(model))


def run_trainer(command: Sequence[object], tokens: torch.Tensor, folder: Path) -> Run:
    flags = {
        "--tokens": folder / "tokens",
        "--export": folder / "export",
        "--log": folder / "log",
        "--seq": SEQ,
        "--micro-batch": MICRO_BATCH,
        "--global-batch": GLOBAL_BATCH,
        "--steps": STEPS,
        "--schedule": "constant",
        "--lr": LR,
        "--weight-decay": WEIGHT_DECAY,
        "--clip": CLIP,
        "--sample-tokens": 0,
    }
    words = [*command, *(word for pair in flags.items() for word in pair)]
    words += ["--no-shuffle", "--overwrite"]
    output = subprocess.check_output(list(map(str, words)), text=True, timeout=300)
    reopened, problems = AutoModelForCausalLM.from_pretrained(
        folder / "export", output_loading_info=True
    )
    if any(problems.values()):
        sys.exit(f"from_pretrained found fault with the export: {problems}")
    steps = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
    return Run(
        [step["loss"] for step in steps],
        [step["grad_norm"] for step in steps],
        float(output.split("held-out loss:")[1].split()[0]),
        held_out_loss(reopened, tokens),
        load((folder / "export" / "model.safetensors").read_bytes()),
    )


def have_same_bits(first: Run, second: Run) -> bool:
    numbers = [(run.losses, run.norms, run.held_out_loss) for run in (first, second)]
    return numbers[0] == numbers[1] and save(first.weights) == save(second.weights)


def meaningful_part(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Softmax ignores the keys' bias, so its gradient is rounding noise, which AdamW magnifies."""
    if not name.endswith("c_attn.bias"):
        return tensor
    queries, _, values = tensor.chunk(3)
    return torch.cat([queries, values])


def relative_errors(found: Run, expected: Run) -> dict[str, float]:
    """The worst of each kind. A NaN anywhere stays one."""

    def of_numbers(values: list[float], references: list[float]) -> float:
        ratios = [value / reference for value, reference in zip(values, references, strict=True)]
        return float((torch.tensor(ratios, dtype=torch.float64) - 1).abs().max())

    if found.weights.keys() != expected.weights.keys():
        sys.exit(f"the names differ: {found.weights.keys() ^ expected.weights.keys()}")
    of_tensors = [
        meaningful_part(name, found.weights[name] - weight).norm() / weight.norm()
        for name, weight in expected.weights.items()
    ]
    return {
        "loss": of_numbers(found.losses, expected.losses),
        "norm": of_numbers(found.norms, expected.norms),
        "held-out loss": of_numbers([found.held_out_loss], [expected.held_out_loss]),
        "reopened": of_numbers([found.reopened_loss], [expected.reopened_loss]),
        "weights": torch.stack(of_tensors).max().item(),
    }
