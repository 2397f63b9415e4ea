"""The `embedding` workload on TorchRec: FBGEMM's fused row-wise Adagrad, and gloo's exchange."""

import common
import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

ROWS = 1_000_000
RUNS = 11
NAMES = [f"t{i}" for i in range(8)]
BAGS = len(NAMES) * 2048


def sharded_tables() -> DistributedModelParallel:
    configs = [
        torchrec.EmbeddingBagConfig(ROWS, 64, name=name, feature_names=[name]) for name in NAMES
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.01})
    fused = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    planner = EmbeddingShardingPlanner(
        Topology(world_size=2, compute_device="cpu"), constraints=dict.fromkeys(NAMES, fused)
    )
    sharders = [EmbeddingBagCollectionSharder()]
    plan = planner.collective_plan(tables, sharders, dist.group.WORLD)
    return DistributedModelParallel(
        tables, device=torch.device("cpu"), plan=plan, sharders=sharders
    )


def measure() -> dict[str, float]:
    torch.manual_seed(dist.get_rank())
    tables = sharded_tables()
    lengths = torch.full((BAGS,), 20)
    batches = iter(torch.randint(ROWS, (2 * (RUNS + 1), BAGS * 20)))

    def forward() -> torch.Tensor:
        batch = torchrec.KeyedJaggedTensor(NAMES, next(batches), lengths=lengths)
        return tables(batch).wait().values()

    with torch.no_grad():
        forward_ms = common.median_ms(forward, RUNS)
    step_ms = common.median_ms(lambda: forward().sum().backward(), RUNS)
    return {"forward_ms": forward_ms, "rowwise_step_ms": step_ms}


common.run(measure)
