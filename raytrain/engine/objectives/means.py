"""Metrics whose value over the whole set does not depend on how the set was sliced."""

import math
from collections.abc import Mapping
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

from raytrain.engine.objectives.losses import UNNAMED
from raytrain.engine.objectives.scoring import Term
from raytrain.parallel.mesh import Mesh

SQUARES = " squared"
"""A term whose name is another's with this ending gives that one's standard deviation."""


class Metric(Protocol):
    """It keeps statistics that add up, and never a batch's value. It is pickled to reach the other ranks."""

    def update(self, values: Any, /) -> None:
        """Take in one microbatch."""

    def merge(self, other: Self, /) -> None:
        """Take in all that another has."""

    def compute(self) -> dict[str, float]: ...


M = TypeVar("M", bound=Metric)


def merged_over_ranks(metric: M, mesh: Mesh | None) -> M:
    """Every rank calls this, also one that has scored nothing. A tensor group counts once."""
    if mesh is None:
        return metric
    first, *others = (one for one in mesh.world.gather(metric if mesh.tensor.rank == 0 else None) if one is not None)
    for other in others:
        first.merge(other)
    return first


def compute_over_ranks(metric: Metric, mesh: Mesh | None) -> dict[str, float]:
    return merged_over_ranks(metric, mesh).compute()


class Means:
    """The mean of each named term. Its sum and its count are added up on the device."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}

    def update(self, terms: Mapping[str, Term]) -> None:
        self._add(
            {name: torch.stack([term.total.detach().double(), term.count.double()]) for name, term in terms.items()}
        )

    def merge(self, other: Self) -> None:
        self._add(other._totals)

    def compute(self) -> dict[str, float]:
        pairs = {name: pair.tolist() for name, pair in self._totals.items()}
        means = {name: total / (count or 1) for name, (total, count) in pairs.items()}
        for name in (name.removesuffix(SQUARES) for name in pairs if name.endswith(SQUARES)):
            variance, count = means.pop(name + SQUARES) - means[name] ** 2, pairs[name][1]
            means[f"{name}_std"] = math.sqrt(max(variance, 0) * count / max(count - 1, 1))
        return means

    def __getstate__(self) -> dict[str, Any]:
        """A tensor would be unpickled on the sender's GPU."""
        return {"_totals": {name: pair.cpu() for name, pair in self._totals.items()}}

    def _add(self, totals: Mapping[str, Tensor]) -> None:
        for name, pair in totals.items():
            self._totals[name] = pair + self._totals.get(name, 0)


def loss_metrics(prefix: str, means: dict[str, float]) -> dict[str, float]:
    named = {f"{prefix}/{name}": mean for name, mean in means.items() if name != UNNAMED}
    return {f"{prefix}/loss": sum(means.values()), **named}
