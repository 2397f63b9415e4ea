"""Sharded tensors and fully sharded training. `shardlib.torch` shards a PyTorch model."""

from importlib import metadata as _metadata

from shardlib._library import get_include
from shardlib.errors import (
    DeviceError,
    Error,
    FileError,
    MismatchError,
    NumericError,
    OutOfMemoryError,
    RankError,
    ShapeError,
    SystemCallError,
    TimeoutError,
    TransportError,
    UsageError,
)

try:
    __version__ = _metadata.version("shardlib")
except _metadata.PackageNotFoundError:
    __version__ = "0+uninstalled"

__all__ = [
    "DeviceError",
    "Error",
    "FileError",
    "MismatchError",
    "NumericError",
    "OutOfMemoryError",
    "RankError",
    "ShapeError",
    "SystemCallError",
    "TimeoutError",
    "TransportError",
    "UsageError",
    "__version__",
    "get_include",
]
