"""Installs the package as a user does, and uses it from outside the checkout.

Run it with a Python that has PyTorch. After `.ci/run tests`, ccache has most of its objects.
"""

import os
import re
import shutil
import site
import struct
import subprocess
import sys
import tarfile
import tempfile
import unittest
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MPIRUN = (ROOT / "tests/support/mpi/mpirun", "-np", 2)
# ccache finds the objects of build/ only under the same flags and relative paths.
AS_IN_BUILD = (
    "--config-settings=build-dir=build",
    "--config-settings=cmake.define.SHARDLIB_WARNINGS_AS_ERRORS=ON",
)
ALWAYS_THERE = {"libc", "libm", "libgcc_s", "libz"}
TRAINED = ["trained 0", "trained 1"]
COUNT_RANKS = """
import ctypes, os, shardlib._library
library = shardlib._library.load("cpu")
group, size = ctypes.c_uint64(), ctypes.c_int()
assert library.shardlib_group_connect(None, ctypes.byref(group)) == 0
assert library.shardlib_group_size(group, ctypes.byref(size)) == 0
os.write(1, f"{size.value} {os.path.basename(library._name)}\\n".encode())
"""
C_PROGRAM = """#include <shardlib/interop/c.h>
int main(void) { return shardlib_group_destroy((shardlib_group){0}) == 77; }
"""


class InstallTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.top = Path(scratch.name).resolve()
        cls.variables = {
            name: value
            for name, value in os.environ.items()
            if name not in ("PYTHONPATH", "SHARDLIB_C_LIBRARY")
        } | {
            "TMPDIR": str(cls.top),
            "CCACHE_BASEDIR": str(cls.top),
            "SHARDLIB_USE_CUDA": "OFF",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        cls.repository = cls.commit_the_tree()
        cls.call(sys.executable, "-m", "venv", "--without-pip", "venv")
        cls.bin = cls.top / "venv/bin"
        cls.python = cls.bin / "python"
        (packages,) = cls.top.glob("venv/lib/python*/site-packages")
        # Unlike --system-site-packages, this also finds a PyTorch that is itself in a venv.
        (packages / "pytorch.pth").write_text("\n".join(site.getsitepackages()))
        cls.pip("install", *AS_IN_BUILD, f"git+{cls.repository.as_uri()}")
        cls.package = packages / "shardlib"
        shutil.copy(Path(__file__).with_name("installed_job.py"), cls.top / "job.py")

    @classmethod
    def call(cls, *command, fails=False, **variables):
        """Returns its output, or its errors if it is to fail."""
        done = subprocess.run(
            list(map(str, command)),
            cwd=cls.top,
            env=cls.variables | variables,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        if (done.returncode != 0) != fails:
            raise AssertionError(f"{command}: status {done.returncode}\n{done.stdout}{done.stderr}")
        return done.stderr if fails else done.stdout

    @classmethod
    def pip(cls, *arguments):
        cls.call(sys.executable, "-m", "pip", "--python", cls.python, *arguments)

    @classmethod
    def commit_the_tree(cls):
        copy = cls.top / "repository"
        listing = cls.call("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard")
        for name in listing.splitlines():
            if (ROOT / name).is_file():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, copy / name)
        git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (("init",), ("add", "."), ("commit", "-m", "The tree")):
            cls.call(*git, *arguments)
        return copy

    def version(self):
        header = (ROOT / "include/shardlib/core/version.h").read_text()
        return ".".join(re.findall(r"define SHARDLIB_VERSION_\w+ (\d+)", header))

    def test_the_import_gives_the_version_and_leaves_torch_alone(self):
        script = "import shardlib, sys; print(shardlib.__version__, 'torch' in sys.modules)"
        self.assertEqual(self.call(self.python, "-c", script).split(), [self.version(), "False"])

    def test_a_source_archive_gives_a_wheel_for_any_python(self):
        for litter in ("build/a.o", "run/weights.safetensors", "python/shardlib/__pycache__/a.pyc"):
            (self.repository / litter).parent.mkdir()
            (self.repository / litter).touch()
        self.pip("install", "build", "scikit-build-core")
        self.call(self.python, "-m", "build", "--sdist", "-n", "-o", "dist", self.repository)
        archive = self.top / f"dist/shardlib-{self.version()}.tar.gz"
        with tarfile.open(archive) as sources:
            for name in sources.getnames():
                self.assertNotRegex(name, r"\.(o|pyc|safetensors)$|/tests/")

        self.pip("wheel", "--no-build-isolation", *AS_IN_BUILD, "-w", "dist", archive)
        (wheel,) = self.top.glob(f"dist/shardlib-{self.version()}-py3-none-linux_*.whl")
        with zipfile.ZipFile(wheel) as contents:
            self.assertIn("shardlib/py.typed", contents.namelist())
        self.call(sys.executable, "-m", "venv", "--without-pip", "bare")
        bare = self.top / "bare/bin/python"
        self.call(sys.executable, "-m", "pip", "--python", bare, "install", "--no-index", wheel)
        self.assertEqual(self.call(bare, "-c", COUNT_RANKS), "1 libshardlib_c.so\n")
        self.assertIn("merge", self.call(bare.with_name("shardlib-ckpt"), "--help"))

        # It stands for a machine that lacks the wheel's MPI.
        (with_mpi,) = self.top.glob("bare/lib/*/site-packages/shardlib/lib/libshardlib_c_mpi.so")
        self.assertEqual(self.call(*MPIRUN, bare, "-c", COUNT_RANKS), f"2 {with_mpi.name}\n" * 2)
        with_mpi.write_bytes(with_mpi.read_bytes().replace(b"libmpi.so", b"libmpx.so"))
        self.assertEqual(self.call(*MPIRUN, bare, "-c", COUNT_RANKS), "2 libshardlib_c.so\n" * 2)

    def test_the_binaries_need_only_what_every_machine_has(self):
        library = self.package / "lib/libshardlib_c.so"
        for binary in (library, self.bin / "shardlib-ckpt", self.bin / "shardlib-plan"):
            needed = re.findall(r"NEEDED.*\[(lib\w+)", self.call("readelf", "-d", binary))
            self.assertIn("libc", needed)
            self.assertLessEqual(set(needed), ALWAYS_THERE, binary)
        exported = self.call("nm", "-D", "--defined-only", library).split()[2::3]
        self.assertIn("shardlib_group_connect", exported)
        self.assertEqual([name for name in exported if not name.startswith("shardlib_")], [])

    def test_the_planner_runs(self):
        header = b'{"w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}'
        (self.top / "w.safetensors").write_bytes(struct.pack("Q", len(header)) + header + bytes(24))
        plan = self.call(self.bin / "shardlib-plan", "--model", "w.safetensors")
        self.assertIn("full_shard", plan)

    def test_libzip_is_needed_only_for_the_files_of_pytorch(self):
        self.call(self.python, "-c", "import torch; torch.save({'w': torch.ones(2, 3)}, 'w.pt')")
        program = self.bin / "shardlib-ckpt"
        self.assertRegex(self.call(program, "inspect", "w.pt"), r"w +F32 +\[2, 3\]")
        without = Path(shutil.copy(program, self.top / "without-libzip"))
        without.write_bytes(program.read_bytes().replace(b"libzip.so", b"libzap.so"))
        self.assertIn("Install libzip", self.call(without, "inspect", "w.pt", fails=True))

    def test_the_headers_suffice(self):
        script = "import shardlib; print(shardlib.get_include(), end='')"
        include = Path(self.call(self.python, "-c", script))
        minimal = shutil.copy(ROOT / "examples/minimal.cpp", self.top)
        everything = ("-std=c++20", "-include", "shardlib/shardlib.hpp")
        used = self.call("c++", *everything, "-I", include, "-M", minimal).split()
        for header in ("nlohmann/json.hpp", "xxhash.h", "dlpack/dlpack.h"):
            self.assertIn(str(include / header), used)

        (self.top / "program.c").write_text(C_PROGRAM)
        lib = include.with_name("lib")
        linking = ("-L", lib, f"-Wl,-rpath,{lib}", "-lshardlib_c")
        self.call("cc", "-std=c99", "-I", include, "program.c", *linking, "-o", "program")
        self.call("./program")

    def test_a_gpu_is_refused_with_the_remedy(self):
        script = "import shardlib._library; shardlib._library.load('cuda')"
        error = self.call(self.python, "-c", script, fails=True)
        self.assertRegex(error, "UsageError: .*without CUDA.*nvcc")

    def test_torchrun(self):
        torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
        output = self.call(self.python, *torchrun, "--nproc-per-node=2", "job.py")
        self.assertCountEqual(output.splitlines(), TRAINED)

    def test_mpirun(self):
        self.assertCountEqual(self.call(*MPIRUN, self.python, "job.py").splitlines(), TRAINED)

    def test_ranks_that_are_started_by_hand(self):
        refused = ["UsageError: torch.distributed has a world of 2, .*os.environ.update"] * 2
        ways = {
            "distributed_first": TRAINED,
            "distributed_second": TRAINED,
            "no_variables": TRAINED,
            "no_variables_and_a_file": refused,
            "no_variables_and_distributed_second": refused,
            "two_hosts_and_no_mpi": ["UsageError: .*Install shardlib from its sources"] * 2,
            "one_is_absent": [r"TimeoutError: rank 1 of 2 never arrived, in 0\.3 s"],
        }
        reports = self.call(self.python, "job.py", *ways).split("== ")[1:]
        for report, (way, patterns) in zip(reports, ways.items(), strict=True):
            with self.subTest(way):
                for line, pattern in zip(sorted(report.splitlines()[1:]), patterns, strict=True):
                    self.assertRegex(line, pattern)


if __name__ == "__main__":
    unittest.main()
