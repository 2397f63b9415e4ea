"""Disturbs and resumes one training run again and again, and compares it with an unbroken one.

The seed fixes what each round does, but not where the scheduler lets a signal land.
The variables TRAINER and CKPT name train_gpt and shardlib-ckpt.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import processes
from soak_job import PATIENCE_SECONDS, Failure, Job, require, trainer_command
from soak_plan import Plan, draw
from trainer_case import contents

SAMPLES = 40
# Heaps settle slowly, and the trainer keeps each step's loss.
KIB_OF_GROWTH_A_RANK = 128
# A new thread may bring a stack and a heap, which the C library keeps for the next.
MAPPINGS_OF_GROWTH_A_RANK = 4


def run(*command: object, seconds: float = PATIENCE_SECONDS) -> None:
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True, timeout=seconds, check=False)
    require(result.returncode == 0, f"{' '.join(words)} failed: {result.stderr}")


def step_of(line: str) -> int:
    return json.loads(line)["step"]


@dataclass(frozen=True)
class Hit:
    """Where a disturbance really landed."""

    moment: str
    # An index into the job's processes, or None for all of them.
    victim: int | None = None


class Soak:
    def __init__(self, root: Path) -> None:
        self.folder = root / "disturbed"
        self.checkpoints = self.folder / "run"
        self.checkpoints.mkdir(parents=True)
        (self.folder / "tmp").mkdir()
        (root / "text").write_bytes(bytes(random.Random(1).choices(b"abcdefg \n", k=2000)))
        self.lines: set[str] = set()
        self.start_up_seconds: dict[int, float] = {}
        self.counts: dict[str, Counter[object]] = defaultdict(Counter)
        self.growth: dict[str, int] = {}

    def saved(self) -> list[int]:
        return sorted(int(path.name[5:]) for path in self.checkpoints.glob("step-*"))

    def newest(self) -> int:
        return max(self.saved(), default=0)

    def staging(self) -> set[str]:
        return {name for name in os.listdir(self.checkpoints) if ".saving-" in name}

    def hidden(self, folder: str) -> set[str]:
        return {f"{folder}/{path.name}" for path in (self.folder / folder).glob(".*")}

    def play(self, plan: Plan) -> None:
        resumed, earlier_leftovers = self.newest(), self.hidden("run") | self.hidden("export")
        with Job(self.folder, plan, resumed + 1) as job:
            hit = self.disturb(job, self.await_moment(job))
            endings = job.finish()
        self.check_endings(plan, hit, endings)
        is_clean = all(status == 0 for status, _ in endings)
        self.check_progress(job, resumed, is_clean)
        leftovers = self.hidden("run") | self.hidden("export")
        stale = leftovers if is_clean else leftovers & earlier_leftovers if job.log() else set()
        require(not stale, f"temporary folders are left: {sorted(stale)}")

        self.lines.update(job.log())
        for name in "ranks", "launch", "strategy", "view", "background":
            self.counts[name][getattr(plan, name)] += 1
        self.counts[plan.disturbance][hit.moment] += 1
        self.counts["rounds that"].update(
            {
                "saved a later step": int(self.newest() > resumed),
                "lost steps": int(self.newest() < resumed + len(job.log())),
                "left a temporary folder for the next": int(bool(leftovers - earlier_leftovers)),
                "were long": int(plan.is_long),
            }
        )

    def play_to_the_end(self, plan: Plan) -> None:
        """Goes past every step that was lost, and there both saves and exports."""
        steps = max(map(step_of, self.lines)) + 1 - self.newest()
        self.play(replace(plan, disturbance="none", steps=steps, save_every=1, is_long=False))

    def await_moment(self, job: Job) -> list[int]:
        """Returns the job's processes, which take too long to find once the moment has come."""
        plan, began = job.plan, time.monotonic()
        if plan.moment == "start-up" and plan.disturbance != "none":
            time.sleep(plan.delay * self.start_up_seconds.get(plan.ranks, 0.02))
            return job.pids()
        job.wait_for_steps(1)
        self.start_up_seconds[plan.ranks] = time.monotonic() - began
        job.note_shared_memory()
        pids = job.pids()
        if plan.is_long:
            self.watch_growth(job, pids)
        elif plan.moment == "ending" or not plan.ends_by_itself:
            job.wait_for_steps(plan.steps)
        if plan.moment == "save":
            job.wait_for("a save", self.staging)
        time.sleep(0.0001 * 500**plan.delay)  # up to 50 ms, since a save's time depends on the disk
        return pids

    def watch_growth(self, job: Job, pids: list[int]) -> None:
        samples = []
        for _ in range(SAMPLES):
            job.wait_for_steps(len(job.log()) + job.plan.steps // SAMPLES)
            time.sleep(random.random() / 100)  # or all might fall in one phase of a save
            sample = processes.usage(pids)
            if sample is None or job.has_ended():
                return  # its status will say why
            samples.append(sample)
            job.note_shared_memory()
        # The first quarter warms up. Saves come and go, so only a rise past all early ones counts.
        early, late = samples[SAMPLES // 4 : SAMPLES // 2], samples[-SAMPLES // 4 :]
        allowed = {"KiB": KIB_OF_GROWTH_A_RANK, "mappings": MAPPINGS_OF_GROWTH_A_RANK}
        for name in samples[0]:
            growth = min(sample[name] for sample in late) - max(sample[name] for sample in early)
            self.growth[name] = max(self.growth.get(name, 0), growth)
            require(
                growth <= allowed.get(name, 0) * job.plan.ranks,
                f"{name} grew by {growth}: {[sample[name] for sample in samples]}",
            )

    def disturb(self, job: Job, pids: list[int]) -> Hit:
        plan = job.plan
        if plan.disturbance == "none":
            return Hit("undisturbed")
        if not pids or job.has_ended():
            return Hit("too late")
        victim = None if plan.to_all else int(plan.victim * len(pids))
        targets = pids if victim is None else [pids[victim]]
        numbers = {"stop": plan.stop_signal, "pause": signal.SIGSTOP}
        steps, staging = len(job.log()), self.staging()
        processes.send(targets, numbers.get(plan.disturbance, signal.SIGKILL))
        staging &= self.staging()
        if plan.disturbance == "pause":
            time.sleep(plan.pause_seconds)
            processes.send(targets, signal.SIGCONT)
        if steps == 0:
            return Hit("start-up", victim)
        if staging:
            return Hit("save", victim)
        return Hit("ending" if plan.ends_by_itself and steps == plan.steps else "step", victim)

    def check_endings(self, plan: Plan, hit: Hit, endings: list[tuple[int, str]]) -> None:
        """A process dies of the signal that was sent, succeeds, or says which rank it has lost."""
        is_outside_training = hit.moment == "start-up" or plan.ends_by_itself
        fatal = None
        if plan.disturbance.startswith("kill"):
            fatal = signal.SIGKILL
        elif plan.disturbance == "stop" and is_outside_training:
            fatal = plan.stop_signal
        knows_victim = plan.launch == "variables" and hit.victim is not None
        lost = hit.victim if knows_victim and hit.moment != "start-up" else r"\d"
        for index, (status, errors) in enumerate(endings):
            if status == 0:
                # A stop that comes just as training begins is caught like a later one.
                is_right = not errors and (plan.ends_by_itself or fatal != signal.SIGKILL)
            elif status == 1:
                is_right = fatal and re.search(rf"(?m)^error: .*ranks? {lost}\b", errors)
            else:
                is_right = fatal and status == -fatal
            require(is_right, f"after {hit}, process {index} ended with {status}: {errors}")
        require(plan.ends_by_itself or hit.moment != "too late", f"the job gave up: {endings}")

    def check_progress(self, job: Job, resumed: int, is_clean: bool) -> None:
        plan, steps = job.plan, list(map(step_of, job.log()))
        reached = resumed + len(steps)
        require(steps == list(range(resumed + 1, reached + 1)), f"after {resumed} came {steps}")
        saves = [step for step in steps if step % plan.save_every == 0]
        if not is_clean:
            # The next step shows that a save is published, or in the background, the one before it.
            saves = [step for step in saves if step < reached][: -1 if plan.background else None]
        elif reached < job.last_step:
            saves += steps[-1:]  # a stop saves
        due = max(saves, default=resumed)
        require(due <= self.newest() <= reached, f"step {due} was saved, but {self.saved()} remain")
        if is_clean and saves:
            require(len(self.saved()) <= plan.keep_last, f"{self.saved()} were not pruned")
        if is_clean and plan.disturbance in ("pause", "none"):
            require(reached == job.last_step, f"it ended at step {reached} of {job.last_step}")
        for step in self.saved():
            run(os.environ["CKPT"], "verify", self.checkpoints / f"step-{step}")

    def compare_with_unbroken_run(self) -> None:
        steps, unbroken = self.newest(), self.folder.with_name("unbroken")
        unbroken.mkdir()
        command = trainer_command(unbroken, "--ranks", 1, "--steps", steps)
        run(*command, seconds=PATIENCE_SECONDS + steps / 10)
        strays = self.lines - set((unbroken / "log").read_text().splitlines())
        require(not strays, f"the logs differ from {min(strays, key=step_of, default='')} on")
        for folder in self.folder, unbroken:
            run(os.environ["CKPT"], "merge", folder / "run" / f"step-{steps}", folder / "state")
        for name in "state", "export":
            require(contents(self.folder / name) == contents(unbroken / name), f"{name} differs")

    def report(self) -> None:
        for title, counts in sorted(self.counts.items()):
            parts = (f"{name} {count}" for name, count in sorted(counts.items()))
            print(f"{title}: {', '.join(parts)}")
        print("most growth in a long round:", ", ".join(f"{n} {k}" for k, n in self.growth.items()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=500, help="500 by default")
    parser.add_argument("--seed", type=int, default=0, help="0 by default")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}. Use 1 or more.")
    processes.adopt_orphans()
    # Both unwind, which ends the job. A shell's background jobs would pass an ignored SIGINT on.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)

    long_steps = min(max(2 * options.rounds, 5 * SAMPLES), 1000)
    plans = [draw(options.seed, number, long_steps) for number in range(options.rounds)]
    root = Path(tempfile.mkdtemp(prefix="shardlib-soak-"))
    soak = Soak(root)
    try:
        for number, plan in enumerate(plans):
            doing = f"round {number}, {plan}"
            soak.play(plan)
            if number % 50 == 49:
                print(f"{number + 1} rounds, at step {soak.newest()}", flush=True)
        doing = "the last round"
        soak.play_to_the_end(plans[-1])
        doing = "the comparison"
        soak.compare_with_unbroken_run()
    except (Failure, subprocess.TimeoutExpired) as failure:
        sys.exit(f"error: {failure}\nin {doing}\nThe seed is {options.seed}. See {root}.")
    soak.report()
    print(f"{options.rounds} rounds and a last one reached step {soak.newest()} with the same bits")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
