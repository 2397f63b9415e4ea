"""Checks who includes and befriends what, and that the compiled mode builds each body once."""

import graphlib
import re
import sys
from pathlib import Path

LIBRARY = Path(__file__).resolve().parents[2] / "include" / "shardlib"
LAYERS = {
    "core": 0,
    "device": 1,
    "kernels": 1,
    "comm": 2,
    "storage": 2,
    "tensor": 3,
    "fsdp": 4,
    "parallel": 4,
    "embedding": 4,
    "optim": 4,
    "checkpoint": 4,
    "train": 5,
    "interop": 6,
    "implementation": 7,
}
# Which files may include something that is optional, or slow to compile.
CONFINED = {
    r"cuda|cub/|thrust/|shardlib/device/cuda": r"cuda|nccl|^implementation/kernels",
    r"nccl|shardlib/comm/nccl": r"nccl|cuda",
    r"mpi\.h": r"mpi",
    r"shardlib/comm/mpi": r"mpi|^comm/connect\.hpp$",
    r"shardlib/(checkpoint/disk|storage)/": r"^(?!checkpoint/format/)",
    r"zip\.h|zlib\.h|shardlib/checkpoint/torch/": r"^checkpoint/torch/|^implementation/torch_files",
    r"nlohmann/": r"^core/json_tree\.hpp$",
    r"shardlib/core/json_tree": r"/(json|trace|plan_file|json_lines|scaling_config)\.ipp$",
    r"shardlib/core/json\.hpp|xxhash": r"^checkpoint/|^embedding/plan_file|^core/json\.ipp$",
}


def own_includes(text: str) -> set[str]:
    return {*re.findall(r"#include <shardlib/(.*)>", text)}


def faults_in(file: str, text: str) -> list[str]:
    faults = []
    own = file.split("/")[0]
    for name in re.findall(r'^#\s*include [<"](.*)[>"]', text, re.MULTILINE):
        other = re.split(r"[/._]", name)[1] if name.startswith("shardlib/") else own
        if other != own and LAYERS[other] >= LAYERS[own]:
            faults.append(f"{file} includes {name}, which is not in a lower layer")
        for confined, allowed in CONFINED.items():
            if re.match(confined, name) and not re.search(allowed, file):
                faults.append(f"{file} includes {name}, which only /{allowed}/ may")
    return faults


def folder_of(file: str) -> str:
    return file.split("/")[0]


def back_doors(texts: dict[str, str]) -> list[str]:
    """A folder reaches another only through what that makes public."""
    homes: dict[str, set[str]] = {}
    for file, text in texts.items():
        for name in re.findall(r"^(?:class|struct) (\w+)(?: final)?(?: : [^;]*?)? \{", text, re.M):
            homes.setdefault(name, set()).add(folder_of(file))
    faults = []
    for file, text in texts.items():
        friends = re.findall(r"friend (?:class|struct) (?:\w+::)*(\w+)", text)
        made = re.findall(r"Access::make<(?:\w+::)*(\w+)", text)
        aliases = re.findall(r"using (\w+) =", text)
        faults += [
            f"{file} has private access to or from {name}, which is of another folder"
            for name in {*friends, *made} - {"Access", *aliases}
            if folder_of(file) not in homes.get(name, {folder_of(file)})
        ]
        for door in {*re.findall(r"friend [^;({=]*?(\w+_\w+)\(", text)} - {"to_string"}:
            faults += [
                f"{other} calls {door}, which is only for {folder_of(file)}/"
                for other, theirs in texts.items()
                if folder_of(other) != folder_of(file) and re.search(rf"\b{door}\(", theirs)
            ]
    return faults


def missing_from_umbrella(texts: dict[str, str], umbrella: str) -> list[str]:
    unread, reached = [umbrella], set()
    while unread:
        for name in own_includes(unread.pop()) - reached:
            reached.add(name)
            unread.append(texts[name])
    apart = r"cuda|gpu|nccl|mpi|^checkpoint/torch/|^interop/c|^implementation"
    return [
        f"shardlib.hpp lacks {n}" for n in sorted({*texts} - reached) if not re.search(apart, n)
    ]


def header_of(name: str) -> str:
    """The bodies of a.hpp lie in a.ipp, and those of a long class also in a.part.ipp."""
    return name.split(".")[0] + ".hpp"


def cycles(texts: dict[str, str]) -> list[str]:
    """In a cycle, whether a file compiles depends on which of them a program includes first."""
    graph = {n: own_includes(text) - {header_of(n)} for n, text in texts.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [f"these include each other: {' '.join(error.args[1])}"]
    return []


def misplaced_bodies(texts: dict[str, str]) -> list[str]:
    faults = []
    parts = {n: own_includes(text) for n, text in texts.items() if n.startswith("implementation/")}
    bodies = sorted(name for name in texts if name.endswith(".ipp"))
    for name in bodies:
        own = (f"#include <shardlib/{n}>\n" for n in bodies if header_of(n) == header_of(name))
        guarded = f"#ifndef SHARDLIB_COMPILED\n{''.join(own)}#endif\n"
        if not texts[header_of(name)].endswith(guarded):
            faults.append(f"the header of {name} must end with:\n{guarded}")
        builders = [part for part, included in parts.items() if name in included]
        if not builders:
            faults.append(f"no file of implementation/ includes {name}")
        if len(builders) > 1 and "SHARDLIB_BODY" in texts[name]:
            faults.append(f"{' and '.join(builders)} would both define the bodies of {name}")
    return faults


def check_the_checks(texts: dict[str, str]) -> None:
    assert faults_in("optim/a.hpp", "#include <shardlib/fsdp/plan.hpp>")
    assert faults_in("comm/a.hpp", "#include <nccl.h>")
    assert faults_in("checkpoint/format/a.hpp", "#include <shardlib/checkpoint/disk/catalogue.hpp>")
    assert back_doors(texts | {"optim/a.hpp": "state_of(group)"})
    assert back_doors(texts | {"optim/a.hpp": "friend class detail::Reducer<Place>;"})
    assert back_doors(texts | {"train/a.hpp": "Access::make<HostChannel>(transport)"})
    assert missing_from_umbrella(texts, "")
    assert cycles(texts | {"core/error.ipp": "#include <shardlib/core/shape.hpp>"})
    assert misplaced_bodies(texts | {"implementation/core.cpp": ""})
    assert misplaced_bodies(texts | {"optim/step.ipp": "SHARDLIB_BODY"})


def main() -> None:
    files = (path for path in LIBRARY.glob("*/**/*") if path.is_file())
    texts = {str(path.relative_to(LIBRARY)): path.read_text() for path in files}
    check_the_checks(texts)
    faults = [fault for name, text in texts.items() for fault in faults_in(name, text)]
    faults += missing_from_umbrella(texts, (LIBRARY / "shardlib.hpp").read_text())
    faults += back_doors(texts) + cycles(texts) + misplaced_bodies(texts)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
