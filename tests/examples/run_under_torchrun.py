#!/usr/bin/env python3
"""run_under_torchrun.py TRAINER: torchrun gives the bits of threads, also across a restart."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

TRAINING = "--layers 2 --heads 3 --width 39 --seq 7 --steps 300 --dropout 0.1 --sample-tokens 0"

# In the first attempt, rank 1 is killed once there is a checkpoint.
FLAKY = """
if [ "$TORCHELASTIC_RESTART_COUNT$RANK" = 01 ]; then
  (until [ -d "$RUN/step-10" ]; do sleep 0.01; done; kill -KILL $$) &
fi
exec "$@"
"""


def main(folder: Path) -> None:
    training = [sys.argv[1], "--text", __file__, *TRAINING.split(), "--timeout", "60"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--no-python"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"]

    def run(name: str, *command: str | Path) -> tuple[bytes, str]:
        done = subprocess.run(
            [*command, "--export", folder / name],
            env=os.environ | {"RUN": str(folder / "run")},
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return (folder / name / "model.safetensors").read_bytes(), done.stdout

    expected, _ = run("threads", *training, "--ranks", "2")
    weights, output = run("plain", *torchrun, *training)
    assert weights == expected and "ranks: 3," in output

    saving = ["--checkpoint", folder / "run", "--save-every", "10", "--resume"]
    (folder / "flaky").write_text(FLAKY)  # in an argument, torchrun would turn $$ into $
    flaky = ["--max-restarts=1", "sh", folder / "flaky"]
    weights, output = run("restarted", *torchrun, *flaky, *training, *saving)
    assert weights == expected and "resumed from" in output
    print("torchrun gives the same bits as threads, also across a restart")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
