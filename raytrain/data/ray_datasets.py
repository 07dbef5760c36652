"""A Ray Data dataset's rows in the cache, where they are looked up as any others are.

Ray Data deals rows out by the number of workers and by who asks first, and cannot go on from a place.
"""

import hashlib
import io
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from raytrain.core.errors import InputError
from raytrain.data.cache import Cache
from raytrain.data.corpus import Corpus, CorpusWriter, cached_corpus


def is_ray_dataset(dataset: Any) -> bool:
    return any(kind.__module__ == "ray.data.dataset" for kind in type(dataset).__mro__)


def cached_rows(dataset: Any, cache: Cache) -> str:
    """Runs the dataset, and gives the entry that is named by what it has made."""
    context = dataset.context
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    digest, sizes = hashlib.sha256(), []
    with tempfile.TemporaryFile() as spool:
        for row in dataset.iter_rows():
            digest.update(content := _as_bytes(row))
            sizes.append(spool.write(content))

        def fill(writer: CorpusWriter) -> None:
            spool.seek(0)
            for size in sizes:
                writer.add(np.frombuffer(spool.read(size), np.uint8), [size])

        return cached_corpus(cache, digest.hexdigest()[:32], np.uint8, fill)


def _as_bytes(row: dict[str, Any]) -> bytes:
    content = io.BytesIO()
    np.save(content, list(row))
    for name, value in row.items():
        try:
            np.save(content, value, allow_pickle=False)
        except ValueError:
            raise InputError(f"the column `{name}` must hold numbers, arrays or text, in every row.") from None
    return content.getvalue()


@dataclass(frozen=True)
class CachedRows:
    corpus: Corpus

    def __len__(self) -> int:
        return self.corpus.counts.documents

    def __getitem__(self, index: int) -> dict[str, Any]:
        content = io.BytesIO(self.corpus.document(index).tobytes())
        return {name: _as_input(np.load(content)) for name in np.load(content).tolist()}


def _as_input(values: Any) -> Any:
    """Ray Data makes Python's floats 64 bits wide."""
    if values.dtype.kind in "US":
        return values.tolist()
    return torch.from_numpy(values.astype(np.float32) if values.dtype == np.float64 else values)
