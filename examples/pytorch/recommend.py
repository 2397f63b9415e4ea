"""Learns which users like which baskets of items, with two embedding tables that stay sharded.

torchrun --standalone --nproc-per-node 2 examples/pytorch/recommend.py
"""

import shardlib.torch as slt
import torch
from torch import nn

USERS, ITEMS, WIDTH, BATCH = 1000, 500, 16, 256


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = nn.Embedding(USERS, WIDTH, sparse=True)
        self.items = nn.EmbeddingBag(ITEMS, WIDTH, sparse=True)
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users: torch.Tensor, baskets: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([self.users(users), self.items(baskets)], 1))[:, 0]


def loss_of_a_batch(model: Recommender, device: torch.device) -> torch.Tensor:
    """Even users like baskets of mostly even items, and odd users the others."""
    users = torch.randint(USERS, (BATCH,), device=device)
    baskets = torch.randint(ITEMS, (BATCH, 3), device=device)
    likes = users % 2 == (baskets % 2).sum(1) // 2
    return nn.functional.binary_cross_entropy_with_logits(model(users, baskets), likes.float())


def main() -> None:
    device = slt.init()
    torch.manual_seed(slt.rank())
    with torch.device("meta"):
        model = Recommender()
    slt.fully_shard(model, tables=[model.users, model.items])
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)

    rows = torch.optim.SparseAdam([model.users.weight, model.items.weight], lr=0.03)
    rest = slt.AdamW(model.head.parameters(), lr=0.01)
    for step in range(1, 201):
        loss = loss_of_a_batch(model, device)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in (rows, rest):
            optimizer.step()
            optimizer.zero_grad()
        mean = slt.mean(loss)
        if slt.rank() == 0 and step % 50 == 0:
            print(f"step {step}: loss {mean:.4f}")


if __name__ == "__main__":
    main()
