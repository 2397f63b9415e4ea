"""The `collectives` workload on gloo. Its all-reduce works in place, as it has no other form."""

import common
import torch
import torch.distributed as dist


def time_size(size: int) -> dict[str, float]:
    full, out, half = torch.ones(size // 4), torch.ones(size // 4), torch.ones(size // 8)
    zeros = torch.zeros(size // 4)
    calls = {
        "all_gather": lambda: dist.all_gather_into_tensor(out, half),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(half, full),
        "all_reduce": lambda: dist.all_reduce(zeros),
        "all_to_all": lambda: dist.all_to_all_single(out, full),
    }
    runs = 7 if size > 1 << 20 else 61
    return {f"{name}/{size}": common.median_ms(call, runs) for name, call in calls.items()}


common.run(lambda: time_size(4 << 10) | time_size(1 << 20) | time_size(64 << 20))
