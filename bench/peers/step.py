"""The `step` workload on FSDP2 or DDP: forward reads nothing, and backward writes each gradient."""

import sys
from collections.abc import Sequence
from typing import Any

import common
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


class WriteGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        context.kinds = [(p.shape, p.dtype) for p in parameters]
        return x.clone()

    @staticmethod
    def backward(context: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return incoming[0], *(
            torch.full(shape, 1e-3, dtype=dtype, device=common.DEVICE)
            for shape, dtype in context.kinds
        )


class Unit(nn.Module):
    def __init__(self, shapes: Sequence[common.Shape], blocks: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.own = nn.ParameterList(nn.Parameter(torch.randn(s) * 0.02) for s in shapes)
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = WriteGradients.apply(x, *self.own)
        for block in self.blocks:
            x = block(x)
        return x


def distribute(model: Unit, kind: str) -> nn.Module:
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = dist.init_device_mesh(common.DEVICE.type, (common.RANKS,))
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def measure() -> dict[str, float]:
    blocks = [Unit(common.BLOCK) for _ in range(common.LAYERS)]
    model = distribute(Unit(common.ROOT, blocks).to(common.DEVICE), sys.argv[1])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        model(torch.ones(1, device=common.DEVICE, requires_grad=True)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        common.barrier()

    return {"step_ms": common.median_ms(step, 7, warmups=2), "peak_mib": common.peak_mib()}


common.run(measure)
