"""Finds what the package has built: the compiled libraries and the headers."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from typing import Literal

from shardlib.errors import FileError, UsageError

# Every mpirun sets one of these, and so does srun where MPI can find its ranks.
_MPI_VARIABLES = ("PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
_NOT_BUILT = "this copy of shardlib is only its sources. Install it with pip"


def get_include() -> str:
    """The folder to give a compiler with -I, for the C++ library and for its C interface."""
    folder = _find("include")
    if folder is None:
        raise FileError(f"{_NOT_BUILT}.")
    return str(folder)


def load(placement: Literal["cpu", "cuda"]) -> ctypes.CDLL:
    """The package's library for `placement`, or else the one that SHARDLIB_C_LIBRARY names."""
    if named := os.environ.get("SHARDLIB_C_LIBRARY"):
        return _open(named, "Correct SHARDLIB_C_LIBRARY, or unset it.")
    folder = _find("lib")
    if folder is None:
        raise FileError(f"{_NOT_BUILT}, or name a built libshardlib_c.so in SHARDLIB_C_LIBRARY.")
    return _load_for_gpus(folder) if placement == "cuda" else _load_for_cpus(folder)


def _load_for_cpus(folder: Path) -> ctypes.CDLL:
    if any(name in os.environ for name in _MPI_VARIABLES):
        # One host needs no MPI, and on several the other library says that it is missing.
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(folder / "libshardlib_c_mpi.so"))
    return _open(folder / "libshardlib_c.so", "Install shardlib from its sources on this machine.")


def _load_for_gpus(folder: Path) -> ctypes.CDLL:
    library = folder / "libshardlib_c_cuda.so"
    remedy = (
        "Put nvcc 12.8 or later on PATH, install NCCL 2.27.6 or later, and install shardlib from "
        "its sources again, with `pip install -v --force-reinstall --no-cache-dir`."
    )
    if not library.exists():
        raise UsageError(f"the model is on a GPU, but shardlib was built without CUDA. {remedy}")
    return _open(library, remedy)


def _open(library: str | Path, remedy: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise FileError(f"cannot load {library}: {error}. {remedy}") from None


def _find(name: str) -> Path | None:
    """An editable install has two folders: the sources, and what was built from them."""
    paths = (Path(folder, name) for folder in sys.modules["shardlib"].__path__)
    return next(filter(Path.is_dir, paths), None)
