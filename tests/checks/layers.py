"""Checks who includes what in the library, and that the compiled mode builds each body once."""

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
    r"nlohmann/": r"^core/json\.ipp$",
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


def missing_from_umbrella(texts: dict[str, str], umbrella: str) -> list[str]:
    unread, reached = [umbrella], set()
    while unread:
        for name in own_includes(unread.pop()) - reached:
            reached.add(name)
            unread.append(texts[name])
    apart = r"cuda|gpu|nccl|mpi|^interop/c|^implementation"
    return [
        f"shardlib.hpp lacks {n}" for n in sorted({*texts} - reached) if not re.search(apart, n)
    ]


def cycles(texts: dict[str, str]) -> list[str]:
    """In a cycle, whether a file compiles depends on which of them a program includes first."""
    graph = {n: own_includes(text) - {n.replace(".ipp", ".hpp")} for n, text in texts.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [f"these include each other: {' '.join(error.args[1])}"]
    return []


def misplaced_bodies(texts: dict[str, str]) -> list[str]:
    faults = []
    parts = {n: own_includes(text) for n, text in texts.items() if n.startswith("implementation/")}
    for name in (name for name in texts if name.endswith(".ipp")):
        guarded = f"#ifndef SHARDLIB_COMPILED\n#include <shardlib/{name}>\n#endif\n"
        if not texts[name.replace(".ipp", ".hpp")].endswith(guarded):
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
    faults += cycles(texts) + misplaced_bodies(texts)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
