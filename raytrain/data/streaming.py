"""Samples that can only be read in order, behind the interface of those that are looked up.

They come in buffers, each shuffled within itself. A cursor says how to read on from the start of one. It names no rank,
since every rank reads the whole stream and takes its own samples.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from raytrain.core.seeds import derive_seed
from raytrain.data.order import SampleOrder

ENDLESS = 10**15
_CURSORS_KEPT = 256
"""The loader is some steps ahead of the one that is saved."""
Cursor = dict[str, Any]
Buffers = Callable[[int, Any], Iterator[tuple[Sequence[Any], Any]]]
"""Reads on from the buffer of that number, which begins at a place, or at None. Gives each with the place after it.

Places are JSON values. No buffer is empty.
"""


class SampleStream:
    def __init__(self, buffers: Buffers, identity: str, seed: int, *, shuffle: bool, reads_ahead: bool) -> None:
        """A cursor holds only for a stream of the same `identity`."""
        self._buffers, self._identity, self._seed = buffers, identity, seed
        self._shuffle, self._reads_ahead = shuffle, reads_ahead
        self._samples: Sequence[Any] = ()
        self._next: Future[tuple[Sequence[Any], Any]] | None = None
        self.seek(0, None)

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, draw: int) -> Any:
        if not self._reader or draw < self._at["first"]:
            self._read_from(self.cursor(draw))
        while draw >= self._at["first"] + len(self._samples):
            self._advance()
        index = draw - self._at["first"]
        if self._reads_ahead and not self._next and 4 * index >= len(self._samples):
            self._next = self._in_background()
        order = SampleOrder(len(self._samples), derive_seed(self._seed, "buffer", self._at["number"]), self._shuffle)
        return self._samples[order[index]]

    def cursor(self, draw: int) -> Cursor:
        """One from which that draw is soon reached."""
        return next((one for one in reversed(self._cursors.copy()) if one["first"] <= draw), self._origin)

    def seek(self, draw: int, cursor: Cursor | None) -> None:
        """Without a cursor of its own, the stream begins at that draw."""
        beginning = {"stream": self._identity, "first": draw, "number": 0, "place": None}
        self._origin = cursor if cursor and cursor["stream"] == self._identity else beginning
        self._cursors: deque[Cursor] = deque(maxlen=_CURSORS_KEPT)
        self._reader: Iterator[tuple[Sequence[Any], Any]] | None = None

    def _read_from(self, cursor: Cursor) -> None:
        self._reader, self._at = self._buffers(cursor["number"], cursor["place"]), cursor
        self._next = None
        self._cursors = deque((one for one in self._cursors if one["first"] <= cursor["first"]), _CURSORS_KEPT)
        self._samples, self._after = next(self._reader)

    def _advance(self) -> None:
        assert self._reader
        first, number = self._at["first"] + len(self._samples), self._at["number"] + 1
        samples, after = self._next.result() if self._next else next(self._reader)
        self._at = self._at | {"first": first, "number": number, "place": self._after}
        self._samples, self._after, self._next = samples, after, None
        self._cursors.append(self._at)

    def _in_background(self) -> Future[tuple[Sequence[Any], Any]]:
        """In a thread that the end of a run does not wait for. An error shows only when its buffer is reached."""
        future, reader = Future[tuple[Sequence[Any], Any]](), self._reader
        assert reader

        def read() -> None:
            try:
                future.set_result(next(reader))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=read, name="stream", daemon=True).start()
        return future
