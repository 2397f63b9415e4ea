"""Finds the other ranks: those of torch.distributed if it has begun, and else the launcher's."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from ctypes import POINTER, c_int, c_int64, c_uint64, c_void_p

import torch
import torch.distributed as dist

from shardlib import _c
from shardlib.errors import UsageError

# Launchers nest, so the innermost comes first.
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)
_GroupOptions = _c.structure(
    "group_options",
    timeout_ms=c_int64,
    check_calls=c_int,
    allocator=c_void_p * 3,
    zero_copy=c_int64,
    has_device=c_int,
    device=c_int,
    blocking=c_int64,
    reserved=c_uint64 * 5,
)
_group_connect = _c.Function("group_connect", POINTER(_GroupOptions), POINTER(_c.Handle))
_group_size = _c.Function("group_size", _c.Handle, POINTER(c_int))


def own_device(device: torch.device) -> torch.device:
    """Gives a plain "cuda" this rank's GPU, and makes that PyTorch's current one.

    It is the one that the script has made current, or else that of the local rank.
    """
    if device.type != "cuda" or device.index is not None:
        return device
    if torch.cuda.current_device() == 0:
        torch.cuda.set_device(_local_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def connect(device: torch.device) -> _c.Handle:
    """Collective. On CUDA, the group is on `device`."""
    options = _GroupOptions(timeout_ms=_timeout_ms())
    _c.use("cuda" if device.type == "cuda" else "cpu")
    if device.type == "cuda":
        options.has_device = True
        options.device = own_device(device).index
    try:
        with _variables(_from_torch_distributed()):
            group: _c.Handle = _group_connect.result(options)
    except UsageError as error:
        # The library's remedy is worded for CMake.
        remedy = "Install shardlib from its sources on a machine that has MPI"
        if device.type == "cuda":
            remedy = "The package's CUDA library never has it: use torchrun"
        raise UsageError(str(error).replace("Link shardlib::mpi", remedy)) from None
    require_same_ranks(_group_size.result(group).value)
    return group


def require_same_ranks(size: int) -> None:
    """Refuses a job that torch.distributed counts otherwise. That may begin after `connect`."""
    if _has_torch_distributed() and dist.get_world_size() != size:
        raise UsageError(
            f"torch.distributed has a world of {dist.get_world_size()}, but shardlib found one of "
            f"{size}. Start the script with torchrun, and let init_process_group read its "
            "variables. Or add this line before the first call of either, with a free port: "
            "os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), "
            'MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")'
        )


def _local_rank() -> int:
    """A rank stands for it where no launcher gives one. The library refuses malformed variables."""
    for name in _LOCAL_RANKS:
        if os.environ.get(name, "").strip().isdecimal():
            return int(os.environ[name])
    return int(dist.get_rank()) if _has_torch_distributed() else 0


def _timeout_ms() -> int:
    """Zero leaves the library's default."""
    text = os.environ.get("SHARDLIB_TIMEOUT")
    if not text:
        return 0
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 365 * 24 * 3600:
            return math.ceil(float(text) * 1000)
    raise UsageError(f"SHARDLIB_TIMEOUT is '{text}'. Set it to seconds, above 0 and up to a year.")


def _has_torch_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def _from_torch_distributed() -> dict[str, str]:
    """Its store has the port where ranks would meet, so it is described as torchrun's is."""
    if not _has_torch_distributed() or dist.get_world_size() == 1:
        return {}
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return {}
    return {
        "RANK": str(dist.get_rank()),
        "WORLD_SIZE": str(dist.get_world_size()),
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        # These may be of an outer launcher, and the library finds them out.
        "LOCAL_RANK": "",
        "LOCAL_WORLD_SIZE": "",
    }


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
