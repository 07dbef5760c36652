"""From a file's tree to a checked sweep.

Only with a trial's values put in must the tree be a whole experiment. So it is first resolved as far as it can be
without them, which gives the *pattern*, and then tried with some.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from raytrain.config.interpolation import Interpolator
from raytrain.config.layers import COMMAND_LINE
from raytrain.config.paths import anchor_paths
from raytrain.config.problems import ExperimentError, Problem
from raytrain.config.resolving import Resolution, locate, resolve
from raytrain.config.rules import Conflict
from raytrain.config.schema.experiment import Experiment, Source
from raytrain.config.schema.sweep import Sweep
from raytrain.config.sweep import rules
from raytrain.config.sweep.notation import PARAMETERS, POINTS, with_dotted_keys
from raytrain.config.sweep.space import Parameter, Point, Space
from raytrain.config.sweep.variants import with_values
from raytrain.config.tree import KeyPath, Node, dotted, overlap, undotted
from raytrain.config.validation import validate_section

_MOST_TRIED = 48


def read_sweep(written: Node, problems: list[Problem]) -> Experiment:
    """The experiment's own keys are as written if that can work, and otherwise those of a trial that can."""
    written = with_dotted_keys(written, problems)
    spaces = written.find(PARAMETERS)
    swept = [undotted(key) for key in spaces.value] if spaces and isinstance(spaces.value, dict) else []
    interpolator = Interpolator(written, problems, deferred=swept)
    tree = anchor_paths(interpolator.resolve())
    if interpolator.failed:
        raise ExperimentError(problems)

    sweep, faults = validate_section("sweep", tree)
    if sweep and not swept and not problems:
        faults.append(
            Problem(
                tree.closest(PARAMETERS).origin,
                dotted(PARAMETERS),
                "there is none. Name a key, or set `sweep` to null.",
            )
        )
    problems += faults
    pattern = _Pattern(tree, Space(tuple(_sound_parameters(sweep, tree, problems))))
    point, trial = pattern.most_workable()
    problems += pattern.problems(point, trial)
    base = trial if (as_written := pattern.at({})).problems else as_written
    if sweep and pattern.space.parameters and len(pattern.space.parameters) == len(swept):
        problems += [*locate(rules.own_conflicts(sweep, pattern.space), tree)]
        problems += rules.point_problems(sweep, pattern.space, tree)
    if sweep and base.experiment:
        problems += locate(rules.metric_conflicts(sweep, pattern.space, base.experiment), tree)
    if problems or not base.experiment:
        raise ExperimentError(problems or base.faults)

    tree = pattern.with_anchored_options(point)
    experiment = base.experiment.model_copy(update={"sweep": validate_section("sweep", tree)[0]})
    whole = base.tree.with_children(base.tree.children() | {"sweep": tree.closest(("sweep",))})
    experiment._source = Source(whole, interpolator.environment | base.environment, verbatim=pattern.verbatim())
    return experiment


def _sound_parameters(sweep: Sweep | None, tree: Node, problems: list[Problem]) -> Iterator[Parameter]:
    for parameter in Space.of(sweep.parameters).parameters if sweep else ():
        overridden = tree.find(parameter.path)
        if flaw := parameter.flaw():
            origin = tree.closest((*PARAMETERS, parameter.key)).origin
            problems.append(Problem(origin, f"{dotted(PARAMETERS)}.{parameter.key}", flaw))
            continue
        if overridden and overridden.origin.file == COMMAND_LINE and not isinstance(overridden.value, dict):
            message = f"the sweep sets this in each trial. To fix it, add {dotted(PARAMETERS)}.{parameter.key}=null."
            problems.append(Problem(overridden.origin, parameter.key, message))
        yield parameter


def _with_range_mend(fault: Problem, parameter: Parameter) -> Problem:
    if parameter.has_options or not fault.message.startswith("expected"):
        return fault
    mend = "Narrow its range, or use `choice`."
    if "a whole number" in fault.message and not parameter.is_whole:
        mend = f"For whole numbers, use `{parameter.kind.replace('uniform', 'randint')}`."
    return replace(fault, message=f"{fault.message} {mend}")


