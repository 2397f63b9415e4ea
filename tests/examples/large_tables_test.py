"""The example of large tables, under the limits that a shell can set."""

import os
import resource
import subprocess
import tempfile
import unittest
from pathlib import Path

PROGRAM = Path(os.environ["PROGRAM"])
MIB = 1 << 20
ALLOWED = 48 * MIB
LITTLE_MEMORY = {resource.RLIMIT_DATA: ALLOWED, resource.RLIMIT_STACK: 8 * MIB}  # stacks are data
ROWS = 4 * ALLOWED // 256


class LargeTables(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(dir=PROGRAM.parent)  # the usual one may be in memory
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def start(self, name, steps, limits):
        def set_limits():
            for limit, most in limits.items():
                resource.setrlimit(limit, (most, most))

        words = list(map(str, [PROGRAM, self.folder / name, ROWS, steps]))
        return subprocess.run(
            words, capture_output=True, text=True, check=False, timeout=200, preexec_fn=set_limits
        )

    def train(self, name, steps, limits):
        done = self.start(name, steps, limits)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def test_a_table_of_four_times_the_memory_trains_and_resumes_with_the_same_bits(self):
        self.assertIn("file", self.train("file", 10, LITTLE_MEMORY))
        resumed = self.train("file", 20, LITTLE_MEMORY)
        whole = self.train("memory", 20, {})
        self.assertNotIn("file", whole)
        self.assertEqual(resumed.splitlines()[-1], whole.splitlines()[-1])
        manifests = [
            (self.folder / name / "step-20" / "manifest.json").read_text()
            for name in ("file", "memory")
        ]
        self.assertEqual(*manifests)  # they have a hash of every file

    def test_limits_on_files_and_on_addresses_are_errors(self):
        for limit, remedy in (resource.RLIMIT_FSIZE, "-f"), (resource.RLIMIT_AS, "-v"):
            done = self.start("refused", 1, LITTLE_MEMORY | {limit: 3 * ALLOWED})
            self.assertEqual(done.returncode, 1, done.stderr)
            self.assertIn(f"`ulimit {remedy}`", done.stderr)
