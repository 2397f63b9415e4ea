"""launch.py PEER [ARGUMENT...]: runs a peer on two ranks that meet through a file, not a port."""

import os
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
        meeting = {"STORE_FILE": f"{folder}/store"}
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
