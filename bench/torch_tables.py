"""A clipped step of one large `nn.EmbeddingBag`, as a sharded table and in plain PyTorch.

Run it alone or under torchrun. The ranks share one batch, and only a single rank runs both kinds.
"""

import statistics
import time

import shardlib.torch as slt
import torch
from torch import nn, optim

ROWS, WIDTH, BAGS, IDS_IN_A_BAG, STEPS = 4_000_000, 32, 4096, 20, 17


def clip(weight: torch.Tensor) -> None:
    """PyTorch's own clip takes no sparse gradients."""
    if weight.grad.is_sparse:
        weight.grad = weight.grad.coalesce()
        values = weight.grad.values()
        values.mul_((1 / values.norm()).clamp(max=1))
    else:
        nn.utils.clip_grad_norm_([weight], 1)


def step_ms(table: nn.EmbeddingBag, optimizer: optim.Optimizer) -> float:
    ids = torch.randint(ROWS, (BAGS // slt.world_size(), IDS_IN_A_BAG))
    start = time.process_time()
    table(ids).sum().backward()
    clip(table.weight)
    optimizer.step()
    optimizer.zero_grad()
    return 1e3 * (time.process_time() - start)


def main() -> None:
    slt.init("cpu")
    torch.set_num_threads(1)
    torch.manual_seed(slt.rank())
    sharded = nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True, device="meta")
    slt.fully_shard(sharded, tables=[sharded]).reset_parameters()
    tables = {"sharded": sharded}
    if slt.world_size() == 1:
        tables["plain"] = nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True)
    for rule in (optim.SGD, optim.Adagrad, optim.SparseAdam):
        for name, table in tables.items():
            optimizer = rule(table.parameters(), lr=0.1)
            median = statistics.median(step_ms(table, optimizer) for _ in range(STEPS))
            if slt.rank() == 0:
                print(f"{rule.__name__}, {name}: {median:.1f} ms of CPU time")


if __name__ == "__main__":
    main()
