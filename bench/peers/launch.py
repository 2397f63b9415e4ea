"""Runs a peer's ranks. PyTorch's meet through a file."""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """The kernel deals a bound port to nobody else, yet rank 0 may listen on it while we do not."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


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
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        meeting = {"STORE_FILE": f"{folder}/store"}
        meeting |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}  # for shardlib's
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
