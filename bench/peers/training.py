"""A whole training step of a transformers language model, which `gpt` and `llama` share."""

from collections.abc import Callable, Iterable
from typing import Any

import common
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

# Without instructions for it, PyTorch's bf16 products take twenty times as long as its fp32 ones.
HAS_BF16 = bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
DTYPE = torch.bfloat16 if HAS_BF16 else torch.float32
POSITIONS = 256


def shard_with_fsdp2(
    model: Any, blocks: Iterable[Any], mesh: Any = None, **options: object
) -> None:
    mesh = mesh or dist.init_device_mesh("cpu", (common.RANKS,))
    precision = MixedPrecisionPolicy(DTYPE, torch.float32)
    for unit in [*blocks, model]:
        fully_shard(unit, mesh=mesh, mp_policy=precision, **options)


def compute_under_autocast(model: Any) -> None:
    model.forward = torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16)(model.forward)


def clip(model: Any) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)


def figures_of(step: Callable[[], None]) -> dict[str, float]:
    step_ms = common.median_ms(step, 5)
    return {"step_ms": step_ms, "peak_mib": common.peak_mib(), "bits": 8 * DTYPE.itemsize}


def time_steps(
    model: Any,
    optimizer: Any,
    vocabulary: int,
    data_ranks: int = common.RANKS,
    clip: Callable[[Any], None] = clip,
) -> dict[str, float]:
    """A step has as many samples as there are ranks, and they are dealt to the data ranks."""
    torch.manual_seed(1 + dist.get_rank() % data_ranks)

    def step() -> None:
        tokens = torch.randint(vocabulary, (common.RANKS // data_ranks, POSITIONS))
        model(tokens, labels=tokens).loss.backward()
        clip(model)
        optimizer.step()
        optimizer.zero_grad()

    return figures_of(step)
