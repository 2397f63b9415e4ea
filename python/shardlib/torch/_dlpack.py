"""Passes tensors between PyTorch and c.h without copying them."""

import ctypes
from ctypes import c_char_p, c_void_p, py_object

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

# The numbers of `shardlib_dtype`.
DTYPES = {
    getattr(torch, name): number
    for number, name in enumerate(
        ("float32", "bfloat16", "float16", "float64", "int8", "uint8", "int16", "uint16")  # noqa: RUF005
        + ("int32", "uint32", "int64", "uint64", "bool")
    )
}

_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def borrowed(managed: c_void_p) -> torch.Tensor:
    """The tensor of a `DLManagedTensor*`. PyTorch calls its deleter."""
    with torch.inference_mode(False):  # it outlasts the mode that happens to be on
        return from_dlpack(_new_capsule(managed, _CAPSULE_NAME, None))


class Lent:
    """An argument for a `DLTensor const*`, which is declared as `c_void_p`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._capsule = to_dlpack(tensor)
        self._as_parameter_ = _capsule_pointer(self._capsule, _CAPSULE_NAME)
