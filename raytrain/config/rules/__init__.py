"""Values that are valid one by one, but cannot work together.

A rule takes the sections that its parameters name, so it can run while other sections of the file are still wrong.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from raytrain.config.layout import partitions, splittable_length
from raytrain.config.rules import data, layout, learning, naming, objectives, speed
from raytrain.config.rules.base import Conflict, Conflicts, Rules
from raytrain.config.schema.running import Parallel

__all__ = ["Conflict", "conflicts", "workable_counts", "workable_spreads"]

_DEGREES = {*layout.LAYOUT, "parallel.schedule"}


def conflicts(sections: Mapping[str, Any]) -> Conflicts:
    yield from _broken(naming.rules, sections)
    yield from _broken(data.rules, sections)
    yield from _broken(learning.rules, sections)
    yield from _broken(objectives.rules, sections)
    yield from _broken(speed.rules, sections)
    stated = sections["scaling"].num_workers if "scaling" in sections else None
    if not isinstance(stated, list):
        yield from _of_the_layout(sections)
    elif stated[0] > stated[1]:
        yield Conflict(("scaling.num_workers",), f"the least comes first. Use [{stated[1]}, {stated[0]}].")
    elif certain := _under_any_degrees(_with_workers(sections, stated[0])):
        yield from certain  # no other number would fix these, and trying thousands takes seconds
    elif not any(workable_counts(sections)):
        for conflict in _of_the_layout(_with_workers(sections, stated[1])):
            yield replace(conflict, message=f"no number of workers in {stated} can work. With most: {conflict.message}")


def workable_counts(sections: Mapping[str, Any]) -> Iterator[int]:
    """The numbers of workers within `num_workers: [min, max]` that the layout and the batch allow, largest first."""
    least, most = sections["scaling"].num_workers
    for count in range(most, least - 1, -1):
        if not any(_of_the_layout(_with_workers(sections, count))):
            yield count


def workable_partitions(sections: Mapping[str, Any]) -> Iterator[Parallel]:
    """The `parallel` sections, with their degrees and schedule filled in, that a stated number of workers allows."""
    batch = sections["train"].global_batch_size if "train" in sections else None
    length = splittable_length(sections.get("data"), sections.get("loss"))
    for parallel in partitions(sections["parallel"], sections["scaling"].num_workers, batch, length):
        if not any(_broken(layout.rules, {**sections, "parallel": parallel})):
            yield parallel


def _of_the_layout(sections: Mapping[str, Any]) -> Conflicts:
    """Those of the plainest layout, unless what is `auto` leaves another that works."""
    found = list(_broken(layout.rules, sections))
    may_vary = found and "parallel" in sections and "scaling" in sections and sections["scaling"].stated_count
    if not (may_vary and any(True for _ in workable_partitions(sections))):
        yield from found


def _under_any_degrees(sections: Mapping[str, Any]) -> list[Conflict]:
    return [conflict for conflict in _broken(layout.rules, sections) if _DEGREES.isdisjoint(conflict.keys)]


def _with_workers(sections: Mapping[str, Any], count: int) -> dict[str, Any]:
    return {**sections, "scaling": sections["scaling"].with_workers(count)}


@cache
def _sections_for(check: Callable[..., Conflicts]) -> tuple[str, ...]:
    return tuple(inspect.signature(check).parameters)


def _broken(rules: Rules, sections: Mapping[str, Any]) -> Conflicts:
    for check in rules:
        names = _sections_for(check)
        if all(name in sections for name in names):
            yield from check(*(sections[name] for name in names))
