#!/usr/bin/env python3
"""read_pytorch_files.py BUILD: we read what torch.save, transformers and PyTorch's distributed
checkpoints write, or refuse it for the right cause."""

import argparse
import collections
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from exchange_with_pytorch import DTYPES, check_same, random_bits
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

CKPT = Path(sys.argv[1], "examples/shardlib-ckpt").resolve()
RELOAD = Path(sys.argv[1], "tests/examples/reload").resolve()
Tensors = dict[str, torch.Tensor]


def run(*command: object, status: int = 0) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == status, (words, done.stdout[-999:], done.stderr)
    return done.stdout + done.stderr


def as_bytes(tensors: Tensors) -> Tensors:
    """A load gives some dtypes as their bits."""
    return {name: tensor.flatten().view(torch.uint8) for name, tensor in tensors.items()}


def check_read(path: object, tensors: Tensors, values: dict[str, str] | None = None) -> str:
    """Tries each way to read, and returns what `inspect` prints."""
    plain = torch.contiguous_format
    tensors = {name: t.detach().clone(memory_format=plain) for name, t in tensors.items()}
    run(CKPT, "verify", path)
    with tempfile.TemporaryDirectory() as out:
        run(CKPT, "merge", path, out, "--keep-values")
        check_same(load_file(f"{out}/model.safetensors"), tensors)
        with safe_open(f"{out}/model.safetensors", "pt") as merged:
            assert merged.metadata() == {"format": "pt"} | (values or {}), merged.metadata()
        run(RELOAD, path, f"{out}/loaded", 3)
        check_same(as_bytes(load_file(f"{out}/loaded/model.safetensors")), as_bytes(tensors))
    return run(CKPT, "inspect", path)


def check_refused(path: object, cause: str) -> None:
    for command in (CKPT, "verify", path), (RELOAD, path, "never", 2, "verify_first"):
        message = run(*command, status=1)
        assert cause in message and str(path) in message, message
    assert not Path("never").exists()


def saved(content: object, **options: Any) -> str:
    torch.save(content, "saved.pt", **options)
    return "saved.pt"


def every_dtype_and_layout() -> None:
    dtypes = (*DTYPES, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    tensors = {str(dtype): random_bits(dtype)[1:, 2:] for dtype in dtypes}
    base = torch.rand(5, 7, 11)
    noted = torch.rand(3)
    noted.note = "a tensor with attributes is rebuilt by another function"
    tensors |= {
        "base": base,
        "tied": base,
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1::2, 3:, ::3],
        "one element": base[2, 3, 4],
        "overlapping": base.flatten().unfold(0, 9, 2),
        "expanded": base[0, :, :1].expand(3, 7, 5),
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "large, transposed": torch.rand(301, 257).t(),
        "parameter": nn.Parameter(torch.rand(3, 2).bfloat16().t()),
        "noted": noted,
        "empty": torch.zeros(0, 8),
        "empty view": base[5:],
    }
    pairs = {str(d): random_bits(d).t()[1:] for d in (torch.complex128, torch.complex32)}
    as_reals = {name: torch.view_as_real(tensor) for name, tensor in pairs.items()}
    for protocol in 2, 5:
        check_read(saved(tensors | pairs, pickle_protocol=protocol), tensors | as_reals)
    check_read(saved(base), {"data": base})


def nesting_and_other_objects() -> None:
    a, b = torch.rand(3), torch.rand(2, 2)
    module = nn.BatchNorm1d(3)
    shared = [0.9, -0.0]
    content = {
        "model": module.state_dict(),
        "list": [a, (b, {7: a, -1: "ünï\n"})],
        "by default": collections.defaultdict(list, {"x": shared, "y": shared}),
        "numbers": (True, 255, 65535, -3, -(2**40), 2**64 - 1, 1e-8, torch.Size([4])),
        "nothing": {},
        "args": argparse.Namespace(lr=1),
        "array": numpy.arange(3),
        "others": [None, torch.float16, 2**70, {(1, 2): 3}],
        "opaque": [{1}, b"bytes", "\ud800"],
    }
    tensors = {f"model.{name}": tensor for name, tensor in module.state_dict().items()}
    tensors |= {"list.0": a, "list.1.0": b, "list.1.1.7": a}
    numbers = ["true", "255", "65535", "-3", str(-(2**40)), str(2**64 - 1), "1e-08"]
    values = {f"numbers.{i}": text for i, text in enumerate(numbers)}
    values |= {f"by default.{k}.{i}": text for k in "xy" for i, text in enumerate(["0.9", "-0"])}
    values |= {"numbers.7.0": "4", "list.1.1.-1": "ünï\n"}
    for protocol in 2, 3, 4, 5:
        listed = check_read(saved(content, pickle_protocol=protocol), tensors, values)
        assert "args: passed over (argparse.Namespace)" in listed, listed
        assert listed.count(": passed over") == 9, listed
    assert "log: passed over (a list of" in run(CKPT, "inspect", saved({"log": [0.5] * 70_000}))
    assert "array: passed over (numpy." in run(CKPT, "merge", saved(content), "merged")


