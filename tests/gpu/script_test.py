"""Tests what a rehearsal of tests/run-gpu leaves out: building, deadlines, failures and going on.

The script runs in a copy whose programs are shell scripts, which a real CMake project "builds".
"""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from machine import ROOT

PROJECT = """\
cmake_minimum_required(VERSION 3.22)
project(stand_ins NONE)
foreach(path tests/gpu/comm_gpu_test tests/gpu/tensor_gpu_test tests/gpu/bandwidth)
  cmake_path(GET path FILENAME name)
  set(folder ${PROJECT_SOURCE_DIR}/tests)
  add_custom_target(${name} COMMAND sh ${folder}/compile.sh ${folder}/${name}.sh ${path})
endforeach()
"""
COMPILER = 'echo "build $(basename "$2")" >>"$CALLS"; sh -n "$1" && install -D "$1" "$2"'
SUITE = """\
#!/bin/sh
case $1 in
  --list-test-cases) printf '[doctest] cases\\n===\\nalone\\ntogether\\n' ;;
  --first=1) echo alone >>"$CALLS"; eval "$ALONE" ;;
  --first=2) echo together >>"$CALLS"; [ -z "$SHARDLIB_TEST_MAX_RANKS" ] || exit 77 ;;
esac
"""
COMM = ("--only=one-rank/comm", "--only=ranks/comm")


