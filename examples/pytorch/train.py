"""Fine-tunes a language model from transformers on a text, or trains a small Llama on its bytes.

torchrun --standalone --nproc-per-node 2 examples/pytorch/train.py --text book.txt
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import shardlib.torch as slt
import torch
import transformers

SMALL_LLAMA = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 344,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("use 1 or more")
    return int(text)


def rate(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("use a finite number, 0 or more")
    return float(text)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name or a folder, or 'llama'"
    )
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch", type=positive, default=2, help="samples on each rank")
    parser.add_argument("--positions", type=positive, default=64)
    parser.add_argument("--lr", type=rate, default=1e-4)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--checkpoint", type=Path, help="resumes from it, and saves to it")
    parser.add_argument("--export", type=Path, help="a folder that transformers can load")
    return parser.parse_args()


def model_and_tokens(flags: argparse.Namespace) -> tuple[Any, Any, torch.Tensor]:
    """The tokenizer is None for bytes."""
    text = flags.text.read_text(encoding="utf-8-sig", errors="replace")
    torch.manual_seed(0)
    if flags.model == "llama":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL_LLAMA))
        tokenizer, ids = None, list(text.encode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
        ids = tokenizer(text, verbose=False).input_ids
    if len(ids) < 2:
        sys.exit(f"error: {flags.text} has under two tokens. Give a longer text.")
    longest = min(len(ids), model.config.max_position_embeddings)
    if not 2 <= flags.positions <= longest:
        sys.exit(f"error: --positions must be from 2 to {longest}, for this text and model.")
    return model.train(), tokenizer, torch.tensor(ids)


def loss_at(
    step: int, rank: int, model: Any, tokens: torch.Tensor, flags: argparse.Namespace
) -> torch.Tensor:
    torch.manual_seed(step << 16 | rank)  # the samples and the dropout, so that a run can resume
    starts = torch.randint(len(tokens) - flags.positions + 1, (flags.batch, 1))
    batch = tokens[starts + torch.arange(flags.positions)]
    return model(batch, labels=batch, use_cache=False).loss


def try_outputs(flags: argparse.Namespace) -> None:
    """So that a run is not lost at its end."""
    if flags.checkpoint and flags.export:
        checkpoint, export = flags.checkpoint.resolve(), flags.export.resolve()
        if export.is_relative_to(checkpoint):
            sys.exit("error: a checkpoint is replaced whole. Put --export outside it.")
    for folder in filter(None, [flags.export, flags.checkpoint and flags.checkpoint.parent]):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def main() -> None:
    flags = parse_flags()
    try_outputs(flags)
    model, tokenizer, tokens = model_and_tokens(flags)

    slt.fully_shard(model, param_dtype=getattr(torch, flags.dtype))
    optimizer = slt.AdamW(model.parameters(), lr=flags.lr)
    done = 0
    if flags.checkpoint and flags.checkpoint.exists():
        done = slt.load(flags.checkpoint, model, optimizer)["steps"]
        optimizer.param_groups[0]["lr"] = flags.lr

    for step in range(done, flags.steps):
        loss = loss_at(step, slt.rank(), model, tokens, flags)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if norm.isfinite():
            optimizer.step()
        optimizer.zero_grad()
        mean = slt.mean(loss)
        if slt.rank() == 0:
            print(f"step {step + 1}  loss {mean:.6f}  norm {norm:.6f}")

    if flags.checkpoint:
        slt.save(flags.checkpoint, model, optimizer, steps=max(done, flags.steps))
    if flags.export:
        model.save_pretrained(flags.export)
        if tokenizer is not None and slt.rank() == 0:
            tokenizer.save_pretrained(flags.export)


if __name__ == "__main__":
    try:
        main()
    except (slt.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