def numpy_scalars() -> None:
    limits = [numpy.iinfo(kind + size) for kind in "iu" for size in "1248"]
    integers = [each.dtype.type(end) for each in limits for end in (each.min, each.max)]
    floats = [kind(-0.1) for kind in (numpy.float16, numpy.float32, numpy.float64)]
    texts = [str(number.item()) for number in integers + floats] + ["true", "false"]
    values = {f"n.{i}": text for i, text in enumerate(texts)}
    numbers = [*integers, *floats, numpy.True_, numpy.False_]
    content = {"w": torch.ones(2), "n": numbers, "complex": numpy.complex64(1)}
    for protocol in 2, 5:
        listed = check_read(saved(content, pickle_protocol=protocol), {"w": torch.ones(2)}, values)
        assert "complex: passed over" in listed, listed


def objects_with_tensors() -> None:
    module = nn.Linear(2, 2)
    noted: Any = collections.OrderedDict(step=1)
    noted.scale = torch.ones(1)
    side = {
        "loss": nn.CrossEntropyLoss(torch.ones(3)),
        "args": argparse.Namespace(weights=[module.bias]),
        "generator": torch.Generator(),
        "losses": collections.deque([torch.tensor(1.0)]),
        "scheduler": torch.optim.lr_scheduler.StepLR(torch.optim.AdamW(module.parameters()), 2),
        "averages": {0.999: module.state_dict()},
        "noted": noted,
    }
    path = saved({"w": module.weight, "side": side})
    listed = run(CKPT, "inspect", path)
    assert listed.count("with tensors inside") == len(side), listed
    assert "side.noted.step = 1" in listed, listed
    assert "unexpected 'side.args'" in run(RELOAD, path, "never", 2, status=1)
    assert "--drop" in run(CKPT, "merge", path, "never", "--drop", "side.a*", status=1)
    run(CKPT, "merge", path, "merged", "--drop", "side.*")
    check_same(load_file("merged/model.safetensors"), {"w": module.weight.detach()})


def nothing_is_called() -> None:
    class MakesAFolder:
        def __reduce__(self) -> tuple[Any, ...]:
            return os.mkdir, ("called",)

    listed = check_read(saved({"w": torch.ones(2), "trap": MakesAFolder()}), {"w": torch.ones(2)})
    assert "mkdir" in listed and not Path("called").exists()