class ScriptTest(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.root = Path(scratch.name)
        shutil.copytree(ROOT / "tests/gpu", self.root / "tests/gpu")
        for name in ("tests/run-gpu", "cmake/bootstrap.sh"):
            self.write(name, (ROOT / name).read_text())
        self.write("CMakeLists.txt", PROJECT)
        self.write("tests/compile.sh", COMPILER)
        self.write("tests/comm_gpu_test.sh", SUITE)
        self.write("tests/tensor_gpu_test.sh", SUITE)
        self.write("tests/bandwidth.sh", '#!/bin/sh\necho bandwidth >>"$CALLS"; echo 3 GB/s\n')
        self.write("bin/nvidia-smi", "#!/bin/sh\necho 'A stand-in, 1.0, 9.0'\n")

    def write(self, name: str, text: str) -> None:
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_text(text)
        (self.root / name).chmod(0o755)

    def run_gpu(self, *flags: str, status: int = 0, **variables: str) -> list[str]:
        """Returns what was built and run. Each command has a new folder for its report."""
        out = Path(tempfile.mkdtemp(dir=self.root))
        (out / "calls").touch()
        settings = {
            "PATH": f"{self.root}/bin:{os.environ['PATH']}",
            "SHARDLIB_PYTHON": sys.executable,
            "CMAKE_BUILD_PARALLEL_LEVEL": "1",
            "CALLS": str(out / "calls"),
            "REPORT": str(out / "report.md"),
        }
        command = [self.root / "tests/run-gpu", out, *flags]
        environment = os.environ | settings | variables
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        self.report = (out / "report.md").read_text() if (out / "report.md").exists() else ""
        return (out / "calls").read_text().splitlines()

    def test_each_program_is_built_when_its_turn_comes(self) -> None:
        calls = self.run_gpu(*COMM, "--only=speed/bandwidth")
        one_rank = ["build comm_gpu_test", "alone", "together"]
        self.assertEqual(calls, [*one_rank, "build bandwidth", "bandwidth", "together"])
        self.assertIn("| one-rank/comm/together | deferred |", self.report)
        self.assertIn("| ranks/comm/together | passed |", self.report)
        self.assertIn("3 GB/s", self.report)

    def test_only_runs_a_step_again_and_keeps_the_others(self) -> None:
        self.assertEqual(self.run_gpu(*COMM, "--build-only"), ["build comm_gpu_test"])
        self.run_gpu(*COMM)
        self.assertEqual(self.run_gpu("--only=one-rank/comm/al"), ["alone"])
        self.assertIn("| ranks/comm/together | passed |", self.report)

    def test_a_result_is_written_at_once_and_lasts_until_its_program_changes(self) -> None:
        self.write("tests/bandwidth.sh", '#!/bin/sh\ngrep -q "comm/alone | passed" "$REPORT"\n')
        self.run_gpu(*COMM, "--only=speed/bandwidth")
        for source in (self.root / "tests").glob("*.sh"):
            source.touch()
        self.assertEqual(self.run_gpu(*COMM, "--build-only"), [])
        self.write("tests/bandwidth.sh", "#!/bin/sh\n")
        self.run_gpu(*COMM, "--only=speed/bandwidth", "--build-only")
        self.assertIn("| one-rank/comm/alone | passed |", self.report)
        self.assertIn("| speed/bandwidth | pending |", self.report)

    def test_the_deadline_leaves_steps_pending_and_the_next_command_goes_on(self) -> None:
        self.run_gpu(*COMM, "--build-only")
        self.run_gpu("--only=one-rank/comm/together")
        self.run_gpu("--only=one-rank/comm/alone", "--deadline=3", status=75, ALONE="exec sleep 60")
        self.assertRegex(self.report, r"one-rank/comm/alone \| pending .* cut short")
        # The stand-in project lacks most programs, which counts as failure.
        calls = self.run_gpu("--cases=1", status=1)
        self.assertEqual(
            calls, ["build tensor_gpu_test", "alone", "alone", "build bandwidth", "bandwidth"]
        )
        self.assertEqual(self.run_gpu(status=1), ["together"] * 3)
        self.assertEqual(self.run_gpu(status=1), [])

    def test_a_failure_ends_only_its_own_step(self) -> None:
        self.run_gpu(*COMM, status=1, ALONE="echo 2 is not 3; exit 1")
        self.assertIn("| one-rank/comm/alone | failed |", self.report)
        self.assertIn("2 is not 3", self.report)
        self.assertIn("| ranks/comm/together | passed |", self.report)

    def test_a_program_that_cannot_be_built_is_not_run_and_the_others_are(self) -> None:
        self.run_gpu(*COMM, "--build-only")
        self.write("tests/comm_gpu_test.sh", "(")
        batch = ("--only=one-rank/tensor", "--only=one-rank/fsdp")
        self.run_gpu(*COMM, *batch, status=1)
        self.assertIn("| build/fsdp_gpu_test | failed | 0 | CMake left it out |", self.report)
        self.assertIn("comm_gpu_test could not be built", self.report)
        self.assertIn("| one-rank/tensor/alone | passed |", self.report)

    def test_a_failure_to_configure_is_reported_and_not_kept(self) -> None:
        self.write(
            "CMakeLists.txt",
            f'{PROJECT}if(DEFINED ENV{{BAD}})\nmessage(FATAL_ERROR "no NCCL")\nendif()',
        )
        self.run_gpu(*COMM, status=1, BAD="1")
        self.assertIn("no NCCL", self.report)
        self.run_gpu(*COMM)

    def test_the_package_runs_on_its_cuda_library_if_pytorch_finds_a_gpu(self) -> None:
        self.write(
            "CMakeLists.txt",
            f"{PROJECT}add_custom_target(shardlib_c_cuda "
            "COMMAND install -D /bin/true examples/libshardlib_c_cuda.so)",
        )
        self.write("tests/python/nets_test.py", "")
        self.write(
            "tests/python/run",
            '#!/bin/sh\n[ -f "$SHARDLIB_C_LIBRARY" ] && echo $1 $SHARDLIB_TEST_DEVICE >>"$CALLS"',
        )
        self.write("modules/transformers.py", "")
        modules = {"PYTHONPATH": str(self.root / "modules"), "PYTHONDONTWRITEBYTECODE": "1"}
        self.write("modules/torch.py", "class cuda: is_available = lambda: False")
        self.assertEqual(self.run_gpu("--only=package", **modules), [])
        self.assertRegex(self.report, r"package/nets \| skipped .* finds no GPU")
        self.write("modules/torch.py", "class cuda: is_available = lambda: True")
        self.assertEqual(self.run_gpu("--only=package", **modules), ["nets cuda"])
        self.assertIn("| package/nets | passed |", self.report)

    def test_a_name_that_no_step_has_is_refused(self) -> None:
        self.run_gpu("--only=bandwidth", status=2)
        self.run_gpu("--only=one-rank/comm/other", status=2)

    def test_nothing_runs_without_a_gpu(self) -> None:
        self.write("bin/nvidia-smi", "#!/bin/sh\nexit 9\n")
        self.assertEqual(self.run_gpu(status=77), [])


if __name__ == "__main__":
    unittest.main()
