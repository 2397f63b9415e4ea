"""Runs clang-tidy on the programs of a build folder, and checks that it saw every file."""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = ROOT / "include/shardlib/implementation"
# The library is checked as its whole files, with the flags of these parts.
WHOLES = {"mpi.cpp": "all.cpp", "kernels.cu": "all.cu", "torch_files.cpp": "torch_files.cpp"}
ON_DOUBLE = "/tests/support/double"
# The targets whose sources other targets compile too.
REPEATS = ["(?!comm).*_gpu_test", "kernels_fast_math_test", "waits_test"]
REPEATS += ["train_(gpt|llama)_cuda", "own_engine", "bandwidth", "step_cuda"]
# These cannot share a file: they have a back end or macros of their own.
LONERS = {"custom_test.cpp", "mixed_test.cpp", "mpi_test.cpp", "components.cpp"}
PROGRAMS = re.compile(r"/(examples|bench|tests/fuzz|tests/compatibility)/")
SUITES = re.compile(r"/tests/(?!cuda_double|examples)\w+/\w+_test\.cpp")
INCLUDE_LINE = re.compile(r"^#include .*", re.MULTILINE)
INCLUDED_FILE = re.compile(r"^\.+ (.*)\n", re.MULTILINE)


def clang_flags(command: str, stubs: Path) -> list[str]:
    """The flags of a g++ or nvcc command that decide what the source means."""
    compiler, *words = shlex.split(command)
    flags = ["-std=c99" if "-std=c99" in words else "-std=c++20"]
    flags += ["-Wall", "-Wextra", "-Werror", "-H"]
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word.startswith(("-I", "-D")):
            flags.append(word)
        elif word.startswith("-isystem"):
            flags += ["-isystem", word.removeprefix("-isystem").lstrip("=") or following]
    if Path(compiler).name == "nvcc":
        toolkit = Path(shutil.which(compiler) or compiler).resolve().parents[1]
        flags += ["-xcuda", "--cuda-host-only", "-nocudalib", "-Wno-unknown-cuda-version"]
        flags += [f"--cuda-path={toolkit}", "-isystem", f"{toolkit}/include/cccl"]
        flags += ["-isystem", str(stubs)]
    return flags


def commands_in(database: Path) -> dict[Path, str]:
    """By source. One that is built for the double and for the CPU is taken as the double's."""
    commands: dict[Path, str] = {}
    entries = json.loads(database.read_text())
    for entry in sorted(entries, key=lambda each: ON_DOUBLE not in each["command"]):
        file = Path(entry["file"])
        (target,) = re.findall(r"-o \S*CMakeFiles/(\S+)\.dir/", entry["command"])
        if "_deps" in file.parts or re.fullmatch("|".join(REPEATS), target):
            continue
        sources = [file]
        if file.parent.name == "Unity":
            sources = [*map(Path, re.findall(r'#include "(.*)"', file.read_text()))]
        for source in sources:
            if source.parent != LIBRARY:
                commands.setdefault(source, entry["command"])
            elif source.name in WHOLES:
                commands[LIBRARY / WHOLES[source.name]] = entry["command"]
    return commands


def as_one_file(sources: list[Path]) -> str:
    """Each `main` is renamed. A program with no namespace gets one, after all that it includes."""
    lines = ['#pragma clang diagnostic ignored "-Wreturn-type"']  # only `main` may leave it out
    for number, source in enumerate(sources):
        text = source.read_text()
        whole = f'#include "{source}"'
        if "int main(" in text and re.search(r"^namespace \w", text, re.MULTILINE):
            whole = f"#define main main_{number}\n{whole}\n#undef main"
        elif "int main(" in text:
            whole = f"namespace program_{number} {{\n{whole}\n}}"
            lines += INCLUDE_LINE.findall(text)
        lines.append(whole)
    return "\n".join(lines)


def kind_of(source: Path, flags: list[str]) -> str:
    """Sources of a kind are checked as one file, since most of the time goes on headers."""
    name = str(source).removeprefix(str(ROOT))
    device = "double" if any(flag.endswith(ON_DOUBLE) for flag in flags) else "cpu"
    if "-xcuda" in flags:
        return "nvcc"
    if "-std=c99" in flags or source.name in LONERS:
        return source.name
    if PROGRAMS.match(name):
        return f"{device}_programs"
    if SUITES.match(name):
        return f"{device}_suites"
    if name.startswith("/tests/cuda_double/"):
        return "self_test" if "self_test" in name else "cuda_double"
    return "_".join(source.parts[-2:])


def merged(flags: dict[Path, list[str]], folder: Path) -> dict[Path, list[str]]:
    """One file for each kind. Those of the most sources come first, since they take longest."""
    kinds: dict[str, list[Path]] = {}
    for source, own in flags.items():
        kinds.setdefault(kind_of(source, own), []).append(source)
    files = {}
    for kind, sources in sorted(kinds.items(), key=lambda item: -len(item[1])):
        path = sources[0]
        if len(sources) > 1:
            path = folder / f"{kind}.cpp"
            path.write_text(as_one_file(sources))
        files[path] = [flag for source in sources for flag in flags[source]]
        files[path] += [
            f"-I{source.parent}" for source in sources if "int main(" in source.read_text()
        ]
    return files


def tidy(source: Path, flags: list[str]) -> tuple[bool, set[Path]]:
    """Whether it passed, and the files that it read."""
    began = time.monotonic()
    # Older versions also check the system's headers, which takes them several times as long.
    command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT}/.clang-tidy", str(source)]
    done = subprocess.run([*command, "--", *flags], capture_output=True, text=True, check=False)
    faults = done.stdout + INCLUDED_FILE.sub("", done.stderr) if done.returncode else ""
    print(f"{faults}{time.monotonic() - began:4.0f} s  {source}", flush=True)
    read = {Path(name).resolve() for name in INCLUDED_FILE.findall(done.stderr)}
    return done.returncode == 0, read | {source}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", type=Path, help="a compile_commands.json")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", default="", help="a pattern that the sources must match")
    arguments = parser.parse_args()
    commands = commands_in(arguments.commands)
    with tempfile.TemporaryDirectory() as stubs, ThreadPoolExecutor(arguments.jobs) as pool:
        Path(stubs, "texture_fetch_functions.h").touch()  # clang wants it, and CUDA 13 dropped it
        flags = {source: clang_flags(command, Path(stubs)) for source, command in commands.items()}
        flags = merged(flags, Path(stubs))
        sources = [source for source in flags if re.search(arguments.only, str(source))]
        results = list(pool.map(tidy, sources, map(flags.get, sources)))

    listing = ["git", "-C", str(ROOT), "ls-files", "*.hpp", "*.cpp", "*.cuh", "*.cu"]
    listing += ["*.ipp", "*.h", "*.c"]
    unread = {ROOT / name for name in subprocess.check_output(listing, text=True).splitlines()}
    unread = unread.difference(*(read for _, read in results))
    if unread and not arguments.only:
        sys.exit("clang-tidy saw no program that uses: " + " ".join(sorted(map(str, unread))))
    sys.exit(0 if all(passed for passed, _ in results) else 1)


if __name__ == "__main__":
    main()
