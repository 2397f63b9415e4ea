"""Runs the tests of all files in one job for each number of ranks. Start it with `run`."""

import argparse
import gc
import importlib
import mmap
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
import unittest
from pathlib import Path

import harness
import processes
import shardlib.torch as slt
import torch._dynamo  # noqa: F401  Each rank would else import it for its first optimizer.

# It installs the package, so it runs by itself.
_APART = {"install"}


def _flattened(suite):
    for member in suite:
        yield from _flattened(member) if isinstance(member, unittest.TestSuite) else [member]


def _find(names):
    files = sorted(path.stem for path in Path(__file__).parent.glob("*_test.py"))
    tests = []
    for name in names or [file for file in files if file.removesuffix("_test") not in _APART]:
        file, _, part = name.partition(":")
        module = importlib.import_module(f"{Path(file).stem.removesuffix('_test')}_test")
        suite = unittest.defaultTestLoader.loadTestsFromModule(module)
        if not (chosen := [test for test in _flattened(suite) if part in test.id()]):
            sys.exit(f"There is no test '{name}'.")
        tests += chosen
    return tests


def _cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


class _Result(unittest.TestResult):
    """One rank's. It ends at the first failure, since the other ranks may be waiting for it."""

    def __init__(self, tests, progress, is_verbose):
        super().__init__()
        self._tests, self._progress, self._is_verbose = tests, progress, is_verbose
        self._rank = int(os.environ["RANK"])

    def startTest(self, test):
        self._progress[self._rank] = self._tests.index(test)
        self._start = time.process_time()
        signal.alarm(processes.PATIENCE)

    def stopTest(self, test):
        if isinstance(test, harness.Case):
            slt.barrier()
        gc.collect()
        gc.freeze()  # what is left is mostly modules, which tests import late
        if self._is_verbose and self._rank == 0:
            print(f"{time.process_time() - self._start:6.2f} s  {test.id()}", flush=True)

    def addSkip(self, test, reason):
        if self._rank == 0:
            print(f"Skipped {test.id()}: {reason}", flush=True)

    def addError(self, test, error):
        text = "".join(traceback.format_exception(*error))
        print(f"\n{test.id()} fails on rank {self._rank}:\n{text}", flush=True)
        os._exit(1)

    addFailure = addError

    def addSubTest(self, _test, subtest, error):
        if error is not None:
            self.addError(subtest, error)


def _run(tests, size, is_verbose):
    """Returns the tests that fail. After each, a new job goes on with the next."""
    progress, failures = memoryview(mmap.mmap(-1, 8 * size)).cast("q"), []

    def run_rank():
        if isinstance(tests[0], harness.Case):
            harness.connect()
        unittest.TestSuite(tests).run(_Result(tests, progress, is_verbose))

    while tests and (failure := processes.run_until_one_fails(run_rank, size)):
        rank, status = failure
        failures.append(f"{tests[progress[rank]].id()}, with status {status} on rank {rank}")
        tests = tests[progress[rank] + 1 :]
        progress[:] = memoryview(bytes(8 * size)).cast("q")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FILE[:PART_OF_A_NAME]")
    parser.add_argument("--ranks", default="1,2,3", type=lambda text: [*map(int, text.split(","))])
    parser.add_argument("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="shardlib-python-") as scratch:
        harness.SCRATCH = Path(scratch)
        tests = _find(arguments.names)
        gc.freeze()  # so that a collection need not visit all that was imported
        shared = [test for test in tests if isinstance(test, harness.Case)]
        jobs = [
            (f"in a job of {size}", size, [test for test in shared if test.suits(size)])
            for size in arguments.ranks
            if size <= harness.MOST_RANKS
        ]
        jobs.append(("outside a job", 1, [test for test in tests if test not in shared]))
        if not any(chosen for _, _, chosen in jobs):
            sys.exit("No test runs on so many ranks.")
        failures = []
        for where, size, chosen in jobs:
            if chosen:
                start = _cpu_seconds()
                failed = _run(chosen, size, arguments.verbose)
                passed, spent = len(chosen) - len(failed), _cpu_seconds() - start
                print(f"{passed} of {len(chosen)} tests pass {where} ({spent:.0f} s of CPU).")
                failures += [f"FAILED {where}: {failure}" for failure in failed]
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
