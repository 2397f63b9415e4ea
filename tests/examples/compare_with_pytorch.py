#!/usr/bin/env python3
"""Checks that a trainer follows transformers' GPT-2 under PyTorch's AdamW and clipping, in fp32."""

import argparse
import copy
import json
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.utils import logging

TOLERANCE = 1e-4

# No size divides by another, or by a number of ranks. The steps run past the end of an epoch.
SIZES = {"vocab_size": 131, "n_positions": 71, "n_embd": 39, "n_layer": 3, "n_head": 3}
SEQ, MICRO_BATCH, GLOBAL_BATCH, STEPS = 67, 2, 7, 6
TRAINING_SAMPLES, HELD_OUT_SAMPLES = 27, 3
LR, WEIGHT_DECAY, CLIP = 1e-3, 0.1, 0.5

VARIANTS: dict[str, dict[str, Any]] = {
    "standard": {},
    "muon": {},
    "unusual": {
        "n_inner": 53,
        "layer_norm_epsilon": 1e-3,
        "scale_attn_weights": False,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    },
}


@dataclass
class Run:
    losses: list[float]
    norms: list[float]
    held_out_loss: float
    weights: dict[str, torch.Tensor]


def make_model(settings: dict[str, Any]) -> Any:
    config = GPT2Config(**SIZES, **settings, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).eval()  # no dropout
    with torch.no_grad():
        for parameter in model.parameters():  # so that no bias is 0 and no norm's weight is 1
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def loss_of(model: Any, tokens: torch.Tensor, samples: list[int]) -> torch.Tensor:
    batch = torch.stack([tokens[i * SEQ : (i + 1) * SEQ + 1] for i in samples])
    logits = model(batch[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def run_pytorch(model: Any, tokens: torch.Tensor, uses_muon: bool) -> Run:
    hidden = {p for p in model.transformer.h.parameters() if p.ndim == 2 and uses_muon}
    matrices = [p for p in model.parameters() if p.ndim >= 2 and p not in hidden]
    groups = [
        {"params": matrices, "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0},
    ]
    optimizers = [torch.optim.AdamW(groups, lr=LR)]
    if uses_muon:
        optimizers += [
            torch.optim.Muon([*hidden], LR, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
        ]
    losses, norms = [], []
    for step in range(STEPS):
        samples = [(step * GLOBAL_BATCH + i) % TRAINING_SAMPLES for i in range(GLOBAL_BATCH)]
        loss = loss_of(model, tokens, samples)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        # PyTorch iterates in bf16, whose noise would hide a small fault.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    held_out = loss_of(model, tokens, [TRAINING_SAMPLES + i for i in range(HELD_OUT_SAMPLES)])
    return Run(losses, norms, held_out.item(), dict(model.named_parameters()))


def run_trainer(command: list[str], folder: Path) -> Run:
    flags = {
        "--init": folder / "start",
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
    arguments = [str(word) for pair in flags.items() for word in pair]
    arguments += ["--no-shuffle", "--overwrite"]
    output = subprocess.check_output([*command, *arguments], text=True, timeout=300)
    _, problems = GPT2LMHeadModel.from_pretrained(folder / "export", output_loading_info=True)
    if any(problems.values()):
        sys.exit(f"from_pretrained found fault with the export: {problems}")
    steps = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
    return Run(
        [step["loss"] for step in steps],
        [step["grad_norm"] for step in steps],
        float(output.split("held-out loss:")[1].split()[0]),
        load_file(folder / "export" / "model.safetensors"),
    )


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
        "weights": torch.stack(of_tensors).max().item(),
    }


def compare(trainer: list[str], variant: str, layouts: list[tuple[int, str]], folder: Path) -> bool:
    count = (TRAINING_SAMPLES + HELD_OUT_SAMPLES) * SEQ + 5
    tokens = (SIZES["vocab_size"] * torch.rand(count) ** 2).long()
    (folder / "tokens").write_bytes(struct.pack(f"<{count}H", *tokens.tolist()))
    model = make_model(VARIANTS[variant])
    model.save_pretrained(folder / "start")
    expected = run_pytorch(copy.deepcopy(model), tokens, variant == "muon")
    trainer = [*trainer, "--optimizer", "muon" if variant == "muon" else "adamw"]
    assert max(expected.norms) > CLIP, "clipping must take part"

    all_agree = True
    for ranks, strategy in layouts:
        found = run_trainer([*trainer, "--ranks", str(ranks), "--strategy", strategy], folder)
        errors = relative_errors(found, expected)
        agrees = all(error <= TOLERANCE for error in errors.values())
        figures = ", ".join(f"{kind} {error:.1e}" for kind, error in errors.items())
        print(f"{'ok' if agrees else 'FAILED'}: {variant}, {strategy} on {ranks}: {figures}")
        all_agree &= agrees
    return all_agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", help="the program; flags that are unknown here go to it")
    parser.add_argument("--max-ranks", type=int, default=5)
    arguments, trainer_flags = parser.parse_known_args()
    trainer = [arguments.trainer, *trainer_flags]
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    few, most = min(3, arguments.max_ranks), arguments.max_ranks
    layouts = {
        "standard": [
            (1, "full_shard"),
            (most, "full_shard"),
            (few, "shard_grad_op"),
            (few, "no_shard"),
        ],
        "muon": [(most, "full_shard"), (few, "no_shard")],
        "unusual": [(few, "full_shard")],
    }
    with tempfile.TemporaryDirectory() as folder:
        results = [compare(trainer, name, layouts[name], Path(folder)) for name in VARIANTS]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
