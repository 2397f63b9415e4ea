"""The plain collectives of the job's one group."""

import ctypes
import struct
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from enum import IntEnum

import torch

from shardlib._c import Function, Handle
from shardlib.torch._connect import connect
from shardlib.torch._dlpack import Lent

_rank = Function("group_rank", Handle, POINTER(c_int))
_size = Function("group_size", Handle, POINTER(c_int))
_with_threads = Function("group_with_threads", Handle, c_int, POINTER(Handle))
_host_all_gather = Function("host_all_gather", Handle, c_char_p, c_char_p, c_size_t, c_void_p)
_broadcast = Function("broadcast", Handle, c_void_p, c_int, c_void_p)
_all_reduce = Function("all_reduce", Handle, c_void_p, c_void_p, c_int, c_void_p)


class Reduction(IntEnum):
    SUM = 0
    MAX = 1


class Ranks:
    """Every method is collective, and may be called only while all ranks are at one meeting."""

    def __init__(self, device: torch.device) -> None:
        self.handle = _with_threads.result(connect(device), torch.get_num_threads())
        self.device = torch.empty(0, device=device).device  # with its index, on a GPU
        self.rank: int = _rank.result(self.handle).value
        self.size: int = _size.result(self.handle).value

    @property
    def stream(self) -> int | None:
        """PyTorch's current stream, as c.h takes it."""
        if self.device.type == "cpu":
            return None
        return int(torch.cuda.current_stream(self.device).cuda_stream)

    def all_gather(self, own: bytes, what: str = "a note") -> list[bytes]:
        """Every rank gives as many bytes, and the same `what`."""
        if self.size == 1 or not own:
            return [own] * self.size
        room = ctypes.create_string_buffer(len(own) * self.size)
        _host_all_gather(self.handle, what.encode(), own, len(own), room)
        joined = room.raw
        return [joined[at : at + len(own)] for at in range(0, len(joined), len(own))]

    def all_gather_texts(self, own: str) -> list[str]:
        encoded = own.encode(errors="backslashreplace")
        sizes = [
            int(*struct.unpack("q", s)) for s in self.all_gather(struct.pack("q", len(encoded)))
        ]
        padded = self.all_gather(encoded.ljust(max(sizes)))
        return [text[:size].decode() for text, size in zip(padded, sizes, strict=True)]

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        """`tensor` is contiguous and on the device, and has any dtype."""
        if self.size > 1 and tensor.numel() > 0:
            _broadcast(self.handle, Lent(tensor.view(-1).view(torch.uint8)), root, self.stream)

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction = Reduction.SUM) -> None:
        if self.size > 1 and tensor.numel() > 0:
            lent = Lent(tensor)
            _all_reduce(self.handle, lent, lent, reduction, self.stream)
