"""A stack of feed-forward blocks that learns a fixed random function. It knows nothing of parallelism."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.up = nn.Linear(hidden, 4 * hidden)
        self.down = nn.Linear(4 * hidden, hidden)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, layers, hidden):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(hidden) for _ in range(layers)))

    def forward(self, x):
        return self.blocks(x)


class Sequences(torch.utils.data.Dataset):
    """raytrain seeds the generator before each sample, so these are the same on any layout."""

    def __init__(self, length, hidden, size=100_000):
        self.length, self.size = length, size
        self.mixing = torch.randn(hidden, hidden) / hidden**0.5

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x = torch.randn(self.length, len(self.mixing))
        return x, torch.tanh(x @ self.mixing)
