"""The part of shardlib's C interface that sharding.py uses, through ctypes."""

import ctypes
import os
from ctypes import c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch

FORWARD, BACKWARD = range(2)
TRAINED, FROZEN, BUFFER, AVERAGED_BUFFER = range(4)
ADAMW = 0
DTYPES = {torch.float32: 0, torch.bfloat16: 1}
STRATEGIES = {"full_shard": 0, "shard_grad_op": 1, "no_shard": 2, "hybrid_shard": 3}

InitialValues = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int64, c_int64, c_void_p)


class ShardlibError(RuntimeError):
    pass


def structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


Handle = structure(id=c_uint64)
ModelAddOptions = structure(
    init=c_int, first=c_double, second=c_double, role=c_int, reserved=c_uint64 * 8
)
FsdpOptions = structure(
    param_dtype=c_int,
    strategy=c_int,
    shard_ranks=c_int,
    limit_all_gathers=c_int,
    overwrites_gradients=c_int,
    gives_sums=c_int,
    seed=c_uint64,
    initial_values=InitialValues,
    context=c_void_p,
    reserved=c_uint64 * 16,
)
OptimizerOptions = structure(
    kind=c_int,
    decayed_ndim=c_int,
    lr=c_double,
    weight_decay=c_double,
    beta1=c_double,
    beta2=c_double,
    eps=c_double,
    momentum=c_double,
    reserved=c_uint64 * 8,
)
StepReport = structure(
    updates=c_int64, loss=c_double, grad_norm=c_double, skipped=c_int, reserved=c_uint64 * 8
)

pointer = ctypes.POINTER
ARGUMENTS: dict[str, list[Any]] = {
    "group_connect": [c_void_p, pointer(Handle)],
    "group_rank": [Handle, pointer(c_int)],
    "group_size": [Handle, pointer(c_int)],
    "barrier": [Handle, c_void_p],
    "model_create": [pointer(Handle)],
    "model_add": [Handle, c_char_p, c_int, c_void_p, pointer(ModelAddOptions), pointer(c_size_t)],
    "model_tie": [Handle, c_char_p, c_size_t],
    "model_add_unit": [Handle, c_char_p, pointer(c_size_t)],
    "fsdp_create": [Handle, Handle, pointer(FsdpOptions), pointer(Handle)],
    "fsdp_unit_of": [Handle, c_size_t, pointer(c_size_t)],
    "fsdp_acquire": [Handle, c_size_t, c_int, c_void_p],
    "fsdp_release": [Handle, c_size_t, c_void_p],
    "fsdp_begin_backward_pass": [Handle, c_float, c_void_p, c_void_p],
    "fsdp_acquire_gradients": [Handle, c_size_t, c_void_p],
    "fsdp_mark_unused": [Handle, c_size_t, c_void_p],
    "fsdp_finish_backward": [Handle, c_size_t, c_void_p],
    "fsdp_weights_to_dlpack": [Handle, c_size_t, pointer(c_void_p)],
    "fsdp_gradient_to_dlpack": [Handle, c_size_t, pointer(c_void_p)],
    "optimizer_create": [Handle, pointer(OptimizerOptions), pointer(Handle)],
    "optimizer_set_lr": [Handle, c_double, c_void_p],
    "step": [Handle, c_double, c_void_p, pointer(StepReport)],
    "state_create": [Handle, pointer(Handle)],
    "state_add_fsdp": [Handle, Handle],
    "state_add_optimizer": [Handle, Handle],
    "state_add_integer": [Handle, c_char_p, pointer(c_int64)],
    **{name: [Handle, c_char_p, c_void_p] for name in ("save", "load", "export_weights")},
    **{f"{kind}_destroy": [Handle] for kind in ("group", "model", "fsdp", "optimizer", "state")},
}

built = Path(__file__).resolve().parents[2] / "build" / "examples" / "libshardlib_c.so"
try:
    library = ctypes.CDLL(os.environ.get("SHARDLIB_C_LIBRARY", str(built)))
except OSError as error:
    raise ImportError(
        f"{error}. Build the target shardlib_c, or name the library in SHARDLIB_C_LIBRARY."
    ) from None
library.shardlib_last_error.restype = c_char_p
for name, types in ARGUMENTS.items():
    library.__getattr__(f"shardlib_{name}").argtypes = types

new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def call(function: str, *arguments: Any) -> None:
    if getattr(library, f"shardlib_{function}")(*arguments) != 0:
        raise ShardlibError(library.shardlib_last_error().decode(errors="replace"))


def result_of(function: str, *arguments: Any) -> Any:
    """Calls a function whose last argument is its result."""
    result = ARGUMENTS[function][-1]._type_()
    call(function, *arguments, result)
    return result


def borrow(function: str, *arguments: Any) -> torch.Tensor:
    """The same for a DLPack tensor. PyTorch calls its deleter."""
    return torch.from_dlpack(new_capsule(result_of(function, *arguments), b"dltensor", None))
