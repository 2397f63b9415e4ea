"""Calls into c.h through ctypes. Each module declares the functions that it uses."""

import ctypes
import weakref
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint64, c_void_p
from typing import Any, Literal

from shardlib import _library
from shardlib.errors import KINDS

_loaded: ctypes.CDLL | None = None


def use(placement: Literal["cpu", "cuda"]) -> None:
    """Chooses the library that all functions call. A process has one."""
    global _loaded
    _loaded = _library.load(placement)
    _loaded.shardlib_last_error.restype = c_char_p


def structure(c_name: str, /, **fields: Any) -> Any:
    """The struct shardlib_`c_name`. Its fields start as zeros."""
    return type(f"shardlib_{c_name}", (ctypes.Structure,), {"_fields_": list(fields.items())})


class Handle(ctypes.Structure):
    """Any of the handles, which all have one shape."""

    _fields_ = (("id", c_uint64),)


class Function:
    """The function shardlib_`name`, which raises its errors."""

    def __init__(self, name: str, *argument_types: Any) -> None:
        self.name = f"shardlib_{name}"
        self.argument_types = argument_types
        self._bound: Any = None

    def __call__(self, *arguments: Any) -> None:
        assert _loaded is not None, "no placement has been chosen"
        if self._bound is None:
            self._bound = ctypes.CFUNCTYPE(c_int, *self.argument_types)((self.name, _loaded))
        if status := self._bound(*arguments):
            raise KINDS[status - 1](_loaded.shardlib_last_error().decode(errors="replace"))

    def result(self, *arguments: Any) -> Any:
        """Calls a function whose last argument is its result."""
        result = self.argument_types[-1]._type_()
        self(*arguments, result)
        return result


def destroy_with(owner: object, destroy: Function, handle: Handle) -> None:
    """Not at exit, when another rank may still need it."""
    finalizer: Any = weakref.finalize(owner, destroy, handle)
    finalizer.atexit = False


Shard = structure(
    "shard",
    name=c_char_p,
    shape=POINTER(c_int64),
    offsets=POINTER(c_int64),
    sizes=POINTER(c_int64),
    first=c_int64,
    count=c_int64,
    data=c_void_p,
    ndim=c_int,
    dtype=c_int,
    on_device=c_int,
    primary=c_int,
    reserved=c_uint64 * 4,
)
