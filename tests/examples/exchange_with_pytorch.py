#!/usr/bin/env python3
"""exchange_with_pytorch.py PROGRAMS: PyTorch reads our checkpoints, and we read PyTorch's."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import Shard, distribute_tensor

PROGRAMS = Path(sys.argv[1])
TRAINING = "--layers 2 --heads 3 --width 39 --seq 7 --steps 2 --sample-tokens 0 --eval-samples 1"
DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.complex64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2),
)


def run(program: str, *words: object) -> None:
    subprocess.run([PROGRAMS / program, *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def merged(folder: Path) -> dict[str, torch.Tensor]:
    run("shardlib-ckpt", "verify", folder)
    run("shardlib-ckpt", "merge", folder, folder.with_name("merged"), "--overwrite")
    return load_file(folder.with_name("merged") / "model.safetensors")


def check_same(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> None:
    def facts(tensor: torch.Tensor) -> object:
        return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist()

    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    for name, tensor in expected.items():
        assert facts(found[name]) == facts(tensor), name


def random_bits(dtype: torch.dtype) -> torch.Tensor:
    shape = (5, 7 * dtype.itemsize)
    return torch.randint(2 if dtype == torch.bool else 256, shape, dtype=torch.uint8).view(dtype)


def pytorch_reads_ours(folder: Path) -> None:
    flags = (*TRAINING.split(), "--text", __file__)
    run("train_gpt", *flags, "--ranks", 5, "--checkpoint", folder, "--export", folder / "export")
    step = folder / "step-2"
    for file in step.glob("*.safetensors"):
        load_file(file)
    dtypes = {"F32": torch.float32, "I64": torch.int64}
    listed = json.loads((step / "manifest.json").read_text())["tensors"]
    state = {n: torch.zeros(t["shape"], dtype=dtypes[t["dtype"]]) for n, t in listed.items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(step)), no_dist=True)
    weights = load_file(folder / "export" / "model.safetensors")
    check_same({name: state[name] for name in weights}, weights)
    assert state["adamw.updates"] == 2
    assert torch.equal(state["lm_head.weight"], state["transformer.wte.weight"])
    check_same(merged(step), state)


def write_shards(rank: int, folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=3)
    mesh = dist.init_device_mesh("cpu", (3,))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(i % tensor.ndim)], src_data_rank=None)
        if tensor.ndim
        else tensor
        for i, (name, tensor) in enumerate(tensors.items())
    }
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))
    dist.destroy_process_group()


def we_read_pytorchs(folder: Path) -> None:
    weights = load_file(folder / "export" / "model.safetensors")
    extras = {
        "scalar": torch.tensor(3),
        "short": torch.rand(2),
        "fp8": random_bits(torch.float8_e5m2),
    }
    for name, tensors in (("mixed", weights | extras), ("weights", weights)):
        torch.multiprocessing.start_processes(
            write_shards, (folder / name, tensors), 3, start_method="fork"
        )
        check_same(merged(folder / name), tensors)
    (folder / "weights/config.json").write_bytes((folder / "export/config.json").read_bytes())
    flags = ("--text", __file__, "--seq", 7, "--steps", 0, "--sample-tokens", 0, "--ranks", 2)
    run("train_gpt", *flags, "--init", folder / "weights", "--export", folder / "again")
    check_same(load_file(folder / "again/model.safetensors"), weights)


def every_dtype_is_kept(folder: Path) -> None:
    tensors = {str(dtype): random_bits(dtype) for dtype in DTYPES}
    folder.mkdir()
    save_file(tensors, folder / "a.safetensors")
    others = {"empty": torch.zeros(0, 8), "scalar": torch.tensor(0.5)}
    save_file(others, folder / "b.safetensors")
    check_same(merged(folder), tensors | others)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        pytorch_reads_ours(Path(scratch))
        we_read_pytorchs(Path(scratch))
        every_dtype_is_kept(Path(scratch, "dtypes"))
    print("PyTorch and shardlib read each other's files")
