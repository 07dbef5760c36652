"""The values that a sweep's keys may take."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from typing import Any

from raytrain.config.keys import key_at
from raytrain.config.schema.sweep import Kind
from raytrain.config.tree import KeyPath, undotted

Point = dict[str, Any]
"""A place in the space: for each key a number from its range, or the index of one of its options.

Options may be sections or hold secrets, so searchers and stored runs know them by index.
"""

_LARGEST_BOUND = 10**15
_MOST_OPTIONS, _MOST_CELLS_LISTED = 256, 100_000


@dataclass(frozen=True)
class Parameter:
    key: str
    kind: Kind
    values: Sequence[Any]
    """Its options, or its bounds and then any step."""

    @property
    def path(self) -> KeyPath:
        return undotted(self.key)

    @property
    def has_options(self) -> bool:
        return self.kind in ("grid", "choice")

    @property
    def is_whole(self) -> bool:
        return self.kind.endswith("int")

    @property
    def is_log(self) -> bool:
        return "log" in self.kind

    @property
    def step(self) -> float | None:
        return self.values[2] if self.kind.startswith("q") else None

    def value_at(self, place: Any) -> Any:
        return self.values[place] if self.has_options else place

    def place_of(self, value: Any) -> Any:
        """None if the value lies outside this space."""
        if self.has_options:
            same = (at for at, option in enumerate(self.values) if option == value and _alike(option, value))
            return next(same, None)
        low, high = self.extremes() if self.is_whole else self.values[:2]
        if not (_is_number(value) and low <= value <= high):
            return None
        return self.snapped(value) if math.isclose(self.snapped(value), value) else None

    def snapped(self, number: float) -> float:
        """The nearest value on the steps. Whole bounds and steps give whole numbers."""
        if self.step is None:
            return int(number) if self.is_whole else float(number)
        multiple = round(number / self.step) * self.step
        is_whole = self.is_whole or all(isinstance(value, int) for value in self.values)
        return int(multiple) if is_whole else float(f"{multiple:.12g}")

    def extremes(self) -> list[Any]:
        """The places that a key's checks must pass: each option, or both ends of the range."""
        if self.has_options:
            return list(range(len(self.values)))
        low, high = self.values[:2]
        if self.step is None:  # the upper bound is left out, as in Tune
            high = high - 1 if self.is_whole else math.nextafter(high, low)
        return [self.snapped(low), self.snapped(high)]

    def flaw(self) -> str | None:
        """What is wrong with its values, and the hint."""
        if self.has_options:
            has_some = 1 <= len(self.values) <= _MOST_OPTIONS
            return None if has_some else f"`{self.kind}` takes 1 to {_MOST_OPTIONS} options. List them, or use a range."
        form = "[low, high, step]" if self.kind.startswith("q") else "[low, high]"
        if len(self.values) != form.count(",") + 1 or not all(map(_is_number, self.values)):
            return f"`{self.kind}` takes numbers up to 1e15. Write it as {{{self.kind}: {form}}}."
        low, high = self.values[:2]
        if self.is_whole and any(value % 1 for value in self.values):
            return f"`{self.kind}` takes whole numbers. Round them, or use `{self.kind.replace('randint', 'uniform')}`."
        if low >= high:
            return f"the lower bound comes first, and must be less than the upper. Write it as {form}."
        if self.is_log and low <= 0:
            return f"a logarithmic range lies above 0. Raise {low}, or use `{self.kind.replace('log', '')}`."
        if self.step is not None and not all(_is_multiple(bound, self.step) for bound in (low, high)):
            return f"both bounds must be multiples of a positive step, and the step is {self.step}. Change one."
        return None


@dataclass(frozen=True)
class Space:
    parameters: tuple[Parameter, ...]

    @classmethod
    def of(cls, parameters: Mapping[str, Mapping[Kind, Sequence[Any]]]) -> "Space":
        return cls(tuple(Parameter(key, *next(iter(space.items()))) for key, space in parameters.items()))

    @property
    def grids(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.kind == "grid"]

    @property
    def drawn(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.kind != "grid"]

    @property
    def cell_count(self) -> int:
        count = math.prod(len(grid.values) for grid in self.grids)
        return len(self.cells()) if self._conditions and count <= _MOST_CELLS_LISTED else count

    def cells(self) -> list[Point]:
        """Every combination of the grids that differs in a key which applies. The last grid changes fastest."""
        keys = [grid.key for grid in self.grids]
        cells = (dict(zip(keys, places, strict=True)) for places in product(*(grid.extremes() for grid in self.grids)))
        return [cell for cell in cells if all(self._applies(key, cell) for key, place in cell.items() if place)]

    def values_at(self, point: Point, keys: Collection[str] | None = None) -> dict[str, Any]:
        """Without the keys that do not apply there."""
        wanted = (one for one in self.parameters if one.key in (point if keys is None else keys))
        return {one.key: one.value_at(point[one.key]) for one in wanted if self._applies(one.key, point)}

    def applying(self, point: Point) -> Point:
        return {key: place for key, place in point.items() if self._applies(key, point)}

    def _applies(self, key: str, point: Point) -> bool:
        return not any(point.get(other) in places for other, places in self._conditions.get(key, ()))

    @cached_property
    def _conditions(self) -> dict[str, list[tuple[str, set[int]]]]:
        """For a key: each parameter that shapes its section, with the options under which there is no such key."""
        shaping = {
            one.path[:-1] if one.path[-1] == "type" else one.path: one for one in self.parameters if one.has_options
        }
        found = defaultdict[str, list[tuple[str, set[int]]]](list)
        for inner in self.parameters:
            for section in (inner.path[:depth] for depth in range(1, len(inner.path))):
                if (outer := shaping.get(section)) and outer is not inner:
                    places = {at for at in outer.extremes() if _lacks(inner.path, outer.path, outer.values[at])}
                    found[inner.key] += [(outer.key, places)] * (0 < len(places) < len(outer.values))
        return {key: conditions for key, conditions in found.items() if conditions}

    def point_of(self, values: Mapping[str, Any]) -> Point:
        return {one.key: one.place_of(values[one.key]) for one in self.parameters if one.key in values}

    def first_point(self) -> Point:
        return {parameter.key: parameter.extremes()[0] for parameter in self.parameters}


def agrees(partial: Point, other: Point) -> bool:
    """Whether the two are the same on the keys that both have."""
    return all(other[key] == place for key, place in partial.items() if key in other)


def _lacks(path: KeyPath, swept: KeyPath, option: Any) -> bool:
    """Whether an option switches the key's section off, or gives it a type without that key."""
    if swept[-1] != "type" and not (isinstance(option, dict) and "type" in option):
        return option is None or option is False
    key = key_at(path, reduce(lambda inner, name: {name: inner}, reversed(swept), option))
    return bool(key and key.field is None)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _LARGEST_BOUND


def _is_multiple(bound: float, step: float) -> bool:
    return step > 0 and abs(bound) < step * _LARGEST_BOUND and math.isclose(bound / step, round(bound / step))


def _alike(one: Any, other: Any) -> bool:
    """Python holds that `true` equals 1."""
    return isinstance(one, bool) == isinstance(other, bool)
