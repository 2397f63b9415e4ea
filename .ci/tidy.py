"""Runs clang-tidy on the programs of some build folders, and checks that it saw every file."""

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
# Other programs compile the same sources.
REPEATS = ["fast_math_test", "model_test", "model_gpu_test", "waits_test"]
REPEATS += ["train_gpt_cuda", "own_engine"]
MERGED = re.compile(r"(/build)?/(examples|bench|tests/fuzz)/|/build/tests/compatibility/")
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


def commands_in(folders: list[Path]) -> dict[Path, str]:
    """By source. A source that several folders build is taken from the first."""
    commands: dict[str, tuple[Path, str]] = {}
    for folder in folders:
        for entry in json.loads((folder / "compile_commands.json").read_text()):
            if "/_deps/" in entry["file"] or any(f"/{n}.dir/" in entry["command"] for n in REPEATS):
                continue
            key = entry["file"].removeprefix(str(folder.resolve()))
            commands.setdefault(key, (Path(entry["file"]), entry["command"]))
    return dict(commands.values())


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


def merge_programs(flags: dict[Path, list[str]], folder: Path) -> dict[Path, list[str]]:
    """Most of the time goes on the library's instantiations, so the programs share them.

    They form one file for each kind of device. Those come first, since they take longest.
    """
    kinds: dict[str, list[Path]] = {"cpu": [], "double": [], "nvcc": []}
    for source, own in flags.items():
        name = str(source).removeprefix(str(ROOT))
        if "-xcuda" in own:
            kinds["nvcc"].append(source)
        elif MERGED.match(name) and "-std=c99" not in own:
            kinds["double" if source.suffix == ".cu" else "cpu"].append(source)
    merged = {}
    for kind, sources in kinds.items():
        path = folder / f"{kind}_programs.cpp"
        path.write_text(as_one_file(sources))
        merged[path] = [flag for source in sources for flag in flags.pop(source)]
        merged[path] += [f"-I{source.parent}" for source in sources]
    return merged | flags


def tidy(source: Path, flags: list[str]) -> tuple[bool, set[Path]]:
    """Whether it passed, and the files that it read."""
    began = time.monotonic()
    command = ["clang-tidy-19", "--quiet", f"--config-file={ROOT}/.clang-tidy", str(source)]
    done = subprocess.run([*command, "--", *flags], capture_output=True, text=True, check=False)
    faults = done.stdout + INCLUDED_FILE.sub("", done.stderr) if done.returncode else ""
    print(f"{faults}{time.monotonic() - began:4.0f} s  {source}", flush=True)
    read = {Path(name).resolve() for name in INCLUDED_FILE.findall(done.stderr)}
    return done.returncode == 0, read | {source}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", default="", help="a pattern that the sources must match")
    arguments = parser.parse_args()
    commands = commands_in(arguments.folders)
    with tempfile.TemporaryDirectory() as stubs, ThreadPoolExecutor(arguments.jobs) as pool:
        Path(stubs, "texture_fetch_functions.h").touch()  # clang wants it, and CUDA 13 dropped it
        flags = {source: clang_flags(command, Path(stubs)) for source, command in commands.items()}
        flags = merge_programs(flags, Path(stubs))
        sources = [source for source in flags if re.search(arguments.only, str(source))]
        results = list(pool.map(tidy, sources, map(flags.get, sources)))

    listing = ["git", "-C", str(ROOT), "ls-files", "*.hpp", "*.cpp", "*.cuh", "*.cu"]
    listing += ["*.h", "*.c"]
    unread = {ROOT / name for name in subprocess.check_output(listing, text=True).splitlines()}
    unread = unread.difference(*(read for _, read in results))
    if unread and not arguments.only:
        sys.exit("clang-tidy saw no program that uses: " + " ".join(sorted(map(str, unread))))
    sys.exit(0 if all(passed for passed, _ in results) else 1)


if __name__ == "__main__":
    main()
