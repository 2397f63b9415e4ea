"""Each way to get the library, from a folder outside the checkout."""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import unittest
from itertools import permutations
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# It builds the library that pkg-config names, which spares a build only for its sake.
NEWER_GCC = os.environ.get("NEWER_GCC", "g++")
STRICT = "-Wall -Wextra -Wpedantic -Werror"
VERSION_CHECK = """#include <shardlib/core/shape.hpp>
static_assert(SHARDLIB_VERSION >= 1000);
int main() { return sl::Shape{2, 3}.numel() != 6; }
"""
MINIMAL = """
add_executable(program minimal.cpp)
target_link_libraries(program PRIVATE shardlib::shardlib)
target_compile_options(program PRIVATE -include shardlib/shardlib.hpp)
"""
# Two files that include everything show a definition that is not inline.
SECOND_FILE = "target_sources(program PRIVATE umbrella.cpp)\n"
COMPONENTS = """
add_executable(components components.cpp)
target_link_libraries(components PRIVATE shardlib::nccl shardlib::mpi)
"""
# Headers that a file includes and does not use must cost it no code.
UNUSED = """
add_library(unused OBJECT umbrella.cpp)
target_link_libraries(unused PRIVATE shardlib::nccl shardlib::mpi)
target_compile_options(unused PRIVATE "SHELL:-include shardlib/comm/connect_cuda.hpp")
"""
COMPONENTS_SOURCE = """#include <shardlib/device/cuda.hpp>
#include <mpi.h>
#include <nccl.h>
int main() {
  int value = 0;
  return ncclGetVersion(&value) + cudaRuntimeGetVersion(&value) + MPI_Initialized(&value);
}
"""
COMPILED = """
add_executable(program minimal.cpp umbrella.cpp)
target_link_libraries(program PRIVATE shardlib::compiled)
"""
COMPILED_COMPONENTS = """
add_executable(on_gpus own_engine.cu)
target_link_libraries(on_gpus PRIVATE shardlib::compiled shardlib::nccl)
add_executable(on_hosts connect.cpp)
target_link_libraries(on_hosts PRIVATE shardlib::compiled shardlib::mpi)
"""
CONNECT_SOURCE = """#include <shardlib/comm/connect.hpp>
int main() { return sl::connect({.force_mpi = true}).size() != 1; }
"""
# Each has a copy of the library, but a process has only one set of signal handlers.
SHARED = """
add_library(engine SHARED engine.cpp)
target_link_libraries(engine PUBLIC shardlib::compiled)
add_executable(host host.cpp)
target_link_libraries(host PRIVATE engine)
"""
ENGINE_SOURCE = """#include <shardlib/train/stop_signals.hpp>
bool is_refused() try { return sl::StopSignals{}, false; } catch (sl::UsageError&) { return true; }
"""
HOST_SOURCE = """#include <shardlib/train/stop_signals.hpp>
bool is_refused();
int main() { return is_refused() || (sl::StopSignals{}, !is_refused()); }
"""
# Only the readers of PyTorch's files know that this is no sound archive.
OPENER_SOURCE = """#include <shardlib/checkpoint/tensor_files.hpp>
#include <cstdio>
int main() try { sl::TensorFiles{"cut.pt"}; } catch (sl::FileError& e) { std::puts(e.what()); }
"""
CUT_ARCHIVE = b"PK\3\4 and no more"
# The readers reach the program through a static library, from which nothing else would take them.
OPENER = """
add_library(opener STATIC opener.cpp)
target_link_libraries(opener PRIVATE shardlib::{} shardlib::torch_files)
add_executable(opens empty.cpp)
target_link_libraries(opens PRIVATE opener)
"""
MIXED_MODES = "shardlib_needs_SHARDLIB_COMPILED_defined_in_every_file_or_in_none"
NO_BODIES = "shardlib_needs_implementation_hpp_in_one_file_or_shardlib_compiled"
HIDE_PACKAGES = "-DCMAKE_IGNORE_PATH=/usr/include;/include;/usr/local/include"


def run(*command, cwd=None, fails=False, **variables):
    variables = os.environ | {"GIT_ALLOW_PROTOCOL": "file"} | variables
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert (done.returncode != 0) == fails, f"{command} ended with {done.returncode}:\n{output}"
    return " ".join(output.split())


def commit(folder, tag):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in ["init"], ["add", "."], [*identity, "commit", "-m", "Test"], ["tag", tag]:
        run("git", *words, cwd=folder)


