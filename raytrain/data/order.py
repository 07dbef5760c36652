"""Which sample stands at each position of the endless stream of epochs."""

from dataclasses import dataclass

from raytrain.core.seeds import derive_seed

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
