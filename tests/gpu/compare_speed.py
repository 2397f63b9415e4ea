"""Times the `step` and `optimizer` workloads on one GPU, beside PyTorch's on the same one."""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

LAUNCH = Path(__file__).resolve().parents[2] / "bench/peers/launch.py"
# The peer's argument, and what it then runs.
PEERS = {"step": ("fsdp2", "FSDP2"), "optimizer": ("together", "clip, fused AdamW and cast")}


def figures_of(*command: str) -> dict[str, float]:
    on_loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, env=os.environ | on_loopback, stdout=subprocess.PIPE, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{' '.join(command)} ended with status {done.returncode}")
    # NCCL may print too.
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("{"))
    return json.loads(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="bench/step_cuda.cu, built")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on the CPU")
    options = parser.parse_args()
    size, device = (["--small"], "cpu") if options.rehearse else ([], "cuda")

    ours = figures_of(options.program, *size)
    launch = [sys.executable, "-B", str(LAUNCH), "--ranks=1", f"--device={device}", *size]
    print(f"PyTorch {importlib.metadata.version('torch')}, on {device}")
    for workload, (argument, peer) in PEERS.items():
        own_ms = ours[f"{workload}_ms"]
        print(f"{workload}: shardlib {own_ms:.3f} ms", flush=True)
        peer_ms = figures_of(*launch, workload, argument)[f"{workload}_ms"]
        print(f"  {peer} {peer_ms:.3f} ms, which is {peer_ms / own_ms:.2f} times as long")


if __name__ == "__main__":
    main()
