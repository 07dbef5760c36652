"""Shuffling: which sample stands at each position of the endless stream of epochs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.core.seeds import derive_seed

_MIX_PERIOD = 10_000
_ROUNDS = 6
_MASK_64 = (1 << 64) - 1


@dataclass(frozen=True)
class SampleOrder:
    """A shuffle that stores no table, so any position costs the same to look up."""

    samples: int
    seed: int
    shuffle: bool

    def __getitem__(self, position: int) -> int:
        epoch, index = divmod(position, self.samples)
        if not self.shuffle:
            return index
        key = derive_seed(self.seed, "epoch", epoch)
        half_bits = ((self.samples - 1).bit_length() + 1) // 2
        # The network permutes a power of four. Following its cycle back into range permutes the samples alone.
        while (index := _feistel(index, half_bits, key)) >= self.samples:
            pass
        return index


class Mixture:
    """Which part a position draws from, and the how-manieth draw from that part it is.

    The positions repeat one evenly spread pattern, so here too any position costs the same.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        relative = [weight / max(weights) for weight in weights]
        quotas = [max(1, round(_MIX_PERIOD * share / sum(relative))) for share in relative]
        self._quotas = [quota // math.gcd(*quotas) for quota in quotas]
        draws = [(part, draw) for part, quota in enumerate(self._quotas) for draw in range(quota)]
        self._pattern = sorted(draws, key=lambda one: (one[1] + 0.5) / self._quotas[one[0]])

    def draws_before(self, position: int, part: int) -> int:
        rounds, place = divmod(position, len(self._pattern))
        return rounds * self._quotas[part] + sum(drawn == part for drawn, _ in self._pattern[:place])

    def __getitem__(self, position: int) -> tuple[int, int]:
        rounds, place = divmod(position, len(self._pattern))
        part, draw = self._pattern[place]
        return part, rounds * self._quotas[part] + draw


def _feistel(value: int, half_bits: int, key: int) -> int:
    left, right = divmod(value, 1 << half_bits)
    for round_number in range(_ROUNDS):
        left, right = right, left ^ (_scramble(key + right * _ROUNDS + round_number) >> (64 - half_bits))
    return left << half_bits | right


def _scramble(value: int) -> int:
    """SplitMix64's output function."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK_64
    return value ^ value >> 31
