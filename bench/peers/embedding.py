"""The `embedding` workload on PyTorch: each rank's half of the tables, with no exchange."""

import common
import torch

ROWS = 1_000_000
RUNS = 11


def measure() -> dict[str, float]:
    tables = [torch.nn.EmbeddingBag(ROWS, 64, mode="sum", sparse=True) for _ in range(4)]
    adagrad = torch.optim.Adagrad([table.weight for table in tables])
    batches = iter(torch.randint(ROWS, (2 * (RUNS + 1), len(tables), 4096, 20)))

    def look_up() -> list[torch.Tensor]:
        return [table(ids) for table, ids in zip(tables, next(batches), strict=True)]

    def step() -> None:
        torch.stack([pooled.sum() for pooled in look_up()]).sum().backward()
        adagrad.step()
        adagrad.zero_grad()

    with torch.no_grad():
        lookup_ms = common.median_ms(look_up, RUNS)
    return {"lookup_ms": lookup_ms, "adagrad_step_ms": common.median_ms(step, RUNS)}


common.run(measure)
