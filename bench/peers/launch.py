"""launch.py PEER [ARGUMENT...]: runs a peer on two ranks. PyTorch's meet through a file."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


def main() -> None:
    command = [
        sys.executable,
        "-B",
        str(Path(__file__).with_name(f"{sys.argv[1]}.py")),
        *sys.argv[2:],
    ]
    with tempfile.TemporaryDirectory() as folder:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            free_port = probe.getsockname()[1]
        meeting = {"STORE_FILE": f"{folder}/store", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        meeting |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port)}  # for shardlib's
        ranks = [
            subprocess.Popen(command, env=os.environ | meeting | {"RANK": rank}) for rank in "01"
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
