"""The `embedding` workloads on TorchRec: FBGEMM's fused row-wise Adagrad, and gloo's exchange.

It updates during the backward pass, so it neither clips nor skips. Its ids are 32-bit and
unchecked.
"""

from typing import NamedTuple

import common
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

RUNS, WARMUPS = 11, 3
SAMPLES = 2048  # of one rank
FASTEST_KERNELS = {
    "bounds_check_mode": BoundsCheckMode.NONE,
    "embedding_table_index_type": torch.int32,
    "embedding_table_offset_type": torch.int32,
}


class TableUse(NamedTuple):
    """As in embedding.cpp."""

    rows: int
    width: int
    shortest_bag: int
    longest_bag: int
    exponent: float = 0


Workload = dict[str, TableUse]

UNIFORM = {f"t{i}": TableUse(1_000_000, 64, 20, 20) for i in range(8)}
POWER_LAW = {
    "t0": TableUse(4_000_000, 64, 1, 79, 1.05),
    "t1": TableUse(2_000_000, 128, 1, 39, 1.05),
    "t2": TableUse(1_000_000, 32, 1, 119, 1.05),
    "t3": TableUse(500_000, 64, 1, 39, 1.05),
    "t4": TableUse(100_000, 128, 1, 19, 1.05),
    "t5": TableUse(20_000, 32, 1, 9, 1.05),
    "t6": TableUse(1000, 16, 1, 3, 1.05),
    "t7": TableUse(50, 16, 1, 1, 1.05),
}


def sharded_tables(workload: Workload) -> DistributedModelParallel:
    configs = [
        torchrec.EmbeddingBagConfig(use.rows, use.width, name=name, feature_names=[name])
        for name, use in workload.items()
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.01})
    constraints = {
        name: ParameterConstraints(
            sharding_types=["table_wise", "column_wise"],
            compute_kernels=["fused"],
            pooling_factors=[(use.shortest_bag + use.longest_bag) / 2],
        )
        for name, use in workload.items()
    }
    topology = Topology(world_size=2, compute_device="cpu")
    planner = EmbeddingShardingPlanner(topology, batch_size=SAMPLES, constraints=constraints)
    sharders = [EmbeddingBagCollectionSharder(fused_params=FASTEST_KERNELS)]
    plan = planner.collective_plan(tables, sharders, dist.group.WORLD)
    return DistributedModelParallel(
        tables, device=torch.device("cpu"), plan=plan, sharders=sharders
    )


def draw_ids(use: TableUse, count: int) -> torch.Tensor:
    if use.exponent == 0:
        return torch.randint(use.rows, (count,))
    shares = torch.arange(1, use.rows + 1, dtype=torch.float64) ** -use.exponent
    return torch.multinomial(shares, count, replacement=True) * 2_654_435_761 % use.rows


def draw_batches(workload: Workload, count: int) -> list[torchrec.KeyedJaggedTensor]:
    lengths, ids = [], []
    for use in workload.values():
        lengths.append(torch.randint(use.shortest_bag, use.longest_bag + 1, (count, SAMPLES)))
        sizes = lengths[-1].sum(dim=1).tolist()
        ids.append(draw_ids(use, sum(sizes)).split(sizes))
    return [
        torchrec.KeyedJaggedTensor(list(workload), torch.cat(values).int(), lengths=bags.int())
        for *values, bags in zip(*ids, torch.cat(lengths, dim=1), strict=True)
    ]


def forward_ms(tables: DistributedModelParallel, workload: Workload) -> float:
    batches = iter(draw_batches(workload, WARMUPS + RUNS))
    with torch.no_grad():
        return common.median_ms(lambda: tables(next(batches)).wait().values(), RUNS, WARMUPS)


def time_steps(
    name: str, tables: DistributedModelParallel, workload: Workload
) -> dict[str, object]:
    drawn = draw_batches(workload, WARMUPS + RUNS)
    batches = iter(drawn)
    gradients = torch.randn(SAMPLES, sum(use.width for use in workload.values()))

    def step() -> None:
        tables(next(batches)).wait().values().backward(gradients)

    ids = drawn[0].values()
    return {
        f"{name}_ms": common.median_ms(step, RUNS, WARMUPS),
        name: {"ids": len(ids), "distinct_ids": len(ids.unique())},
    }


def measure() -> dict[str, object]:
    torch.manual_seed(dist.get_rank())
    tables = sharded_tables(UNIFORM)
    figures: dict[str, object] = {"forward_ms": forward_ms(tables, UNIFORM)}
    figures |= time_steps("rowwise_step", tables, UNIFORM)
    del tables
    return figures | time_steps("power_law_step", sharded_tables(POWER_LAW), POWER_LAW)


common.run(measure)
