"""Cutting a model into pipeline stages that take about equally long."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from torch import nn

from raytrain.config.plan import Stage
from raytrain.core.blueprint import Blueprint


def split_into_stages(blueprint: Blueprint, count: int) -> tuple[Stage, ...]:
    """Every stage gets at least one block. What comes before and after the blocks goes with the first and last."""
    links = [blueprint.module.get_submodule(name) for name in blueprint.chain]
    starts = [0, *(blueprint.chain.index(name) for name in blueprint.blocks[1:]), len(links)]
    costs = [sum(map(_cost, links[start:stop])) for start, stop in pairwise(starts)]
    cuts = [starts[unit] for unit in (*balance(costs, count), len(costs))]
    return tuple(
        Stage(blueprint.chain[start:stop], count_parameters(nn.ModuleList(links[start:stop])))
        for start, stop in pairwise(cuts)
    )


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _cost(module: nn.Module) -> int:
    """Multiplications for each token: one for each weight, but none for looking up an embedding."""
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
    return sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))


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