def repacked(edit: Callable[[str, bytes], bytes], method: int = zipfile.ZIP_STORED) -> str:
    with zipfile.ZipFile(saved([torch.ones(9)])) as old, zipfile.ZipFile("new.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)), method)
    return "new.pt"


def refusals() -> None:
    one = torch.ones(2, 2)
    cycle: list[object] = []
    cycle.append(cycle)
    bomb: object = 1
    for _ in range(60):
        bomb = [bomb, bomb]
    for cause, content in {
        "to_dense()": one.to_sparse(),
        "dequantize()": torch.quantize_per_tensor(one, 1.0, 0, torch.qint8),
        "meta device": nn.Parameter(one.to("meta")),
        "resolve_conj()": one.cfloat().conj(),
        "resolve_neg()": one.cfloat().conj().imag,
        "unknown dtype 'bits8'": one.byte().view(torch.bits8),
        "limit of 8 dimensions": torch.ones([1] * 9),
        "both called 'w.a.b'": {"a.b": one, "a": {"b": 1}},
        "holds itself": cycle,
        "expands to names and values past the limit": bomb,
        "times the file's size": torch.ones(1).expand(2**40),
    }.items():
        check_refused(saved({"w": content}), cause)
    check_refused(saved(nn.Linear(2, 2)), "(torch.nn.modules.linear.Linear) with tensors inside")
    check_refused(saved(one, _use_new_zipfile_serialization=False), "before PyTorch 1.6")
    torch.jit.save(torch.jit.trace(nn.Linear(2, 2), one), "script.pt")
    check_refused("script.pt", "TorchScript")
    check_read(repacked(lambda _, data: data), {"0": torch.ones(9)})
    check_refused(repacked(lambda _, data: data, zipfile.ZIP_DEFLATED), "compressed")
    check_refused(repacked(lambda _, data: data.replace(b"little", b"big")), "little-endian")
    check_refused(repacked(lambda n, data: data[:-1] if "data/" in n else data), "past the end")


def flip_a_bit(path: Path, near: torch.Tensor) -> None:
    content = bytearray(path.read_bytes())
    content[content.index(near.numpy().tobytes())] ^= 1
    path.write_bytes(content)


def damage() -> None:
    small, large = torch.rand(9), torch.rand(300_000)
    for target in small, large[-9:]:
        flip_a_bit(Path(saved({"small": small, "large": large})), target)
        check_refused("saved.pt", "CRC")
        assert "CRC" in run(CKPT, "merge", "saved.pt", "never", status=1)
        assert "CRC" in run(RELOAD, "saved.pt", "never", 3, status=1)
        shutil.rmtree("never", ignore_errors=True)
    os.truncate("saved.pt", 500_000)
    check_refused("saved.pt", "cut short")
    torch.serialization.set_crc32_options(False)
    check_read(saved({"small": small}), {"small": small})
    torch.serialization.set_crc32_options(True)


def zip64() -> None:
    """Over 65,535 entries. Unused storages are far quicker to write than as many tensors."""
    last = torch.rand(5)
    with zipfile.ZipFile(saved({"last": last})) as old:
        records = {name.split("/", 1)[1]: old.read(name) for name in old.namelist()}
    writer = torch._C.PyTorchFileWriter("many.pt")
    for name, data in ({f"data/unused{i}": b"x" for i in range(66_000)} | records).items():
        if name not in ("version", ".data/serialization_id"):  # the writer adds these
            writer.write_record(name, data, len(data))
    writer.write_end_of_file()
    assert torch.equal(torch.load("many.pt")["last"], last)
    run(CKPT, "merge", "many.pt", "many")
    check_same(load_file("many/model.safetensors"), {"last": last})


def past_4_gib() -> None:
    """Sizes and offsets then need Zip64's fields. The file is a hole, but for what is tested."""
    large, after = torch.empty(2**32 + 9, dtype=torch.uint8), torch.rand(5)
    with torch.serialization.skip_data():
        saved({"large": large, "end": large[-3:], "after": after})
    offset_of = torch._C.PyTorchFileReader("saved.pt").get_record_offset
    with open("saved.pt", "r+b") as file:
        os.pwrite(file.fileno(), b"\1\2\3", offset_of("data/0") + len(large) - 3)
        os.pwrite(file.fileno(), after.numpy().tobytes(), offset_of("data/1"))
    run(CKPT, "merge", "saved.pt", "merged", "--drop", "large")
    expected = {"end": torch.tensor([1, 2, 3], dtype=torch.uint8), "after": after}
    check_same(load_file("merged/model.safetensors"), expected)


def model_folders() -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 31, "n_positions": 7, "n_embd": 6, "n_layer": 2, "n_head": 3}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    weights = model.state_dict()
    # transformers 5 writes only safetensors, so its own reading vouches for these two folders.
    for folder in "one", "parts":
        model.config.save_pretrained(folder)
    torch.save(weights, "one/pytorch_model.bin")
    files = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(weights)}
    for file in {*files.values()}:
        torch.save({n: t for n, t in weights.items() if files[n] == file}, f"parts/{file}")
    index = Path("parts/pytorch_model.bin.index.json")
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    for folder in "one", "parts":
        check_read(folder, GPT2LMHeadModel.from_pretrained(folder).state_dict())
    run(CKPT, "merge", "parts", "converted")
    check_same(GPT2LMHeadModel.from_pretrained("converted").state_dict(), weights)
    index.unlink()
    check_read("parts", weights)
    Path("parts/pytorch_model-00002-of-00002.bin").unlink()
    check_refused("parts", "00002-of-00002.bin' is missing")
    model.half().save_pretrained("one")
    assert " F16 " in run(CKPT, "inspect", "one")


