"""Starts the benchmark programs and their peers, and reads what they print."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

PEERS = Path(__file__).resolve().with_name("peers")
STREAMING_FLAGS = ("--benchmark_filter=streaming", "--benchmark_format=json")


def output_of(command: Sequence[str | Path]) -> str:
    print("== Running", " ".join(Path(word).name for word in command), file=sys.stderr, flush=True)
    one_thread_on_loopback = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command,
        env=os.environ | one_thread_on_loopback,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}\nThat ended with status {done.returncode}.")
    return done.stdout


def mpirun(medium: str) -> list[str]:
    """Two ranks of Open MPI, over its shared memory ("vader") or over "tcp"."""
    settings = {"btl": f"self,{medium}", "btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo"}
    words = [word for name, value in settings.items() for word in ("--mca", name, value)]
    only_tcp = ["--mca", "pml", "ob1"] if medium == "tcp" else []
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2", *words, *only_tcp]


@dataclass
class Runner:
    programs: Path
    python: Path | None
    has_peers: bool
    bytes_per_ms: float = 0

    def benchmark(self, name: str, launcher: Sequence[str] = ()) -> dict[str, Figures]:
        """The counters of a Google Benchmark program, by the name of the benchmark."""
        text = output_of([*launcher, self.programs / f"{name}_bench", "--benchmark_format=json"])
        runs = json.loads(text)["benchmarks"]
        for run in runs:
            if run.get("error_occurred"):
                sys.exit(f"{run['name']} failed: {run['error_message']}")
        return {run["name"].split("/iterations")[0]: run for run in runs}

    def limit_ms(self, least_bytes: float) -> float:
        """How long a rank needs to read or write that many, at this machine's streaming rate."""
        if not self.bytes_per_ms:
            text = output_of([self.programs / "step_bench", *STREAMING_FLAGS])
            (run,) = json.loads(text)["benchmarks"]
            self.bytes_per_ms = run["bytes"] / run["median_ms"]
        return least_bytes / self.bytes_per_ms

    def sweep(self, library: str, *command: str | Path) -> dict[str, float]:
        """The milliseconds of each row that a collective benchmark prints."""
        rows = [line.split() for line in output_of(command).splitlines() if line[0] != "#"]
        return {f"{library}/{row[0]}/{row[2]}": float(row[3]) / 1e3 for row in rows}

    def pytorch(self, script: str, *arguments: str) -> Figures:
        assert self.python is not None
        command: list[str | Path] = [
            self.python,
            "-B",
            PEERS / "launch.py",
            script,
            *arguments,
        ]
        figures: Figures = json.loads(output_of(command).splitlines()[-1])
        return figures
