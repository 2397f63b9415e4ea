"""The C program, which $TRAINER names."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path


def train(folder, ranks):
    command = [os.environ["TRAINER"], folder, str(ranks)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


class TrainC(unittest.TestCase):
    def test_it_learns_the_same_on_any_ranks_and_resumes_on_others(self):
        with tempfile.TemporaryDirectory() as root:
            alone = [train(Path(root, "a"), 1).stdout for _ in range(2)]
            self.assertEqual([train(Path(root, "b"), ranks).stdout for ranks in (4, 3)], alone)
        self.assertEqual(alone[1].split()[-3], "200")
        self.assertLess(float(alone[1].split()[-1]), 1e-4)

    def test_an_error_has_its_message(self):
        done = train("unused", 0)
        self.assertEqual(done.returncode, 1)
        self.assertIn("cannot launch 0 ranks", done.stderr)
