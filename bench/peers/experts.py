"""bench/experts.cpp in PyTorch: a sort, all_to_all_single and indexing."""

import common
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_to_all_single

EXPERTS, TOP_K = 8, 2
TOKENS = WIDTH = 4096 if common.WIDTH > 4 else 16


def exchange(rows: torch.Tensor, received: list[int], sent: list[int]) -> torch.Tensor:
    """This form of the collective has a backward pass."""
    return all_to_all_single(rows, received, sent, dist.distributed_c10d._get_default_group())


def layer(tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Its experts are the identity, but their rows are grouped as products would need them."""
    choices = ids.flatten()
    order = choices.argsort(stable=True)
    counts = choices.bincount(minlength=EXPERTS)
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts)
    sent, received = (each.view(common.RANKS, -1).sum(1).tolist() for each in (counts, arriving))
    own_experts = torch.arange(EXPERTS // common.RANKS).repeat(common.RANKS)
    by_expert = own_experts.repeat_interleave(arriving).argsort(stable=True)

    rows = exchange(tokens.index_select(0, order // TOP_K), received, sent)
    results = rows.index_select(0, by_expert)
    returned = exchange(results.index_select(0, by_expert.argsort()), sent, received)
    # This is several times as fast as indexing and then bmm, index_add or a product and a sum.
    return torch.nn.functional.embedding_bag(
        order.argsort().view_as(ids), returned, mode="sum", per_sample_weights=weights.bfloat16()
    )


def measure() -> dict[str, float]:
    torch.manual_seed(dist.get_rank())
    tokens = torch.rand(TOKENS, WIDTH).bfloat16().requires_grad_()
    ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K).indices
    weights = torch.full((TOKENS, TOP_K), 1 / TOP_K, requires_grad=True)

    def train() -> None:
        torch.autograd.grad(layer(tokens, ids, weights), (tokens, weights), tokens)

    with torch.no_grad():
        assert torch.equal(layer(tokens, ids, weights), tokens)
        forward_ms = common.median_ms(lambda: layer(tokens, ids, weights), 7)
    return {"forward_ms": forward_ms, "training_ms": common.median_ms(train, 5)}


common.run(measure)
