"""Cutting a list of costs into consecutive parts of about equal sums."""

from collections.abc import Sequence
from itertools import accumulate

_FLOPS_PER_WEIGHT = 3000
"""Clearing a weight's gradient, exchanging it and updating the weight is bound by memory, and takes about as long as
this much arithmetic. It is all that an embedding costs."""


def stage_cost(forward_flops: float, weights: float) -> int:
    """Of a step. The backward pass costs two forward ones."""
    return round(3 * forward_flops + _FLOPS_PER_WEIGHT * weights)


def balance(costs: Sequence[int], parts: int) -> list[int]:
    """Where each part begins, for the smallest largest sum, and then for sums that are near to even."""
    low, high = max(costs), sum(costs)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if _parts_needed(costs, middle)[0] <= parts else (middle + 1, high)

    needed, before = _parts_needed(costs, low), [0, *accumulate(costs)]
    starts = [0]
    for later in range(parts - 1, 0, -1):
        start = starts[-1]
        even = before[start] + (before[-1] - before[start]) / (later + 1)
        possible = range(start + 1, len(costs) - later + 1)
        allowed = [cut for cut in possible if before[cut] - before[start] <= low and needed[cut] <= later]
        starts.append(min((abs(before[cut] - even), cut) for cut in allowed)[1])
    return starts


def _parts_needed(costs: Sequence[int], limit: int) -> list[int]:
    """For each position, the fewest parts within the limit that hold the costs from there on."""
    needed, parts, load = [], 1, 0
    for cost in reversed(costs):
        parts, load = (parts + 1, cost) if load + cost > limit else (parts, load + cost)
        needed.append(parts)
    return needed[::-1]
