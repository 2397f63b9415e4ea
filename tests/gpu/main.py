"""Builds and runs everything that needs a GPU, and writes OUT_DIR/report.md as the results come.

Run it again to go on: it keeps each result until the programs behind it change.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

import plan
import report
from machine import find_gpus, the_double
from process import Deadline
from results import Outcome, Results, write_whole
from runner import Choice, Runner

EPILOG = """\
tests/run-gpu --fetch gathers beforehand, in .cache/, all that it would download.

exit status, for the chosen steps:
  0   all have ended, and none failed
  1   all have ended, and some failed
  75  some are pending
  77  there is no GPU
"""
NO_GPU = 77


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tests/run-gpu",
        description=__doc__,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("out", metavar="OUT_DIR", type=Path, nargs="?", help="build/gpu, or build/rehearsal")
    add("--build-only", action="store_true", help="build the chosen steps' programs, and stop")
    add(
        "--only",
        metavar="PREFIX",
        action="append",
        help="run the steps whose names start so, even those that have ended; it can be repeated",
    )
    add(
        "--deadline",
        metavar="SECONDS",
        type=positive,
        default=540,
        help="leave the rest pending after this long (540)",
    )
    add("--cases", metavar="N", type=positive, help="take only the first N cases of each suite")
    add(
        "--sharing",
        metavar="N",
        type=positive,
        default=2,
        help="run N cases of several ranks at once (2)",
    )
    add("--double", action="store_true", help="rehearse on the test double, after tests/run")
    return parser


def is_within(name: str, prefix: str) -> bool:
    """A suite that is not built yet stands for all its cases."""
    return name.startswith(prefix) or prefix.startswith(f"{name}/")


def exit_status(outcomes: set[Outcome]) -> int:
    if Outcome.PENDING in outcomes:
        return os.EX_TEMPFAIL
    return int(Outcome.FAILED in outcomes)


def main() -> int:
    parser = command_line()
    options = parser.parse_args()
    deadline = Deadline(options.deadline)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: deadline.pass_now())

    machine = the_double() if options.double else find_gpus()
    if machine is None:
        print("nvidia-smi finds no GPU here, so nothing was run.", file=sys.stderr)
        return NO_GPU
    choice = Choice(options.only or ("",), options.cases)
    results = Results(machine.folder / "results.json")
    runner = Runner(machine, plan.stages(machine, options.sharing), choice, results, deadline)
    file = (options.out or machine.folder) / "report.md"

    def write_report() -> None:
        write_whole(file, report.markdown(machine, runner.steps()))

    def is_in_scope(name: str) -> bool:
        return name.startswith("build/") or not options.build_only

    if options.only:
        results.forget(lambda name: choice.has(name) and is_in_scope(name))
    write_report()
    if options.build_only:
        runner.build_all()
    else:
        runner.run_all(write_report)
    write_report()

    steps = runner.steps()
    for prefix in options.only or ():
        if not any(step.is_chosen and is_within(step.name, prefix) for step in steps):
            parser.error(f"no step's name starts with '{prefix}'. {file} lists them.")
    chosen = [step for step in steps if step.is_chosen and is_in_scope(step.name)]
    print(f"{report.tally(chosen)}. See {file}")
    return exit_status({step.result.outcome for step in chosen})


if __name__ == "__main__":
    sys.exit(main())
