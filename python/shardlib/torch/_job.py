"""Keeps the ranks' collectives matched, although their scripts may take different paths.

A rank that skips a block, or generates fewer tokens, would leave the others waiting in a gather.
So no rank starts a collective by itself. It goes to a meeting, where each rank gives one note:

- A request, such as "gather this unit". All ranks serve the most urgent one, and meet again.
- A pause, such as "my forward has ended". It lasts until no rank has a request, or an inner pause.
- An appointment, such as "optimizer.step()". It lasts until all ranks have one, and they must be
  the same.
"""

import atexit
import contextlib
import gc
import os
import struct
import sys
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import torch

from shardlib.errors import KINDS, Error, MismatchError, TimeoutError, UsageError
from shardlib.torch._connect import own_device
from shardlib.torch._ranks import Ranks


class Server(Protocol):
    """What all ranks have registered alike, so that any of them can ask for its services."""

    number: int

    def serve(self, service: int, subject: float) -> Any: ...


class Pause(IntEnum):
    """From the innermost out. The other kinds of note are numbered around these."""

    FORWARD = 1
    GENERATE = 2
    SAVE = 3


_REQUEST, _APPOINTMENT = 0, 4


class _Note(NamedTuple):
    kind: int
    urgency: int = 0
    server: int = 0
    service: int = 0
    subject: float = 0


_NOTE_FORMAT = struct.Struct("4qd")
_LIBRARIES = ("shardlib", "torch", "transformers", "peft", "contextlib")


def digest(text: str, before: int = 0) -> int:
    return zlib.crc32(text.encode(errors="backslashreplace"), before)