class Package(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory(prefix="shardlib-")
        cls.addClassCleanup(folder.cleanup)
        cls.top = Path(folder.name)
        cls.source = cls.top / "source"
        shutil.copytree(ROOT, cls.source, ignore=shutil.ignore_patterns("build*", ".*"))
        commit(cls.source, "tested")
        run("cmake", "--preset", "install", cwd=cls.source)
        run("cmake", "--build", "--preset", "package", cwd=cls.source)
        (archive,) = (cls.source / "build" / "install").glob("shardlib-*.tar.gz")
        with tarfile.open(archive) as files:
            files.extractall(cls.top / "a folder")
        (cls.prefix,) = (cls.top / "a folder").iterdir()

    def configure(self, script, *flags, **options):
        self.project = Path(tempfile.mkdtemp(dir=self.top))
        for example in "minimal.cpp", "own_engine.cu":
            shutil.copy(ROOT / "examples" / example, self.project)
        (self.project / "connect.cpp").write_text(CONNECT_SOURCE)
        (self.project / "engine.cpp").write_text(ENGINE_SOURCE)
        (self.project / "opener.cpp").write_text(OPENER_SOURCE)
        (self.project / "empty.cpp").touch()
        (self.project / "cut.pt").write_bytes(CUT_ARCHIVE)
        (self.project / "host.cpp").write_text(HOST_SOURCE)
        (self.project / "umbrella.cpp").write_text("#include <shardlib/shardlib.hpp>\n")
        (self.project / "components.cpp").write_text(COMPONENTS_SOURCE)
        start = "cmake_minimum_required(VERSION 3.22)\nproject(user CXX)\n"
        (self.project / "CMakeLists.txt").write_text(start + script)
        flags = ["-GNinja", f"-DCMAKE_PREFIX_PATH={self.prefix}", *flags]
        return run("cmake", "-S.", "-Bbuild", *flags, cwd=self.project, **options)

    def fetch(self):
        return f"""include(FetchContent)
            FetchContent_Declare(shardlib GIT_REPOSITORY {self.source.as_uri()} GIT_TAG tested)
            FetchContent_MakeAvailable(shardlib)"""

    def build_and_run(self, program):
        run("cmake", "--build", "build", cwd=self.project)
        return run(self.project / "build" / program, cwd=self.project)

    def test_the_archive_with_clang(self):
        find = "find_package(shardlib 0.1 REQUIRED COMPONENTS nccl mpi torch_files)\n"
        # Its headers are shown as the user's own, so that their warnings count.
        flags = ["-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON", f"-DCMAKE_CXX_FLAGS={STRICT} -ffast-math"]
        self.configure(2 * find + MINIMAL + SECOND_FILE, *flags, CXX="clang++-19")
        self.assertIn("step 200 loss 0.0000", self.build_and_run("program"))
        self.configure(find + COMPONENTS + OPENER.format("shardlib"))
        self.build_and_run("components")
        self.assertIn("cut short", self.build_and_run("opens"))

    def test_a_git_url_with_fast_math(self):
        flags = [f"-DCMAKE_CXX_FLAGS={STRICT} -O2 -ffast-math"]
        self.configure(self.fetch() + MINIMAL, *flags, "-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON")
        self.assertIn("step 200 loss 0.0000", self.build_and_run("program"))
        objects = {path.name for path in (self.project / "build").rglob("*.o")}
        self.assertEqual(objects, {"minimal.cpp.o"})

    def test_the_compiled_mode_of_the_archive(self):
        find = "enable_language(CUDA)\nfind_package(shardlib REQUIRED COMPONENTS nccl mpi)\n"
        quickly = ["-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"]
        quickly += ["-DCMAKE_CUDA_ARCHITECTURES=90-virtual", "-DCMAKE_CUDA_FLAGS=-Ofc=max"]
        self.configure(find + COMPILED + COMPILED_COMPONENTS + SHARED, *quickly)
        self.assertIn("step 200 loss 0.0000", self.build_and_run("program"))
        self.assertNotRegex(run("ldd", self.project / "build" / "program"), "mpi|nccl|cuda|zip")
        run(ROOT / "tests/support/mpi/mpirun", "-np", "1", self.project / "build" / "on_hosts")
        run(self.project / "build" / "host")

    def test_a_subproject_builds_only_the_parts_that_it_links(self):
        self.configure(self.fetch() + COMPILED)
        commands = run("ninja", "-C", self.project / "build", "-t", "commands", "all")
        self.assertRegex(commands, r"-DSHARDLIB_COMPILED [^&]* -c \S*minimal.cpp")
        self.assertRegex(commands, r"-o program .*libshardlib_cpu.a")
        self.assertNotIn("kernels.cu", commands)

    def test_a_subdirectory_with_components(self):
        self.configure(f"add_subdirectory({self.source} shardlib)" + COMPONENTS + UNUSED)
        self.build_and_run("components")
        (unused,) = (self.project / "build").rglob("umbrella.cpp.o")
        self.assertNotRegex(run("nm", "--demangle", unused), r"shardlib::")

    def test_pkg_config_and_a_plain_command_after_an_install(self):
        prefix = self.top / "installed"
        run("cmake", "--install", "build/install", "--prefix", prefix, cwd=self.source)
        where = {"PKG_CONFIG_PATH": str(prefix / "share" / "pkgconfig")}
        version = run("pkg-config", "--modversion", "shardlib", **where)
        self.assertEqual(f"shardlib-{version}", self.prefix.name)
        (self.top / "check.cpp").write_text(VERSION_CHECK)
        listed = run("pkg-config", "--cflags", "--libs", "shardlib", **where).split()
        for flags in listed, [f"-I{self.source}/include"]:
            run("g++", "-std=c++20", "check.cpp", *flags, cwd=self.top)
            run(self.top / "a.out")

    def test_the_compiled_mode_by_pkg_config_and_its_link_errors(self):
        prefix = self.top / "compiled"
        run("cmake", "--install", "build/install", "--prefix", prefix, cwd=self.source)

        def ask(*question, module="shardlib-compiled"):
            where = str(prefix / "share" / "pkgconfig")
            return run("pkg-config", *question, module, PKG_CONFIG_PATH=where).split()

        def compile_to(output, *arguments):
            flags = "-std=c++20", *STRICT.split(), "-Wshadow", "-idirafter", "/usr/include"
            run(NEWER_GCC, *flags, "-c", *arguments, "-o", output, cwd=prefix)

        # The system's g++ links, since one from conda does not see the system's libraries.
        def link(*arguments, **options):
            runtime = run(NEWER_GCC, "-print-file-name=libstdc++.a")
            return run("g++", *arguments, runtime, cwd=prefix, **options)

        self.assertTrue(Path(*ask("--variable=cuda_source")).is_file())
        compile_to("library.o", *ask("--cflags"), *ask("--variable=source"))
        compile_to("program.o", *ask("--cflags"), ROOT / "examples" / "manual.cpp")
        link("program.o", "library.o", *ask("--libs"))
        self.assertIn("all three examples learnt", run(prefix / "a.out", cwd=prefix))

        (prefix / "opener.cpp").write_text(OPENER_SOURCE)
        (prefix / "cut.pt").write_bytes(CUT_ARCHIVE)
        compile_to("opener.o", *ask("--cflags"), "opener.cpp")
        readers = ask("--variable=source", module="shardlib-torch-files")
        compile_to("readers.o", *ask("--cflags"), *readers)
        libraries = ask("--libs", module="shardlib-torch-files")
        for more, hint in ([], "shardlib::torch_files"), (["readers.o", *libraries], "cut short"):
            link("opener.o", "library.o", *more)
            self.assertIn(hint, run(prefix / "a.out", cwd=prefix))

        for flags in [], ["-Wl,--gc-sections"]:
            self.assertIn(NO_BODIES, link("program.o", *flags, fails=True))
        (prefix / "other.cpp").write_text("#include <shardlib/core/shape.hpp>\n")
        compile_to("other.o", f"-I{prefix}/include", "other.cpp")
        for objects in permutations(["other.o", "program.o", "library.o"]):
            self.assertIn(MIXED_MODES, link(*objects, fails=True))

    def test_what_is_missing_is_named(self):
        find = "find_package(shardlib REQUIRED {})".format
        add = f"add_subdirectory({self.source} shardlib)"
        no_mpi, no_cuda = (f"-DCMAKE_DISABLE_FIND_PACKAGE_{n}=ON" for n in ("MPI", "CUDAToolkit"))
        no_zlib = "-DCMAKE_DISABLE_FIND_PACKAGE_ZLIB=ON"
        for script, flags, remedy in [
            (find("COMPONENTS mpi"), [no_mpi], "Install libopenmpi-dev"),
            (find("COMPONENTS nccl"), [no_cuda], "Install NVIDIA's cuda-toolkit"),
            (find("COMPONENTS rocm"), [], "The components are cuda, nccl, mpi and torch_files"),
            (find("COMPONENTS torch_files"), [no_zlib], "Install libzip-dev"),
            (find(""), [HIDE_PACKAGES], "Install libxxhash-dev"),
            (add, [no_mpi, "-DSHARDLIB_COMPONENTS=mpi"], "Install libopenmpi-dev"),
            (add, [HIDE_PACKAGES], "Install nlohmann-json3-dev"),
        ]:
            with self.subTest(script=script, flags=flags):
                self.assertIn(remedy, self.configure(script, *flags, fails=True))
        self.configure(find("OPTIONAL_COMPONENTS mpi"), no_mpi)

    def test_missing_headers_are_fetched(self):
        pins = (ROOT / "cmake" / "ShardlibDependencies.cmake").read_text()
        for header, repository, tag in re.findall(r"set\(of_\w+ (\S+) .* (\S+) (\S+)\)", pins):
            stand_in = self.top / "mirror" / f"{repository}.git"
            (stand_in / "include" / header).parent.mkdir(parents=True)
            (stand_in / "include" / header).touch()
            commit(stand_in, tag)
        mirror = {
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{(self.top / 'mirror').as_uri()}/.insteadOf",
            "GIT_CONFIG_VALUE_0": "https://github.com/",
        }
        self.configure(f"add_subdirectory({self.source} shardlib)", HIDE_PACKAGES, **mirror)
        cache = (self.project / "build" / "CMakeCache.txt").read_text()
        self.assertRegex(cache, r"SHARDLIB_DLPACK_INCLUDE_DIR:PATH=.*/_deps/.*/include")


if __name__ == "__main__":
    unittest.main()
