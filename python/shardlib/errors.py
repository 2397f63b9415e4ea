"""What the package raises. Each message names the cause and the remedy."""

import builtins


class Error(RuntimeError):
    """The base of all the others."""


class UsageError(Error):
    """The script asks for something that cannot work."""


class ShapeError(Error):
    """Shapes or dtypes do not fit each other."""


class OutOfMemoryError(Error):
    """The host or the GPU has too little memory."""


class FileError(Error):
    """A file is missing, damaged, or cannot be written."""


class SystemCallError(Error):
    """The operating system has refused a call."""


class DeviceError(Error):
    """CUDA has reported a failure."""


class MismatchError(Error):
    """Ranks have done different things where they must do the same."""


class TimeoutError(Error, builtins.TimeoutError):
    """A wait for other ranks has passed its deadline."""


class RankError(Error):
    """Another rank has failed."""


class TransportError(Error):
    """MPI or NCCL has reported a failure."""


class NumericError(Error):
    """A number is not finite."""


# In the order of `shardlib_status`, which counts them from 1.
KINDS: tuple[type[Error], ...] = (
    UsageError,
    ShapeError,
    OutOfMemoryError,
    FileError,
    SystemCallError,
    DeviceError,
    MismatchError,
    TimeoutError,
    RankError,
    TransportError,
    NumericError,
)
