"""Forks the ranks of a job, because importing PyTorch in each would take longer than the tests."""

import atexit
import faulthandler
import os
import signal
import socket
import sys
import tempfile
import traceback
from typing import NamedTuple

# Seconds after which a test counts as hung. Its ranks then print where they stand, and end.
PATIENCE = 180


class Ending(NamedTuple):
    """How a rank has ended. A negative status is a signal."""

    status: int
    output: str


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_as_script(function):
    """Never returns. It ends as the interpreter ends a script."""
    status = 1
    try:
        atexit._clear()
        faulthandler.enable()
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(PATIENCE)
        try:
            function()
            status = 0
        except SystemExit as request:
            status = request.code or 0
        except BaseException as error:
            sys.last_value = error
            traceback.print_exc()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(status)


def fork_ranks(function, size, outputs=None):
    """Returns the ranks' process ids. The caller must not have connected."""
    port, processes = _free_port(), []
    sys.stdout.flush()
    for rank in range(size):
        if (process := os.fork()) == 0:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
            os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
            for descriptor in (1, 2) if outputs else ():
                os.dup2(outputs[rank].fileno(), descriptor)
            _run_as_script(function)
        processes.append(process)
    return processes


def run_to_the_end(function, size):
    """Lets every rank end by itself, and returns their endings."""
    outputs = [tempfile.TemporaryFile("w+") for _ in range(size)]  # noqa: SIM115
    endings = []
    for process, output in zip(fork_ranks(function, size, outputs), outputs, strict=True):
        status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
        with output:
            output.seek(0)
            endings.append(Ending(status, output.read()))
    return endings


def run_until_one_fails(function, size):
    """Returns the first rank that fails and its status, having ended the others, or else None."""
    running = {process: rank for rank, process in enumerate(fork_ranks(function, size))}
    try:
        while running:
            process, status = os.wait()
            if (rank := running.pop(process, None)) is not None and status != 0:
                return rank, os.waitstatus_to_exitcode(status)
        return None
    finally:
        for process in running:
            os.kill(process, signal.SIGKILL)
        for process in running:
            os.waitpid(process, 0)
