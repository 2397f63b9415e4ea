"""The `transfer` workload on DTensor: GPT-2 124M, from row shards to column shards."""

import common
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor


def measure() -> dict[str, float]:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    tensors = [
        distribute_tensor(torch.rand(shape), mesh, [Shard(0)], src_data_rank=None)
        for shape in common.ROOT + common.BLOCK * common.LAYERS
    ]

    def to_columns() -> list[torch.Tensor]:
        return [rows.redistribute(mesh, [Shard(rows.ndim - 1)]).to_local() for rows in tensors]

    return {"dtensor_ms": common.median_ms(to_columns, 5)}


common.run(measure)
