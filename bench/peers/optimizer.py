"""The `optimizer` workload on PyTorch: each rank's share of the rows of GPT-2 124M.

With the argument `together` it times the three parts as one, so that a GPU runs the first while the
host queues the next.
"""

import math
import sys

import common
import torch


def measure() -> dict[str, float]:
    shares = [
        torch.nn.Parameter(torch.randn(math.ceil(rows / common.RANKS), *rest, device=common.DEVICE))
        for rows, *rest in common.ROOT + common.BLOCK * common.LAYERS
    ]
    for share in shares:
        share.grad = torch.randn_like(share)
    adamw = torch.optim.AdamW(shares, fused=True)
    parts = {
        "clip_ms": lambda: torch.nn.utils.clip_grad_norm_(shares, 1.0, foreach=True),
        "adamw_ms": adamw.step,
        "cast_ms": lambda: [share.detach().bfloat16() for share in shares],
    }
    if "together" in sys.argv:
        return {"optimizer_ms": common.median_ms(lambda: [work() for work in parts.values()], 7)}
    figures = {name: common.median_ms(work, 7) for name, work in parts.items()}
    return {"optimizer_ms": sum(figures.values()), **figures}


common.run(measure)
