"""Small models of odd sizes. Called with a rank, one draws a batch and returns its loss."""

import torch
from harness import DEVICE
from torch import nn

WIDTH, WORDS = 13, 29


def tokens(*shape):
    return torch.randint(1, WORDS, shape or (2, 5)).to(DEVICE)


def features(*shape):
    return torch.randn(shape or (3, WIDTH)).to(DEVICE)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 19)
        self.down = nn.Linear(19, WIDTH, bias=False)
        self.scale = nn.Parameter(torch.tensor(0.9))

    def forward(self, x):
        return x + self.scale * self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """A language model. `through(blocks, x, rank)` replaces the loop over its blocks."""

    def __init__(self, through=None, block=Block, depth=3):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, WORDS)
        self.through = through or in_turn

    def forward(self, rank):
        x = self.through(self.blocks, self.embedding(tokens()), rank)
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), tokens().flatten())


def in_turn(blocks, x, _rank=None):
    for block in blocks:
        x = block(x)
    return x
