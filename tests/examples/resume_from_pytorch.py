#!/usr/bin/env python3
"""resume_from_pytorch.py PROGRAM: a run of FSDP2 on 2 ranks goes on here on 3, as in PyTorch.

PROGRAM is examples/from_pytorch.cpp, which has the same network, data and settings.
"""

import copy
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard

RANKS, BATCH, INPUTS, OUTPUTS, WARMUP = 2, 6, 7, 5, 10
TOLERANCE = 1e-5
Edit = Callable[[dict[str, Any]], object]


def zeroed(*keys: str) -> Edit:
    """The state is then what an optimizer has if it does not load these."""
    return lambda optim: [state[key].zero_() for state in optim["state"].values() for key in keys]


def changed(**settings: object) -> Edit:
    return lambda optim: optim["param_groups"][1].update(settings)


def rewound(optim: dict[str, Any]) -> None:
    """The rate goes back with the count, or else the resume would refuse it."""
    zeroed("step")(optim)
    for group in optim["param_groups"]:
        group["lr"] = group["initial_lr"] / WARMUP


MUST_DIFFER = {
    "no first moments": zeroed("exp_avg"),
    "no second moments": zeroed("exp_avg_sq"),
    "no step count": rewound,
}
MUST_BE_REFUSED: dict[str, Edit] = {
    "with beta2 0.999, but this AdamW has 0.95": changed(betas=(0.9, 0.999)),
    "with eps 1e-06": changed(eps=1e-6),
    "'0.bias' with weight_decay 0.1": changed(weight_decay=0.1),
    "with lr 0.5": changed(initial_lr=0.5),
    "with lr 0.05 after 3 steps, but this AdamW has 0.02": changed(lr=0.05),
    "with amsgrad": changed(amsgrad=True),
    "with maximize": changed(maximize=True),
    "the weight decay of Adam": changed(decoupled_weight_decay=False, weight_decay=0.1),
    "no count of steps": lambda optim: optim["state"]["2.bias"]["step"].fill_(2.5),
    "missing 'app.optim.state.2.bias.exp_avg'": lambda optim: optim["state"].pop("2.bias"),
    "has no state of AdamW": lambda optim: optim.clear(),
}
EDITS = MUST_DIFFER | MUST_BE_REFUSED


def train(rank: int, folder: Path) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(INPUTS, 13), nn.Tanh(), nn.Linear(13, OUTPUTS))
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    groups = [
        {"params": [p for p in model.named_parameters() if p[1].ndim == 2]},
        {"params": [p for p in model.named_parameters() if p[1].ndim < 2], "weight_decay": 0},
    ]
    rate = numpy.float64(0.05)  # as a sweep or a schedule from NumPy leaves it
    adamw = torch.optim.AdamW(groups, lr=rate, betas=(0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(adamw, lambda step: (step + 1) / WARMUP)

    def take_step(first_sample: int) -> float:
        samples = torch.arange(first_sample + rank, first_sample + BATCH, RANKS).double()
        data = torch.outer(samples + 1, torch.arange(INPUTS + OUTPUTS) + 2.0).sin().float()
        loss = nn.functional.mse_loss(model(data[:, :INPUTS]), data[:, INPUTS:])
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        schedule.step()
        dist.all_reduce(total := loss.detach())
        return total.item() / RANKS

    def state(**options: bool) -> dict[str, Any]:
        weights, optim = get_state_dict(model, adamw, options=StateDictOptions(**options))
        return {"app": {"model": weights, "optim": optim, "schedule": schedule.state_dict()}}

    for step in range(3):
        take_step(100 + step * BATCH)
    dcp.save(state(), checkpoint_id=folder / "sharded")
    dcp.save(state(flatten_optimizer_state_dict=True), checkpoint_id=folder / "flattened")
    torch.save(state(full_state_dict=True), folder / f"whole-{rank}.pt")
    plain = {"model": model.state_dict(), "optim": adamw.state_dict()}
    dcp.save({"app": plain}, checkpoint_id=folder / "numbered")
    for name, edit in EDITS.items():
        edited = copy.deepcopy(state())
        edit(edited["app"]["optim"])
        dcp.save(edited, checkpoint_id=folder / f"edit-{[*EDITS].index(name)}")
    losses = [take_step(step * BATCH) for step in range(3)]
    torch.save((losses, state(full_state_dict=True)["app"]["model"]), folder / f"end-{rank}.pt")
    dist.destroy_process_group()


def resume(checkpoint: Path) -> subprocess.CompletedProcess[str]:
    command = [sys.argv[1], checkpoint, checkpoint.with_name("export")]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def errors_after(checkpoint: Path) -> torch.Tensor:
    """The worst relative error of the losses, and that of the weights. A NaN stays one."""
    done = resume(checkpoint)
    assert done.returncode == 0, done.stderr
    losses, weights = torch.load(checkpoint.with_name("end-0.pt"))
    our_losses = torch.tensor([float(line.split()[-1]) for line in done.stdout.splitlines()])
    ours = load_file(checkpoint.with_name("export") / "model.safetensors")
    assert ours.keys() == weights.keys() and len(our_losses) == len(losses)
    of_tensors = torch.stack([(ours[name] - w).norm() / w.norm() for name, w in weights.items()])
    return torch.stack([(our_losses / torch.tensor(losses) - 1).abs().max(), of_tensors.max()])


def main(folder: Path) -> None:
    torch.multiprocessing.start_processes(train, (folder,), RANKS, start_method="fork")
    for name in "sharded", "flattened", "numbered", "whole-0.pt":
        errors = errors_after(folder / name)
        print(f"from {name}: losses within {errors[0]:.1e}, weights within {errors[1]:.1e}")
        assert (errors <= TOLERANCE).all()
    assert resume(folder / "sharded").stdout.startswith("step 4 ")
    for number, name in enumerate(EDITS):
        if name in MUST_DIFFER:
            errors = errors_after(folder / f"edit-{number}")
            print(f"with {name}: losses off by {errors[0]:.1e}, weights by {errors[1]:.1e}")
            assert (errors > 100 * TOLERANCE).all()
        else:
            done = resume(folder / f"edit-{number}")
            assert done.returncode == 1 and name in done.stderr, (name, done.stderr)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
