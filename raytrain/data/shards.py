"""A long array in memory-mapped files, checked as it is read.

A shard holds its part of the array, and then a CRC-32 for each block of that. So a read costs the check of a block or
two, and damage is found whenever it happens, also while a run trains.

A store's shard is read in place, block by block, until that has cost as much as downloading it would. So a driver,
which looks at a few samples, downloads nothing, and no first step waits for whole shards.
"""

import hashlib
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raytrain.data.cache import condemn, is_at_hand, local_file, read_spans

_BLOCK_LENGTH = 4096
_CRC = np.dtype("<u4")
_MOST_MAPPED = 512
"""Each map holds a file descriptor."""
_ROUND_TRIPS_BYTES = 8 << 20
"""What could be downloaded while a read in place waits for the store's answers."""

_Blocks = tuple[NDArray[Any], NDArray[np.uint32]]
"""Values, and the CRC of each block of them."""


class Sharded:
    """Each file is opened when it is first read."""

    def __init__(self, entry: str, name: str, described: dict[str, Any]) -> None:
        self._entry, self._name, self._shard_length = entry, name, described["shard_length"]
        self._dtype, self._length = described["arrays"][name]
        self._opened: set[int] = set()
        self._spent: Counter[int] = Counter()

    def __len__(self) -> int:
        return self._length

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        size, stop = self._shard_length, self._length if stop is None else min(stop, self._length)
        numbers = range(start // size, (stop - 1) // size + 1)
        parts = [self._checked(number, max(start - number * size, 0), stop - number * size) for number in numbers]
        return np.concatenate(parts or [np.zeros(0, np.int64)])

    def _checked(self, number: int, start: int, stop: int) -> NDArray[Any]:
        blocks = range(start // _BLOCK_LENGTH, _block_count(min(stop, self._length_of(number))))
        values, crcs = self._blocks(number, blocks)
        if any(_crc(values, place) != crc for place, crc in enumerate(crcs)):
            raise condemn(self._entry, _file_name(self._name, number))
        skipped = blocks.start * _BLOCK_LENGTH
        return values[start - skipped : stop - skipped]

    def _blocks(self, number: int, blocks: range) -> _Blocks:
        if number not in self._opened and not is_at_hand(self._entry, _file_name(self._name, number)):
            size = np.dtype(self._dtype).itemsize
            self._spent[number] += _ROUND_TRIPS_BYTES + len(blocks) * _BLOCK_LENGTH * size
            if self._spent[number] < self._length_of(number) * size:
                return self._in_place(number, blocks)
        self._opened.add(number)
        values, crcs = self._shard(number)
        return values[blocks.start * _BLOCK_LENGTH : blocks.stop * _BLOCK_LENGTH], crcs[blocks.start : blocks.stop]

    def _in_place(self, number: int, blocks: range) -> _Blocks:
        name, size = _file_name(self._name, number), np.dtype(self._dtype).itemsize
        end = self._length_of(number) * size
        spans = [
            range(blocks.start * _BLOCK_LENGTH * size, min(blocks.stop * _BLOCK_LENGTH * size, end)),
            range(end + blocks.start * _CRC.itemsize, end + blocks.stop * _CRC.itemsize),
        ]
        values, crcs = read_spans(self._entry, name, spans)
        if len(crcs) < len(spans[1]):
            raise condemn(self._entry, name)
        return np.frombuffer(values, self._dtype), np.frombuffer(crcs, _CRC)

    def _length_of(self, number: int) -> int:
        return min(self._shard_length, self._length - number * self._shard_length)

    @lru_cache(_MOST_MAPPED)  # noqa: B019 - the limit is for the whole process
    def _shard(self, number: int) -> _Blocks:
        file, length = local_file(self._entry, _file_name(self._name, number)), self._length_of(number)
        try:
            mapped = np.memmap(file, np.uint8, "r")
            values = np.frombuffer(mapped, self._dtype, length)
            return values, np.frombuffer(mapped, _CRC, _block_count(length), values.nbytes)
        except (FileNotFoundError, ValueError):  # the second if it is too short
            raise condemn(self._entry, file.name) from None


class Concatenation:
    def __init__(self, parts: Sequence[Sharded], places_in: Sequence[Sharded] | None) -> None:
        """If each part's values are places in another array, they are counted from the start of the first of those."""
        self._parts, self._starts = parts, list(accumulate(map(len, parts), initial=0))
        self._offsets = list(accumulate(map(len, places_in), initial=0)) if places_in else []

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        stop, found = len(self) if stop is None else min(stop, len(self)), []
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            values = self._parts[number].read(start - self._starts[number], stop - self._starts[number])
            found.append(values + self._offsets[number] if self._offsets else values)
            start += len(values)
        return found[0] if len(found) == 1 else np.concatenate(found or [np.zeros(0, np.int64)])


class ShardWriter:
    def __init__(self, folder: Path, name: str, dtype: DTypeLike, shard_length: int) -> None:
        self._folder, self._name, self._shard_length = folder, name, shard_length
        self.dtype, self.length, self.digest = np.dtype(dtype).newbyteorder("<"), 0, hashlib.sha256()

    def add(self, values: Any) -> None:
        rest = np.ascontiguousarray(values, self.dtype)
        self.digest.update(rest.data)
        while len(rest):
            number, filled = divmod(self.length, self._shard_length)
            part, rest = np.split(rest, [self._shard_length - filled])
            with (self._folder / _file_name(self._name, number)).open("ab") as file:
                file.write(part.data)
            self.length += len(part)

    def close(self) -> None:
        for number in range(-(-self.length // self._shard_length)):
            with (self._folder / _file_name(self._name, number)).open("r+b") as file:
                blocks = iter(lambda: file.read(_BLOCK_LENGTH * self.dtype.itemsize), b"")
                file.write(np.fromiter(map(zlib.crc32, blocks), _CRC).data)


def _file_name(array: str, number: int) -> str:
    return f"{array}-{number:05}.bin"


def _block_count(length: int) -> int:
    return -(-length // _BLOCK_LENGTH)


def _crc(values: NDArray[Any], block: int) -> int:
    return zlib.crc32(values[block * _BLOCK_LENGTH : (block + 1) * _BLOCK_LENGTH].data)
