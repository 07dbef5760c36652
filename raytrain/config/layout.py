"""The arithmetic of spreading a batch and a model over workers."""

import math
from dataclasses import dataclass

from raytrain.config.schema.running import Parallel


@dataclass(frozen=True)
class Degrees:
    """The number of workers along each axis."""

    data: int = 1
    pipeline: int = 1

    @property
    def workers(self) -> int:
        return self.data * self.pipeline


def degrees(parallel: Parallel, workers: int | str) -> Degrees:
    """Resolve the `auto` degrees. If the stated ones do not divide `workers`, the product will differ from it."""
    data, pipeline = (1 if degree == "auto" else degree for degree in (parallel.data, parallel.pipeline))
    spare = max(1, workers // (data * pipeline)) if isinstance(workers, int) else 1
    if parallel.data == "auto":
        data = spare
    elif parallel.pipeline == "auto":
        pipeline = spare
    return Degrees(data, pipeline)


def fewest_microbatches(parallel: Parallel, pipeline: int) -> int:
    return 1 if parallel.schedule == "gpipe" else pipeline


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
