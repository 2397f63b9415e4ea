#!/usr/bin/env python3
"""export_with_transformers.py PROGRAMS: transformers opens exports and merges of several files."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import GPT2LMHeadModel

PROGRAMS = Path(sys.argv[1])
TRAINING = "--layers 2 --heads 3 --width 39 --seq 7 --steps 2 --sample-tokens 0 --eval-samples 1"
INDEX = "model.safetensors.index.json"


def run(program: str, *words: object) -> None:
    subprocess.run([PROGRAMS / program, *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def check_opens(folder: Path, expected: dict[str, torch.Tensor]) -> None:
    model, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    found = model.state_dict()
    assert all(torch.equal(found[name], tensor) for name, tensor in expected.items())
    assert torch.equal(found["lm_head.weight"], expected["transformer.wte.weight"])


def check_split(folder: Path, weights: dict[str, torch.Tensor], limit: int) -> None:
    """Given the tensors in the same order, transformers would write the same index."""
    apart = {name: weights[name].clone() for name in sorted(weights)}
    split = split_torch_state_dict_into_shards(apart, max_shard_size=limit)
    assert len(split.filename_to_tensors) > 2
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    assert (folder / INDEX).read_text() == json.dumps(index, indent=2, sort_keys=True) + "\n"
    found = {path.name for path in folder.glob("*.safetensors")}
    assert found == split.filename_to_tensors.keys(), found


def check_values_stay_private(folder: Path) -> None:
    saved, out = folder / "run.pt", folder / "public"
    torch.save({"w": torch.ones(2), "config": {"key": "secret"}, "run": {"step": 3}}, saved)

    def merge(*flags: str) -> tuple[str, dict[str, str]]:
        command = [str(PROGRAMS / "shardlib-ckpt"), "merge", str(saved), str(out), *flags]
        printed = subprocess.check_output(command, text=True)
        with safe_open(out / "model.safetensors", "pt") as merged:
            return printed, merged.metadata()

    printed, metadata = merge()
    assert metadata == {"format": "pt"} and "left out config.key" in printed, printed
    _, metadata = merge("--keep-values", "--drop", "config.*", "--strip-prefix", "run.")
    assert metadata == {"format": "pt", "step": "3"}, metadata


def main(folder: Path) -> None:
    flags = (*TRAINING.split(), "--text", __file__)
    one, many, merged = folder / "one", folder / "many", folder / "merged"
    run("train_gpt", *flags, "--ranks", 2, "--export", one)
    weights = load_file(one / "model.safetensors")
    run("train_gpt", *flags, "--ranks", 2, "--export", many, "--max-file-size", "30KB")
    check_split(many, weights, 30_000)
    check_opens(many, weights)

    run("shardlib-ckpt", "merge", many, merged)
    check_opens(merged, weights)
    run("shardlib-ckpt", "merge", one, merged, "--max-file-size", "48KiB")
    check_split(merged, weights, 48 * 1024)
    check_opens(merged, weights)

    # An old folder, whose pickle has the tied weights under both names.
    old, converted = folder / "old", folder / "converted"
    model = GPT2LMHeadModel.from_pretrained(one)
    model.config.save_pretrained(old)
    torch.save(model.state_dict(), old / "pytorch_model.bin")
    run("shardlib-ckpt", "merge", old, converted, "--max-file-size", "50KB")
    check_opens(converted, weights)
    from_old = ("--init", old, "--text", __file__, "--seq", 7, "--steps", 0, "--export")
    run("train_gpt", *from_old, many)
    check_opens(many, weights)
    command = [str(word) for word in (PROGRAMS / "train_gpt", *from_old, old)]
    refused = subprocess.run(command, capture_output=True, text=True, check=False)
    assert refused.returncode == 1 and "deletes only if asked" in refused.stderr, refused.stderr
    run("train_gpt", *from_old, old, "--overwrite")
    check_opens(old, weights)
    assert not list(old.glob("*.bin"))
    check_values_stay_private(folder)
    print("transformers opens exports and merges of several files")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