def script_line() -> str:
    """Where the user's own code stands, for errors that another rank reports."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f" ({frame.f_code.co_filename}, line {line})"
    return ""


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Job(Ranks):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # How many calls of sharded modules are running.
        self.depth = 0
        # What stands for parameters until the outermost call ends, so that each has one identity.
        self.stand_ins: dict[Any, torch.Tensor] = {}
        # An optimizer's step is running, so what is computed from shards stays sharded.
        self.is_stepping = False
        # Set by `state_dict`. It writes edits of the tensors that were lent to the shards.
        self.check_loans: Callable[[Iterable[object] | None], None] | None = None
        # Set during a backward pass. It cleans up if that has ended in an exception.
        self.check_backward: Callable[[], None] | None = None
        self._servers: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()
        self._registered = 0
        atexit.register(self._leave, os.getpid())

    @property
    def is_computing(self) -> bool:
        return not self.is_stepping and (self.depth > 0 or is_in_backward())

    def settle(self, used: Iterable[object] | None = None) -> None:
        """Comes before a use of any sharded values, or only of those that are `used`."""
        if self.check_backward is not None:
            self.check_backward()
        if self.check_loans is not None and not (self.is_stepping or self.is_computing):
            self.check_loans(used)

    def register(self, server: Server) -> int:
        """Returns its number. It is served for as long as this rank keeps it."""
        self._registered += 1
        self._servers[self._registered] = server
        return self._registered

    def servers(self) -> list[Server]:
        """In the order in which they were registered."""
        return list(self._servers.values())

    def ask(self, server: Server, service: int, subject: float = 0, urgency: int = 0) -> Any:
        """Returns what the service gave. Other requests may be served first."""
        return self._attend(_Note(_REQUEST, urgency, server.number, service, subject))

    def pause(self, level: Pause) -> None:
        self._attend(_Note(level))

    def meet(self, doing: str, terms: str = "", remedy: str = "") -> None:
        """Returns on all ranks together, which may then make any collective calls.

        They must be `doing` the same, on the same `terms`, whose lines errors quote.
        """
        if not self._attend(_Note(_APPOINTMENT, subject=digest(terms, digest(doing)))):
            self._refuse(doing, terms, remedy)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """At a meeting: runs code that is not collective. If it raises on any rank, all raise."""
        failure: Exception | None = None
        try:
            yield
        except Exception as error:
            failure = error
        kind = KINDS.index(type(failure)) if type(failure) in KINDS else KINDS.index(UsageError)
        reports = self.all_gather_texts("" if failure is None else f"{kind} {failure}")
        if failure is not None:
            raise failure
        for rank, report in enumerate(reports):
            if report:
                number, _, message = report.partition(" ")
                raise KINDS[int(number)](f"on rank {rank}: {message}")

    @contextlib.contextmanager
    def apart(self, doing: str) -> Iterator[None]:
        """The same for code that may use sharded tensors. It ends at a meeting."""
        try:
            yield
        except Exception:
            self.meet(doing)
            with self.together():
                raise
        else:
            self.meet(doing)
            with self.together():
                pass

    def _attend(self, own: _Note) -> Any:
        """For an appointment, returns whether all ranks have the same."""
        packed = _NOTE_FORMAT.pack(*own)
        while True:
            distinct = set(self._exchange_notes(packed))
            notes = [_Note(*_NOTE_FORMAT.unpack(each)) for each in distinct]
            first = min(notes, key=lambda note: (note.kind, -note.urgency, note))
            if first.kind == _REQUEST:
                result = self._server(first.server).serve(first.service, first.subject)
                if own.kind == _REQUEST and own[2:] == first[2:]:
                    return result
            elif first.kind == own.kind:
                return len(notes) == 1

    def _exchange_notes(self, own: bytes) -> list[bytes]:
        try:
            return self.all_gather(own, "a meeting of the ranks")
        except TimeoutError as error:
            raise TimeoutError(
                f"{error} This rank waited{script_line()}. If the others wait in "
                "torch.distributed, have them run that line too, or wait in slt.barrier(). If they "
                "need longer, set SHARDLIB_TIMEOUT."
            ) from None

    def _server(self, number: int) -> Server:
        if (server := self._servers.get(number)) is None:
            raise MismatchError(
                "another rank uses a sharded model that this one has deleted. "
                "Keep it on every rank for as long as any needs it."
            )
        return server

    def _refuse(self, doing: str, terms: str, remedy: str) -> None:
        doings = self.all_gather_texts(doing)
        lines = self.all_gather_texts(script_line())
        for rank, other in enumerate(doings):
            if other != doings[0]:
                raise MismatchError(
                    f"rank 0 is at {doings[0]}{lines[0]}, but rank {rank} is at "
                    f"{other}{lines[rank]}. Have every rank run those lines, in one order."
                )
        all_terms = [text.splitlines() for text in self.all_gather_texts(terms)]
        for rank, others in enumerate(all_terms):
            for first, other in zip_longest(all_terms[0], others, fillvalue="nothing"):
                if first != other:
                    raise MismatchError(
                        f"ranks differ at {doing}{lines[0]}: rank 0 has {first}, "
                        f"but rank {rank} has {other}. {remedy}"
                    )

    def _leave(self, process: int) -> None:
        """Another rank may still need this one's shards, to write the model out for example."""
        if os.getpid() == process and not hasattr(sys, "last_value"):
            gc.disable()  # a model may be garbage by now, if it was a local of main()
            with contextlib.suppress(Error):  # the rank that goes on has the error too
                self.meet("the end of its script")


_job: Job | None = None


def start(device: torch.device | None = None) -> Job:
    """Collective at the first call, which chooses the device."""
    global _job
    if _job is None:
        if device is None:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device.type not in ("cpu", "cuda"):
            raise UsageError(f"shardlib cannot run on '{device}'. Use the CPU or a CUDA device.")
        _job = Job(own_device(device))
    elif device is not None and (
        device.type != _job.device.type or device.index not in (None, _job.device.index)
    ):
        raise UsageError(
            f"this rank runs on '{_job.device}', not on '{device}'. Move the model there, or start "
            f"the script with slt.init('{device}')."
        )
    return _job


def started() -> Job | None:
    return _job
