"""Checks that a folder of the library includes only lower layers, and who includes what else."""

import re
import sys
from pathlib import Path

LIBRARY = Path(__file__).resolve().parents[2] / "include" / "shardlib"
LAYERS = {
    "core": 0,
    "device": 1,
    "kernels": 1,
    "comm": 2,
    "tensor": 3,
    "fsdp": 4,
    "embedding": 4,
    "optim": 4,
    "checkpoint": 4,
    "train": 5,
    "interop": 6,
}
# Which headers may include something that is optional, or slow to compile.
CONFINED = {
    r"cuda|cub/|thrust/|shardlib/device/cuda": r"cuda|nccl",
    r"nccl|shardlib/comm/nccl": r"nccl|cuda",
    r"mpi\.h": r"mpi",
    r"shardlib/comm/mpi": r"mpi|^comm/connect\.hpp$",
    r"nlohmann/": r"^core/json\.hpp$",
    r"shardlib/core/json\.hpp|xxhash": r"^checkpoint/|^embedding/plan_file",
}


def faults_in(header: str, text: str) -> list[str]:
    faults = []
    own = header.split("/")[0]
    for name in re.findall(r'^#\s*include [<"](.*)[>"]', text, re.MULTILINE):
        other = name.split("/")[1] if name.startswith("shardlib/") else own
        if other != own and LAYERS[other] >= LAYERS[own]:
            faults.append(f"{header} includes {name}, which is not in a lower layer")
        for confined, allowed in CONFINED.items():
            if re.match(confined, name) and not re.search(allowed, header):
                faults.append(f"{header} includes {name}, which only /{allowed}/ may")
    return faults


def missing_from_umbrella(headers: list[Path], umbrella: str) -> list[str]:
    texts, reached = [umbrella], set()
    while texts:
        for name in {*re.findall(r"#include <shardlib/(.*)>", texts.pop())} - reached:
            reached.add(name)
            texts.append((LIBRARY / name).read_text())
    names = {str(header.relative_to(LIBRARY)) for header in headers} - reached
    apart = r"cuda|gpu|nccl|mpi|^interop/c"
    return [f"shardlib.hpp lacks {name}" for name in sorted(names) if not re.search(apart, name)]


def main() -> None:
    assert faults_in("optim/a.hpp", "#include <shardlib/fsdp/plan.hpp>")
    assert faults_in("comm/a.hpp", "#include <nccl.h>")
    headers = [path for path in LIBRARY.glob("*/**/*") if path.is_file()]
    assert missing_from_umbrella(headers, "")
    faults = [f for h in headers for f in faults_in(str(h.relative_to(LIBRARY)), h.read_text())]
    faults += missing_from_umbrella(headers, (LIBRARY / "shardlib.hpp").read_text())
    sys.exit("\n".join(faults) if faults or not headers else 0)


if __name__ == "__main__":
    main()
