"""Shards an ordinary PyTorch model: `import shardlib.torch as slt; slt.fully_shard(model)`."""

from shardlib.errors import Error, FileError, MismatchError, UsageError
from shardlib.torch import _dispatch  # noqa: F401  It gives sharded tensors their operations.
from shardlib.torch._adamw import AdamW
from shardlib.torch._drift import per_rank
from shardlib.torch._load import Loaded, load
from shardlib.torch._save import save
from shardlib.torch._shard import fully_shard
from shardlib.torch._world import barrier, init, mean, rank, world_size

__all__ = [
    "AdamW",
    "Error",
    "FileError",
    "Loaded",
    "MismatchError",
    "UsageError",
    "barrier",
    "fully_shard",
    "init",
    "load",
    "mean",
    "per_rank",
    "rank",
    "save",
    "world_size",
]
