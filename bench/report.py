"""Runs workloads beside their peers, and prints a table and a line of JSON for each."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import chart
from runner import Figures, Runner
from table import Row, print_table
from workloads import compiling, movement, training

WORKLOADS: dict[str, Callable[[Runner], tuple[list[Row], Figures]]] = {
    "step": training.step,
    "collectives": movement.collectives,
    "optimizer": training.optimizer,
    "gpt": training.gpt,
    "llama": training.llama,
    "checkpoint": movement.checkpoint,
    "transfer": movement.transfer,
    "embedding": movement.embedding,
    "scale": training.scale,
    "torch": training.torch,
    "build": compiling.build,
}

# The bars of the chart: a title, where our figures are, the peer, and the time that both have.
BARS = [
    ("Sharding work of a step, against FSDP2", "step", "fsdp2", "step_ms"),
    ("Clipping and AdamW, against PyTorch", "optimizer", "pytorch", "optimizer_ms"),
    ("Training GPT-2, against FSDP2", "gpt", "fsdp2", "step_ms"),
    ("The same inside PyTorch, against FSDP2", "torch", "fsdp2", "step_ms"),
    ("Llama on 2 data ranks, against FSDP2", "llama.data", "fsdp2", "step_ms"),
    ("Llama on 2 tensor ranks, against DTensor", "llama.tensor", "dtensor", "step_ms"),
    ("Llama on 2 stages, against PyTorch", "llama.pipeline", "pipelining", "step_ms"),
    ("All-gather of 64 MiB, against Open MPI", "collectives", "open_mpi", "all_gather_64MiB_ms"),
    ("All-reduce of 64 MiB, against Open MPI", "collectives", "open_mpi", "all_reduce_64MiB_ms"),
    ("Saving a checkpoint, against PyTorch", "checkpoint", "pytorch", "save_ms"),
    ("Loading a checkpoint, against PyTorch", "checkpoint", "pytorch", "load_ms"),
    ("Embedding lookup, against PyTorch", "embedding", "pytorch", "lookup_ms"),
    ("Embedding step, against TorchRec", "embedding", "torchrec", "rowwise_step_ms"),
    ("With power-law ids, against TorchRec", "embedding", "torchrec", "power_law_step_ms"),
]


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return float(f"{value:.5g}")


def speed(figures: Figures, path: str, peer: str, key: str) -> float:
    for name in path.split("."):
        figures = figures[name]
    return float(figures[peer][key] / figures[key])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*WORKLOADS, "all"])
    parser.add_argument("--programs", type=Path, required=True)
    parser.add_argument("--python", type=Path, help="one that has PyTorch")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    runner = Runner(arguments.programs, arguments.python, not arguments.no_peers)
    results = {}
    for name in WORKLOADS if arguments.workload == "all" else [arguments.workload]:
        table, results[name] = WORKLOADS[name](runner)
        print_table(table)
        print(json.dumps({"workload": name, **rounded(results[name])}), flush=True)
    if arguments.workload == "all" and runner.has_peers:
        bars = {title: speed(results, *bar) for title, *bar in BARS}
        path = arguments.programs / "ratios.svg"
        path.write_text(chart.draw(bars))
        print(f"== The chart is {path}", file=sys.stderr)


if __name__ == "__main__":
    main()
