"""Builds what each stage needs, and runs those of its steps that have no result yet."""

import functools
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path

from builder import Builder
from machine import CORES, Machine
from plan import Check, Stage
from process import Deadline, run
from results import Outcome, Result, Results, digest


@dataclass(frozen=True)
class Choice:
    """The steps whose names start with one of `prefixes`, up to `cases` of each suite."""

    prefixes: Sequence[str] = ("",)
    cases: int | None = None

    def has(self, name: str) -> bool:
        return name.startswith(tuple(self.prefixes))

    def may_have_case_of(self, check: Check) -> bool:
        within = any(prefix.startswith(f"{check.name}/") for prefix in self.prefixes)
        return self.has(check.name) or (check.has_cases and within)


@dataclass(frozen=True)
class Step:
    name: str
    result: Result
    is_chosen: bool
    has_figures: bool = False
    # These are empty unless it can run.
    command: Sequence[object] = ()
    inputs: str = ""


@functools.cache
def digest_of(file: Path) -> str:
    """A program is asked for only once it is built, and then no longer changes."""
    return digest((), [file])


@functools.cache
def cases_of(program: Path) -> list[str]:
    """It is empty if the program cannot start."""
    try:
        listing = subprocess.check_output([program, "--list-test-cases"], text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    names = [line for line in listing.splitlines() if not line.startswith(("[doctest]", "==="))]
    return [f"{name} ({i})" if names.count(name) > 1 else name for i, name in enumerate(names, 1)]


class Runner:
    def __init__(
        self,
        machine: Machine,
        stages: Sequence[Stage],
        choice: Choice,
        results: Results,
        deadline: Deadline,
    ) -> None:
        self._machine = machine
        self._stages = stages
        self._checks = {check.name: check for stage in stages for check in stage.checks}
        self._choice = choice
        self._results = results
        self._deadline = deadline
        self._builder = Builder(machine, results, deadline)

    def steps(self) -> list[Step]:
        """All of them, chosen or not. A suite counts as one until it is built."""
        wanted = self._wanted_programs()
        builds = [
            Step(f"build/{program.name}", self._builder.result_of(program), program in wanted)
            for program in self._machine.programs.values()
        ]
        return builds + [step for check in self._checks.values() for step in self._steps_of(check)]

    def build_all(self) -> None:
        self._build(self._wanted_programs())

    def run_all(self, on_change: Callable[[], None]) -> None:
        for stage in self._stages:
            self._build(self._programs_for(stage.checks))
            on_change()
            self._run(stage, on_change)
        self.build_all()

    def _programs_of(self, check: Check) -> list[Path]:
        return [file for file in check.files() if file in self._machine.programs.values()]

    def _programs_for(self, checks: Sequence[Check]) -> list[Path]:
        chosen = (c for c in checks if self._choice.may_have_case_of(c) and not c.obstacle)
        return [program for check in chosen for program in self._programs_of(check)]

    def _wanted_programs(self) -> list[Path]:
        used = self._programs_for(list(self._checks.values()))
        programs = self._machine.programs.values()
        return [p for p in programs if p in used or self._choice.has(f"build/{p.name}")]

    def _build(self, needed: Sequence[Path]) -> None:
        """A program is about one compiler's work, so later ones take the cores that are left."""
        unbuilt = [
            program
            for program in self._wanted_programs()
            if self._builder.result_of(program).outcome is Outcome.PENDING
        ]
        first = [program for program in unbuilt if program in needed]
        if not first or self._deadline.has_passed():
            return
        later = [program for program in unbuilt if program not in needed]
        batch = first + later[: max(0, CORES - len(first))]
        print("building", *(program.name for program in batch), flush=True)
        self._builder.build(batch)

    def _hindrance(self, check: Check) -> Result | None:
        if check.obstacle:
            return Result(Outcome.SKIPPED, check.obstacle)
        for program in self._programs_of(check):
            match self._builder.result_of(program).outcome:
                case Outcome.PENDING:
                    return Result(Outcome.PENDING, f"{program.name} is not built yet")
                case Outcome.FAILED:
                    return Result(Outcome.FAILED, f"{program.name} could not be built")
        return None

    def _steps_of(self, check: Check) -> Iterator[Step]:
        if hindrance := self._hindrance(check):
            yield Step(check.name, hindrance, self._choice.may_have_case_of(check))
        elif check.has_cases and cases_of(self._programs_of(check)[0]):
            yield from self._cases_of(check)
        elif check.has_cases:
            failure = Result(Outcome.FAILED, "the program lists no cases. Try it by hand.")
            yield Step(check.name, failure, self._choice.may_have_case_of(check))
        else:
            yield self._step(check, check.name)

    def _cases_of(self, check: Check) -> Iterator[Step]:
        def case(of: Check, name: str, number: int) -> Step:
            return self._step(of, f"{of.name}/{name}", f"--first={number}", f"--last={number}")

        for number, name in enumerate(cases_of(self._programs_of(check)[0]), 1):
            if check.follows:
                earlier = case(self._checks[check.follows], name, number)
                if earlier.result.outcome in (Outcome.PASSED, Outcome.FAILED):
                    continue
            step = case(check, name, number)
            is_over_limit = self._choice.cases is not None and number > self._choice.cases
            yield replace(step, is_chosen=False) if is_over_limit else step

    def _step(self, check: Check, name: str, *flags: str) -> Step:
        command = (*check.command, *flags)
        inputs = digest([self._machine.description, *command, *map(digest_of, check.files())])
        result = self._results.get(name, inputs)
        return Step(name, result, self._choice.has(name), check.has_figures, command, inputs)

    def _run(self, stage: Stage, on_change: Callable[[], None]) -> None:
        steps = (step for check in stage.checks for step in self._steps_of(check))
        due = [
            s for s in steps if s.is_chosen and s.command and s.result.outcome is Outcome.PENDING
        ]
        with ThreadPoolExecutor(stage.at_once) as pool:
            running = {pool.submit(run, s.command, self._deadline, stage.limit): s for s in due}
            for future in as_completed(running):
                step, result = running[future], future.result()
                if result.seconds == 0:  # It never began.
                    continue
                self._results.put(step.name, step.inputs, result)
                print(f"{result.outcome.value}: {step.name}", flush=True)
                on_change()