class _Pattern:
    def __init__(self, tree: Node, space: Space) -> None:
        self.space, self._tree = space, tree
        self._settings = tree.edited(("sweep",), None)
        self._spelled = self._settings.spelled()
        self._following = {
            path: node for path, node in self._settings.leaves() if node.template and "${" in str(node.value)
        }
        self._varying = [*(parameter.path for parameter in space.parameters), *self._following]
        self._size = math.prod(len(one.values) if one.has_options else math.inf for one in space.parameters)

    def most_workable(self) -> tuple[Point, Resolution]:
        tried = []
        for point in self._some_points():
            tried.append((point, resolution := self.at(point)))
            if not resolution.problems or not all(self._varies(fault.key) for fault in resolution.faults):
                break
        return min(tried, key=lambda one: (len(one[1].faults), len(one[1].conflicts)))

    def problems(self, point: Point, trial: Resolution) -> Iterator[Problem]:
        """A combination that cannot work is its own trial's problem, unless none can."""
        yield from (fault for fault in trial.faults if not self._is_swept(fault.key))
        for conflict in trial.conflicts:
            if not any(map(self._varies, conflict.keys)):
                yield from locate([conflict], trial.tree)
            elif self._size <= _MOST_TRIED and not trial.faults:
                yield from locate(
                    [Conflict(conflict.keys, f"no trial can work. In one: {conflict.message}")], trial.tree
                )
        for parameter in self.space.parameters:
            for place in parameter.extremes():
                if faults := self._own_faults(parameter, point | {parameter.key: place}):
                    yield from (_with_range_mend(fault, parameter) for fault in faults)
                    if not parameter.has_options:
                        break

    def with_anchored_options(self, point: Point) -> Node:
        """The tree with the paths among the options and the starting points made absolute."""
        tree, points = self._tree, written.children() if (written := self._tree.find(POINTS)) else {}
        for parameter in (one for one in self.space.parameters if one.has_options):
            for place in parameter.extremes():
                option = self._node(parameter, place)
                anchored = anchor_paths(with_values(self._settings, self._nodes(point | {parameter.key: place})))
                for path, leaf in option.leaves():
                    found = anchored.find((*parameter.path, *path))
                    if found and found.origin == leaf.origin and isinstance(found.value, str):
                        option = option.edited(path, found) if path else found
                tree = tree.edited((*PARAMETERS, parameter.key, parameter.kind, place), option)
                for index, values in points.items():
                    if (value := values.find((parameter.key,))) and parameter.place_of(value.plain()) == place:
                        tree = tree.edited((*POINTS, index, parameter.key), option)
        return tree

    def verbatim(self) -> dict[KeyPath, Node | None]:
        """What follows a swept key, and sections that options merge into: their defaults depend on the trial."""
        sections = [self._shaped_by(parameter) for parameter in self.space.parameters]
        return {**self._following, **{path: self._settings.find(path) for path in sections if path}}

    def _own_faults(self, parameter: Parameter, point: Point) -> list[Problem]:
        """Those of one value. A key may exist under only some of its section's options, so each of them is tried."""
        shapers = [
            one for one in self.space.parameters if one != parameter and self._shaped_by(one) == parameter.path[:1]
        ]
        found: list[Problem] = []
        for change in [{}, *({one.key: place} for one in shapers for place in one.extremes())]:
            faults = [one for one in self.at(point | change).faults if overlap(undotted(one.key), parameter.path)]
            if not faults:
                return []
            found = found or faults
        return found

    def _shaped_by(self, parameter: Parameter) -> KeyPath | None:
        if parameter.path[1:] == ("type",):
            return parameter.path[:1]
        return parameter.path if any(isinstance(value, dict) for value in parameter.values) else None

    def _some_points(self) -> Iterator[Point]:
        places = {parameter.key: parameter.extremes() for parameter in self.space.parameters}
        if math.prod(map(len, places.values())) <= _MOST_TRIED:
            yield from (dict(zip(places, chosen, strict=True)) for chosen in product(*places.values()))
        else:
            dice = random.Random(0)
            yield from ({key: dice.choice(own) for key, own in places.items()} for _ in range(_MOST_TRIED))

    def _is_swept(self, key: str) -> bool:
        return any(overlap(undotted(key), parameter.path) for parameter in self.space.parameters)

    def _varies(self, key: str) -> bool:
        return any(overlap(undotted(key), path) for path in self._varying)

    def at(self, point: Point) -> Resolution:
        return resolve(with_values(self._spelled, {key: node.spelled() for key, node in self._nodes(point).items()}))

    def _nodes(self, point: Point) -> dict[str, Node]:
        return {one.key: self._node(one, point[one.key]) for one in self.space.parameters if one.key in point}

    def _node(self, parameter: Parameter, place: float) -> Node:
        values = self._tree.closest((*PARAMETERS, parameter.key, parameter.kind))
        return values.children()[place] if parameter.has_options else replace(values, value=place)
