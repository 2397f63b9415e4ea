"""What /proc tells of this process's descendants, and the means to signal and to reap them."""

import contextlib
import ctypes
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

GONE = (FileNotFoundError, ProcessLookupError)
PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Afterwards, a descendant stays one even if its parent dies."""
    one, zero = ctypes.c_ulong(1), ctypes.c_ulong(0)
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, one, zero, zero, zero):
        raise OSError(ctypes.get_errno(), "cannot adopt orphans")


def descendants() -> list[int]:
    """Parents come before their children."""
    children = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(*GONE, PermissionError):
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(pid))
    found = children[os.getpid()]
    for pid in found:
        found.extend(children[pid])
    return found


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def all_have_ended() -> bool:
    """Reaps those that have, so their statuses must have been read."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


def usage(pids: Iterable[int]) -> dict[str, int] | None:
    """In all, or None if one has ended. The memory leaves out files, which come and go."""
    total: dict[str, int] = defaultdict(int)
    try:
        for pid in pids:
            status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
            total["KiB"] += sum(int(status[key]) for key in ("RssAnon", "RssShmem", "VmSwap"))
            total["threads"] += int(status["Threads"])
            total["descriptors"] += len(os.listdir(f"/proc/{pid}/fd"))
            total["mappings"] += Path(f"/proc/{pid}/maps").read_text().count("\n")
    except (*GONE, KeyError):  # a zombie's status has no memory
        return None
    return total


def named_shared_memory(pids: Iterable[int]) -> set[str]:
    """What they hold in /dev/shm. Other programs use that folder too, so a listing would not do."""
    names = set()
    for pid in pids:
        with contextlib.suppress(*GONE, PermissionError):
            names.update(re.findall(r" (/dev/shm/.*)", Path(f"/proc/{pid}/maps").read_text()))
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(*GONE):
                    names.add(os.readlink(link))
    return {name for name in names if name.startswith("/dev/shm/")}


def system_v_segments() -> dict[int, int]:
    """Each one's creator, by its id."""
    table = Path("/proc/sysvipc/shm")
    rows = map(str.split, table.read_text().splitlines()[1:] if table.exists() else ())
    return {int(row[1]): int(row[4]) for row in rows}