def save_from_meshes(rank: int) -> None:
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=4)
    torch.manual_seed(0)
    line = dist.init_device_mesh("cpu", (4,))
    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    state: dict[str, Any] = {}
    for name, mesh in {"fsdp": line, "hsdp": grid, "tp": grid["data"]}.items():
        model = nn.Sequential(nn.Linear(7, 12), nn.Linear(12, 3))  # 3 rows leave a rank none
        if name == "tp":
            plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
            parallelize_module(model, grid["tensor"], plan)
        fully_shard(model, mesh=mesh)
        state |= {f"{name}.{key}": tensor for key, tensor in model.state_dict().items()}
    state |= {"scalar": torch.tensor(3), "empty": torch.zeros(0, 2), "turned": torch.rand(3, 5).t()}
    whole = {k: t.full_tensor() if isinstance(t, DTensor) else t for k, t in state.items()}
    for name, (tensor, placements) in {
        "blocks": (torch.rand(5, 3, 7).bfloat16(), [Shard(2), Shard(0)]),
        "columns": (random_bits(torch.float8_e4m3fn), [Replicate(), Shard(1)]),
    }.items():
        state[name] = distribute_tensor(tensor, grid, placements, src_data_rank=None)
        whole[name] = tensor
    others = {"step": 7, "pair": (0.5, whole["scalar"]), "args": argparse.Namespace()}
    writer = dcp.FileSystemWriter("meshes", thread_count=2)
    dcp.save(state | {"run": others}, storage_writer=writer)
    torch.save(whole, f"whole-{rank}.pt")
    torch.save(state, f"part-{rank}.pt")
    dist.destroy_process_group()


def distributed_checkpoints() -> None:
    torch.multiprocessing.start_processes(save_from_meshes, (), 4, start_method="fork")
    whole = torch.load("whole-0.pt")
    values = {"run.step": "7", "run.pair.0": "0.5"}
    listed = check_read("meshes", whole | {"run.pair.1": whole["scalar"]}, values)
    assert "run.args: passed over" in listed
    check_refused("part-0.pt", "torch.distributed.checkpoint")
    check_refused("meshes/__0_0.distcp", "Give its folder")


def damaged_checkpoints() -> None:
    weight = torch.rand(4, 3)
    file = Path("dcp/__0_0.distcp")

    def save(**options: Any) -> None:
        shutil.rmtree("dcp", ignore_errors=True)
        writer = dcp.FileSystemWriter("dcp", **options)
        dcp.save({"w": weight, "v": weight[0]}, storage_writer=writer, no_dist=True)

    def edited(part: Callable[[Any], object], **fields: object) -> str:
        save()
        metadata = dcp.FileSystemReader("dcp").read_metadata()
        vars(part(metadata)).update(fields)
        Path("dcp/.metadata").write_bytes(pickle.dumps(metadata))
        return "dcp"

    def place(metadata: Any) -> object:
        return next(info for index, info in metadata.storage_data.items() if index.fqn == "w")

    def entry(metadata: Any) -> Any:
        return metadata.state_dict_metadata["w"]

    check_refused(edited(place, relative_path="../dcp/__0_0.distcp"), "inside the folder")
    check_refused(edited(place, transform_descriptors=["stream.zstd/1"]), "'stream.zstd/1'")
    check_refused(edited(lambda metadata: metadata, version="2.0.0"), "version '2.0.0'")
    check_refused(edited(entry, size=torch.Size([5, 3])), "lack some elements")
    check_refused(edited(lambda m: entry(m).properties, dtype=torch.int32), "is not the I32")
    save(serialization_format=SerializationFormat.SAFETENSORS)
    check_refused("dcp", "serialization_format")
    save()
    flip_a_bit(file, weight[3])
    check_refused("dcp", "CRC")
    os.truncate(file, file.stat().st_size - 1)
    check_refused("dcp", "cut short")
    file.unlink()
    check_refused("dcp", "No such file")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # about the old and the experimental, which are what is tested
    for check in (
        distributed_checkpoints,
        damaged_checkpoints,
        every_dtype_and_layout,
        nesting_and_other_objects,
        numpy_scalars,
        objects_with_tensors,
        nothing_is_called,
        refusals,
        damage,
        zip64,
        past_4_gib,
        model_folders,
    ):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            check()
            os.chdir("/")
        print("ok:", check.__name__.replace("_", " "))
