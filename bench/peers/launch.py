"""Runs a peer's ranks. PyTorch's meet through a file."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="for step and optimizer"
    )
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the script")
    parser.add_argument("peer")
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    script = Path(__file__).with_name(f"{options.peer}.py")
    command = [sys.executable, "-B", str(script), *options.arguments]
    settings = {
        "WORLD_SIZE": str(options.ranks),
        "LOCAL_WORLD_SIZE": str(options.ranks),
        "PEER_DEVICE": options.device,
        "PEER_SIZE": "small" if options.small else "full",
    }
    with tempfile.TemporaryDirectory() as folder:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            free_port = probe.getsockname()[1]
        meeting = {"STORE_FILE": f"{folder}/store"}
        meeting |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port)}  # for shardlib's
        ranks = [
            subprocess.Popen(command, env=os.environ | settings | meeting | {"RANK": str(rank)})
            for rank in range(options.ranks)
        ]
        failed = False
        while not failed and any(rank.returncode is None for rank in ranks):
            process, status = os.wait()
            for rank in ranks:
                if rank.pid == process:
                    rank.returncode = os.waitstatus_to_exitcode(status)
            failed = status != 0
        for rank in ranks:
            rank.kill()
    sys.exit(failed)


main()
