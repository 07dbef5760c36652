"""Drawing tokens so that a completion follows from its own seed, whatever shares its batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Sampler:
    """By the Gumbel-max trick, in which rounding changes a draw only if two tokens all but tie.

    It first draws a block of the vocabulary and then a token of that, so it needs few random numbers.
    """

    def __init__(self, seeds: Sequence[int], copies: int, temperature: float) -> None:
        self._generators = [np.random.default_rng([seed, copy]) for seed in seeds for copy in range(copies)]
        self._temperature = temperature

    def draw(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's next token, and the entropy of its distribution. Temperature 0 takes the likeliest."""
        if not self._temperature:
            return logits.argmax(1), logits.new_zeros(len(logits))
        side = math.isqrt(logits.size(1) - 1) + 1
        shifted = (logits - logits.amax(1, keepdim=True)).div_(self._temperature).clamp_(min=_NEVER)
        blocks = F.pad(shifted, (0, side * side - logits.size(1)), value=_NEVER).view(-1, side, side)
        powers = blocks.exp()
        masses = powers.sum(2)
        noise = torch.from_numpy(np.stack([one.gumbel(size=(2, side)) for one in self._generators])).to(logits.device)
        block = (masses.log() + noise[:, 0]).argmax(1)
        within = (blocks[torch.arange(len(blocks)), block] + noise[:, 1]).argmax(1)
        total = masses.sum(1)
        return block * side + within, total.log() - powers.mul_(blocks).sum((1, 2)) / total


_NEVER = -80.0
"""Below this a CPU slows down over denormal numbers. No Gumbel noise makes up for it."""
