"""One start of the trainer in the soak, from its launch until its last process has gone."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import processes
from soak_plan import Plan
from trainer_case import BATCHES, MODEL, TRAINER, free_port

# Far less than the trainer's own timeout, so that a rank which only ends by that has hung.
PATIENCE_SECONDS = 60
# Ranks that were started apart learn only from their timeout that one never came.
ARRIVAL_SECONDS = 2
ENDLESS = 10**9
TRAINING = (
    *(*MODEL, "--layers", 2, *BATCHES, "--global-batch", 17, "--sample-tokens", 4),
    *("--dropout", 0.1, "--param-dtype", "bfloat16", "--ema", 0.9),
)


class Failure(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failure(complaint)


def wait_for(what: str, condition: Callable[[], object], seconds: float = PATIENCE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, f"waited {seconds} s for {what}")
        time.sleep(0.001)


def trainer_command(folder: Path, *flags: object) -> list[str]:
    """It reads the text beside `folder`, and writes only in `folder`."""
    files = ("--text", folder.parent / "text", "--log", folder / "log")
    outputs = ("--export", folder / "export", "--checkpoint", folder / "run", "--resume")
    return [TRAINER, *map(str, (*TRAINING, *files, *outputs, *flags))]


class Job:
    """Its working folder is also its TMPDIR. Leaving a `with` block kills whatever still runs."""

    def __init__(self, folder: Path, plan: Plan, first_step: int) -> None:
        self.folder = folder
        self.plan = plan
        self.last_step = first_step + plan.steps - 1 if plan.ends_by_itself else ENDLESS
        self.started: list[subprocess.Popen[bytes]] = []
        self.seen: set[int] = set()
        self.shared_memory: set[str] = set()

    def __enter__(self) -> "Job":
        plan = self.plan
        (self.folder / "log").write_text("")
        flags = ["--steps", self.last_step, "--strategy", plan.strategy, "--view", plan.view]
        flags += ["--save-every", plan.save_every, "--keep-last", plan.keep_last]
        flags += ["--background-save"] * plan.background
        if plan.launch != "variables":
            self.start(*flags, "--ranks", plan.ranks, "--transport", plan.launch)
            return self
        if plan.moment == "start-up" and plan.disturbance not in ("pause", "none"):
            flags += ["--timeout", ARRIVAL_SECONDS]
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for rank in range(plan.ranks):
            self.start(*flags, RANK=rank, WORLD_SIZE=plan.ranks, **meeting)
        return self

    def __exit__(self, *_: object) -> None:
        while not (self.has_ended() and processes.all_have_ended()):
            processes.send(processes.descendants(), signal.SIGKILL)
            time.sleep(0.01)

    def start(self, *flags: object, **variables: object) -> None:
        variables["TMPDIR"] = self.folder / "tmp"
        with (self.folder / f"errors-{len(self.started)}").open("w") as errors:
            process = subprocess.Popen(
                trainer_command(self.folder, *flags),
                env=os.environ | {name: str(value) for name, value in variables.items()},
                cwd=self.folder / "tmp",
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
        self.started.append(process)
        self.seen.add(process.pid)

    def pids(self) -> list[int]:
        """Under launcher variables, they are in the order of the ranks."""
        own = [process.pid for process in self.started if process.returncode is None]
        pids = own + [pid for pid in processes.descendants() if pid not in own]
        self.seen.update(pids)
        return pids

    def note_shared_memory(self) -> None:
        for path in map(Path, processes.named_shared_memory(self.pids())):
            if not path.is_relative_to(self.folder.parent):  # which may itself be in /dev/shm
                self.shared_memory.add(str(path))

    def log(self) -> list[str]:
        """Only whole lines."""
        return (self.folder / "log").read_text().split("\n")[:-1]

    def has_ended(self) -> bool:
        return None not in [process.poll() for process in self.started]

    def wait_for(self, what: str, condition: Callable[[], object]) -> None:
        """Returns also if the job ends, which its statuses must then justify."""
        wait_for(what, lambda: condition() or self.has_ended())

    def wait_for_steps(self, count: int) -> None:
        self.wait_for(f"{count} steps", lambda: len(self.log()) >= count)

    def finish(self) -> list[tuple[int, str]]:
        """The status and the error output of each process that was started."""
        wait_for("the job to end", self.has_ended)
        wait_for("a process that outlived the job", processes.all_have_ended, seconds=20)
        left = [name for name in self.shared_memory if os.path.exists(name)]
        left += [f"id {n}" for n, pid in processes.system_v_segments().items() if pid in self.seen]
        require(not left, f"shared memory is left: {left}")
        left = os.listdir(self.folder / "tmp")
        require(not left, f"TMPDIR holds {left}")
        return [
            (process.returncode, (self.folder / f"errors-{index}").read_text())
            for index, process in enumerate(self.started)
        ]
