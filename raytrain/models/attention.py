"""Causal self-attention, with grouped queries and rotary positions where a model asks for them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Rotary(nn.Module):
    """Turns each pair of a head's features by an angle that grows with the position."""

    cos: Tensor
    sin: Tensor

    def __init__(self, head_width: int, max_length: int, theta: float) -> None:
        super().__init__()
        self.head_width, self.max_length, self.theta = head_width, max_length, theta
        self.register_buffer("cos", torch.empty(max_length, head_width // 2), persistent=False)
        self.register_buffer("sin", torch.empty(max_length, head_width // 2), persistent=False)
        if not self.cos.is_meta:
            self.reset_buffers()

    def reset_buffers(self) -> None:
        frequencies = 1 / self.theta ** (torch.arange(0, self.head_width, 2) / self.head_width)
        angles = torch.outer(torch.arange(self.max_length), frequencies)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, x: Tensor) -> Tensor:
        cos, sin = self.cos[: x.size(-2)], self.sin[: x.size(-2)]
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(
        self, hidden: int, heads: int, kv_heads: int, *, bias: bool, dropout: float, rotary: Rotary | None = None
    ) -> None:
        super().__init__()
        self.head_width = hidden // heads
        self.grouped = kv_heads != heads
        self.dropout = dropout
        self.rotary = rotary
        self.query = nn.Linear(hidden, hidden, bias)
        self.key = nn.Linear(hidden, kv_heads * self.head_width, bias)
        self.value = nn.Linear(hidden, kv_heads * self.head_width, bias)
        self.out = nn.Linear(hidden, hidden, bias)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        # The number of heads follows from the projections' width, so a rank that holds some of them runs this as it is.
        query, key, value = (
            project(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        if self.rotary:
            query, key = self.rotary(query), self.rotary(key)
        mixed = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=None if attention_mask is None else _visible(attention_mask),
            is_causal=attention_mask is None,
            dropout_p=self.dropout if self.training else 0.0,
            enable_gqa=self.grouped,
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


def _visible(attention_mask: Tensor) -> Tensor:
    """A position sees the earlier ones that are not padding, and always itself, so that no row is empty."""
    positions = torch.arange(attention_mask.size(1), device=attention_mask.device)
    earlier, itself = positions[:, None] > positions, positions[:, None] == positions
    return (earlier & attention_mask[:, None, None, :].bool()) | itself
