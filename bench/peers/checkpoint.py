"""The `checkpoint` workload on torch.distributed.checkpoint: three copies of GPT-2 124M."""

import os
from pathlib import Path

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor


def measure() -> dict[str, float]:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    path = Path(os.environ["BENCH_FOLDER"], "pytorch")
    state = {
        f"{kind}.{i}": distribute_tensor(torch.rand(shape), mesh, [Shard(0)], src_data_rank=None)
        for kind in "pmv"
        for i, shape in enumerate(common.ROOT + common.BLOCK * common.LAYERS)
    }
    return {
        "save_ms": common.median_ms(lambda: dcp.save(state, checkpoint_id=path), 3),
        "load_ms": common.median_ms(lambda: dcp.load(state, checkpoint_id=path), 3),
    }


common.run(measure)
