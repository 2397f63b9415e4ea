#!/usr/bin/env python3
"""map_llm_c_layout.py PROGRAMS [FOLDER]: an engine in llm.c's layout takes in and gives out GPT-2.

Without a FOLDER, it uses a small model that transformers writes.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel

PROGRAMS = Path(sys.argv[1])
MODULES = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def write_small_model(folder: Path) -> Path:
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=211,
        n_positions=7,
        n_embd=39,
        n_head=3,
        n_layer=11,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model.save_pretrained(folder)
    return folder


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


def engine_memory(weights: dict[str, torch.Tensor]) -> torch.Tensor:
    named = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
    layers = range(sum(name.endswith("ln_1.bias") for name in named))
    tokens = named["wte.weight"]
    tensors = [tokens, tokens.new_zeros(-len(tokens) % 128, tokens.shape[1]), named["wpe.weight"]]
    tensors += [
        torch.stack([named[f"h.{layer}.{module}.{kind}"].t() for layer in layers])
        for module in MODULES
        for kind in ("weight", "bias")
    ]
    tensors += [named["ln_f.weight"], named["ln_f.bias"]]
    return torch.cat([tensor.flatten() for tensor in tensors])


def check(published: Path, scratch: Path) -> None:
    stored = load_file(published / "model.safetensors")
    weights = {name: tensor for name, tensor in stored.items() if not name.endswith(".attn.bias")}
    expected = engine_memory(weights)
    out, memory = scratch / "out", scratch / "memory"
    for ranks in ("1", "3", "8"):
        subprocess.run([PROGRAMS / "llm_c_layout", published, out, ranks, memory], check=True)
        held = torch.frombuffer(bytearray(memory.read_bytes()), dtype=torch.float32)
        assert same_bits(held, expected), ranks
        exported = load_file(out / "model.safetensors")
        assert exported.keys() == weights.keys(), exported.keys() ^ weights.keys()
        for name, tensor in weights.items():
            assert same_bits(exported[name], tensor), name

    _, report = GPT2LMHeadModel.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    from_c = scratch / "from_c"
    subprocess.run([PROGRAMS / "llm_c_layout_c", published, from_c], check=True)
    assert (from_c / "model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()
    print(f"{len(weights)} tensors went in and came out with the same bits")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        check(Path(sys.argv[2]) if sys.argv[2:] else write_small_model(scratch / "small"), scratch)


if __name__ == "__main__":
    main()
