#!/usr/bin/env python3
"""fp8_with_pytorch.py PROGRAMS: FP8 and quantised rows are those of PyTorch and transformers."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, logging
from transformers.quantizers import quantizer_finegrained_fp8
from transformers.quantizers.quantizers_utils import should_convert_module

PROGRAMS = Path(sys.argv[1])
Tensors = dict[str, torch.Tensor]


def run(program: str, *words: object) -> None:
    subprocess.run([PROGRAMS / program, *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def spread(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    wide = scales.float().repeat_interleave(128, -2).repeat_interleave(128, -1)
    return wide[..., : shape[-2], : shape[-1]]


def quantized(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.abs(), (0, -columns % 128, 0, -rows % 128))
    largest = padded.unflatten(-1, (-1, 128)).amax(-1).unflatten(-2, (-1, 128)).amax(-2)
    scales = torch.where(largest == 0, 1, largest / torch.full_like(largest, 448))
    return (weight / spread(scales, weight.shape)).to(torch.float8_e4m3fn), scales


def check_same(found: Tensors, expected: Tensors) -> None:
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    for name, tensor in expected.items():
        ours = found[name]
        assert (ours.dtype, ours.shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours.isnan(), tensor.isnan()), name
        numbers = ~tensor.isnan().flatten()
        bits = [
            each.contiguous().view(torch.uint8).view(-1, each.itemsize) for each in (ours, tensor)
        ]
        assert torch.equal(bits[0][numbers], bits[1][numbers]), name


def dequantized(source: Path, dtype: str) -> Path:
    folder = source.with_name(f"{source.stem}-{dtype}")
    run("shardlib-ckpt", "merge", source, folder, "--dequantize", "--dtype", dtype)
    return folder


def we_read_every_code(folder: Path) -> None:
    stored, values = {}, {}
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e8m0fnu):
        name = str(dtype)
        codes = torch.randint(256, (2, 130, 257), dtype=torch.uint8).view(torch.float8_e4m3fn)
        scales = torch.randn(2, 2, 3).mul(5).exp().to(dtype)
        stored |= {name: codes, f"{name}_scale_inv": scales}
        values[name] = codes.float() * spread(scales, codes.shape)
    save_file(stored, folder / "codes.safetensors")
    transposed = {name: tensor.mT.contiguous().mT for name, tensor in stored.items()}
    torch.save(transposed, folder / "transposed.pt")
    for source in ("codes.safetensors", "transposed.pt"):
        for word, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
            found = load_file(dequantized(folder / source, word) / "model.safetensors")
            check_same(found, {name: tensor.to(dtype) for name, tensor in values.items()})


def we_write_pytorchs_codes(folder: Path) -> None:
    weights = {"a_proj": torch.randn(130, 257) ** 5, "b_proj": torch.randn(3, 200, 129) / 50}
    weights["a_proj"][128:, :128] = 0
    (folder / "plain").mkdir()
    save_file(weights, folder / "plain" / "model.safetensors")
    run("quantize", folder / "plain", folder / "fp8")
    expected = {}
    for name, weight in weights.items():
        expected[name], expected[f"{name}_scale_inv"] = quantized(weight)
    check_same(load_file(folder / "fp8" / "model.safetensors"), expected)


def pytorch_serves_our_rows(folder: Path) -> None:
    table = torch.randn(301, 38) * torch.logspace(-9, 3, 301)[:, None]
    table[7], table[8], table[9] = 0, 1.0004, table[290] / 1e4 + 100.03
    save_file({"embedding": table, "other": table + 1}, folder / "model.safetensors")
    ids, offsets = torch.randint(200, 280, (40,)), torch.tensor([0, 1, 1, 17])
    exact = torch.nn.functional.embedding_bag(ids, table, offsets, mode="sum")
    for name, kind, error in (("int8", "byte", 0.01), ("int4", "4bit", 0.15)):
        run("quantize", folder, folder / name, name)
        ours = load_file(folder / name / "model.safetensors")
        packed = getattr(torch.ops.quantized, f"embedding_bag_{kind}_prepack")(table)
        check_same(ours, {"embedding": packed, "other": table + 1})
        look_up = getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets")
        assert (look_up(ours["embedding"], ids, offsets) - exact).norm() < error * exact.norm()


def loaded_by_transformers(folder: Path) -> Tensors:
    # It asks for accelerate, which it then does not use to dequantise on a CPU.
    with (
        mock.patch.object(quantizer_finegrained_fp8, "is_accelerate_available", lambda: True),
        mock.patch.object(torch.cuda, "is_available", lambda: False),
    ):
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
    assert not any(report.values()), report
    return dict(model.state_dict())


def transformers_reads_ours(folder: Path) -> None:
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128, "vocab_size": 50}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(
        **sizes, **counts, num_experts=2, num_experts_per_tok=1, tie_word_embeddings=True
    )
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder / "model")
    run("quantize", folder / "model", folder / "model-fp8")
    plain = dequantized(folder / "model-fp8", "float32")
    theirs = loaded_by_transformers(folder / "model-fp8")
    check_same(loaded_by_transformers(plain), theirs)
    for name, weight in model.state_dict().items():
        assert (theirs[name] - weight).norm() <= 0.04 * weight.norm(), name

    def config_in(name: Path) -> dict[str, dict[str, list[str]]]:
        return dict(json.loads((name / "config.json").read_text()))

    assert config_in(plain) == config_in(folder / "model")
    # On a GPU, this list decides which layers must have scales.
    listed = config_in(folder / "model-fp8")["quantization_config"]["modules_to_not_convert"]
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
            assert should_convert_module(name, listed) == (name != "lm_head"), name


def main() -> None:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    torch.manual_seed(0)
    for check in (
        we_read_every_code,
        we_write_pytorchs_codes,
        pytorch_serves_our_rows,
        transformers_reads_ours,
    ):
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))
    print("block-scaled FP8 and quantised rows agree with PyTorch and transformers")


if __name__ == "__main__":
    main()
