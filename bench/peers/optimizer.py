"""The `optimizer` workload on PyTorch: each rank's half of the rows of GPT-2 124M."""

import common
import torch


def measure() -> dict[str, float]:
    shapes = common.ROOT + common.BLOCK * common.LAYERS
    halves = [torch.nn.Parameter(torch.randn((rows + 1) // 2, *rest)) for rows, *rest in shapes]
    for half in halves:
        half.grad = torch.randn_like(half)
    adamw = torch.optim.AdamW(halves, fused=True)
    parts = {
        "clip_ms": lambda: torch.nn.utils.clip_grad_norm_(halves, 1.0, foreach=True),
        "adamw_ms": adamw.step,
        "cast_ms": lambda: [half.detach().bfloat16() for half in halves],
    }
    figures = {name: common.median_ms(work, 7) for name, work in parts.items()}
    return {"optimizer_ms": sum(figures.values()), **figures}


common.run(measure)
