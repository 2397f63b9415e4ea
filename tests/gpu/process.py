"""Runs a command within its own time limit and a shared deadline."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from results import Outcome, Result

KEPT_CHARACTERS = 12_000


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._moment = time.monotonic() + seconds

    def has_passed(self) -> bool:
        return time.monotonic() >= self._moment

    def pass_now(self) -> None:
        self._moment = -math.inf


def end_group(leader: subprocess.Popen[bytes]) -> None:
    """It asks first, because Ninja's compilers are in groups that only Ninja knows."""
    grace = Deadline(3)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGTERM)
        while not grace.has_passed():
            time.sleep(0.05)
            leader.poll()
            os.killpg(leader.pid, 0)
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


def wait(process: subprocess.Popen[bytes], deadline: Deadline, limit: float) -> tuple[Outcome, str]:
    own_deadline = Deadline(limit)
    while process.poll() is None:
        if own_deadline.has_passed():
            return Outcome.FAILED, f"stopped after {limit:.0f} s"
        if deadline.has_passed():
            return Outcome.PENDING, "cut short"
        time.sleep(0.02)
    outcome = {0: Outcome.PASSED, 77: Outcome.DEFERRED}.get(process.returncode, Outcome.FAILED)
    return outcome, f"status {process.returncode}" if outcome is Outcome.FAILED else ""


def abridged(text: str) -> str:
    """The first error and the last are the ones that tell most."""
    half = KEPT_CHARACTERS // 2
    return text if len(text) <= KEPT_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def run(command: Sequence[object], deadline: Deadline, limit: float = math.inf) -> Result:
    """Nothing outlives the command: neither its processes nor its temporary files."""
    if deadline.has_passed():
        return Result(Outcome.PENDING)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "output")
        with log.open("wb") as output:
            process = subprocess.Popen(
                ["env", f"TMPDIR={scratch}", *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        outcome, note = wait(process, deadline, limit)
        seconds = time.monotonic() - began
        end_group(process)
        text = log.read_text(errors="replace").strip()
    if outcome is Outcome.DEFERRED:
        note = text.rpartition("\n")[2]
    return Result(outcome, note, seconds, abridged(text))
