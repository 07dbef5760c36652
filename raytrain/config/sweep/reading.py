"""From a file's tree to a checked sweep.

Only with a trial's values put in must the tree be a whole experiment. So it is first resolved as far as it can be
without them, which gives the *pattern*, and then tried with some.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice, product, zip_longest

from raytrain.config.defaults import RATE, RATE_FOLLOWS
from raytrain.config.interpolation import Interpolator
from raytrain.config.layers import COMMAND_LINE
from raytrain.config.paths import anchor_paths
from raytrain.config.problems import MOST_SHOWN, ExperimentError, Problem
from raytrain.config.resolving import Resolution, locate, resolve
from raytrain.config.rules import Conflict
from raytrain.config.schema.base import selected_type
from raytrain.config.schema.experiment import Experiment, ExperimentSource
from raytrain.config.schema.sweep import Sweep
from raytrain.config.sweep import rules
from raytrain.config.sweep.notation import PARAMETERS, POINTS, with_dotted_keys
from raytrain.config.sweep.pruning import pruned
from raytrain.config.sweep.space import Parameter, Point, Space
from raytrain.config.sweep.variants import with_values
from raytrain.config.tree import KeyPath, Node, PathIndex, dotted, undotted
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
    experiment._source = ExperimentSource(
        whole, interpolator.environment | base.environment, verbatim=pattern.verbatim()
    )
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


def _with_range_hint(fault: Problem, parameter: Parameter) -> Problem:
    if parameter.has_options or not fault.message.startswith("expected"):
        return fault
    hint = "Narrow its range, or use `choice`."
    if "a whole number" in fault.message and not parameter.is_whole:
        hint = f"For whole numbers, use `{parameter.kind.replace('uniform', 'randint')}`."
    return replace(fault, message=f"{fault.message} {hint}")


def _follows_a_swept_key(node: Node) -> bool:
    return bool(node.template and "${" in str(node.value))


class _Pattern:
    def __init__(self, tree: Node, space: Space) -> None:
        self.space, self._tree = space, tree
        self._settings = tree.edited(("sweep",), None)
        self._spelled = self._settings.spelled()
        self._following = {path: node for path, node in self._settings.leaves() if _follows_a_swept_key(node)}
        swept = [parameter.path for parameter in space.parameters]
        self._swept, self._varying = PathIndex(swept), PathIndex([*swept, *self._following])
        self._has_cross_references = any(_follows_a_swept_key(node) for _, node in tree.closest(PARAMETERS).leaves())
        self._pruned = self._settings if self._has_cross_references else pruned(self._settings, swept)
        self._pruned_spelled = self._pruned.spelled()
        self._size = math.prod(len(one.values) if one.has_options else math.inf for one in space.parameters)

    def most_workable(self) -> tuple[Point, Resolution]:
        tried = []
        for point in self._some_points():
            tried.append((point, resolution := self.at(point)))
            may_be_mended = all(self._varies(fault.key) for fault in resolution.faults)
            if not resolution.problems or not may_be_mended or len(resolution.faults) > MOST_SHOWN:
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
        yield from islice(self._faults_of_values(point), MOST_SHOWN)

    def with_anchored_options(self, point: Point) -> Node:
        """The tree with the paths among the options and the starting points made absolute."""
        options: dict[tuple[str, int], Node] = {}
        for tried, places in self._rounds(point):
            anchored = anchor_paths(with_values(self._pruned, self._nodes(places)))
            for parameter in (one for one in tried if one.has_options):
                option, edits = self._node(parameter, place := places[parameter.key]), dict[KeyPath, Node]()
                for path, leaf in option.leaves():
                    found = anchored.find((*parameter.path, *path))
                    if found and found.origin == leaf.origin and isinstance(found.value, str):
                        edits[path] = found
                options[parameter.key, place] = edits.get(()) or (option.with_edits(edits) if edits else option)

        by_key = {parameter.key: parameter for parameter in self.space.parameters}
        edits = {(*PARAMETERS, key, by_key[key].kind, place): option for (key, place), option in options.items()}
        for index, values in (points.children() if (points := self._tree.find(POINTS)) else {}).items():
            for key, value in values.children().items():
                if key in by_key and (chosen := options.get((key, by_key[key].place_of(value.plain())))):
                    edits[*POINTS, index, key] = chosen
        return self._tree.with_edits(edits)

    def verbatim(self) -> dict[KeyPath, Node | None]:
        """What follows a swept key, and sections that options merge into: their defaults depend on the trial."""
        sections = [self._shaped_by(parameter) for parameter in self.space.parameters]
        is_rate_open = not self._settings.find(undotted(RATE)) and not self._is_swept(RATE)
        if is_rate_open and any(map(self._varies, RATE_FOLLOWS)):
            sections.append(undotted(RATE))
        return {**self._following, **{path: self._settings.find(path) for path in sections if path}}

    def _rounds(self, point: Point) -> Iterator[tuple[list[Parameter], Point]]:
        """Each option and each end of a range once: the parameters that are tried, and the point that holds them.

        Those that do not bear on another's keys are tried side by side, so the time does not grow with their product.
        """
        alone = [one for one in self.space.parameters if self._bears_on_others(one)]
        keys = {one.key for one in alone}
        together = [one for one in self.space.parameters if one.key not in keys]
        # A section's own keys may decide its type. Those that lie deeper are left out until their turn comes.
        keys |= {one.key for one in together if len(one.path) <= 2 or self._has_cross_references}
        context = {key: place for key, place in point.items() if key in keys}
        for group in [together, *([one] for one in alone)]:
            for places in zip_longest(*(one.extremes() for one in group)):
                tried = {one.key: place for one, place in zip(group, places, strict=True) if place is not None}
                yield [one for one in group if one.key in tried], context | tried

    def _faults_of_values(self, point: Point) -> Iterator[Problem]:
        faulty_ranges: set[str] = set()
        for tried, places in self._rounds(point):
            suspects = self._faults_within([one.path for one in tried], places)
            for one in (one for one in tried if one.path in suspects and one.key not in faulty_ranges):
                # Its neighbours in the round may be to blame, which is not worth finding out for more than are shown.
                faults = suspects[one.path] if len(suspects) > MOST_SHOWN else self._own_faults(one, places, point)
                faulty_ranges |= {one.key} if faults and not one.has_options else set()
                yield from (_with_range_hint(fault, one) for fault in faults)

    def _own_faults(self, parameter: Parameter, places: Point, point: Point) -> list[Problem]:
        """Those of one value. A key may exist under only some of its section's options, so each of them is tried."""
        point = {key: places[key] if key == parameter.key else point[key] for key in places}
        shapes = [(one, place) for one, place in self._shapes if one != parameter and one.path[0] == parameter.path[0]]
        found: list[Problem] = []
        for change in [{}, *({one.key: place} for one, place in shapes)]:
            if not (faults := self._faults_within([parameter.path], point | change).get(parameter.path)):
                return []
            found = found or faults
        return found

    def _faults_within(self, paths: list[KeyPath], point: Point) -> dict[KeyPath, list[Problem]]:
        index, found = PathIndex(paths), dict[KeyPath, list[Problem]]()
        tried = {key: place for key, place in point.items() if undotted(key) in paths}
        for fault in self._resolved(self._pruned_spelled, self.space.applying(point) | tried).faults:
            for path in index.overlapping(undotted(fault.key)):
                found.setdefault(path, []).append(fault)
        return found

    @cached_property
    def _shapes(self) -> list[tuple[Parameter, int]]:
        """One option for each type that a swept section can have."""
        shapes: dict[tuple[str, str], tuple[Parameter, int]] = {}
        for one in self.space.parameters:
            for place in one.extremes() if one.has_options and self._shaped_by(one) == one.path[:1] else ():
                option = one.values[place]
                kind = selected_type(option if isinstance(option, dict) else {"type": option}, default="gpt")
                shapes.setdefault((one.key, kind), (one, place))
        return list(shapes.values())[:_MOST_TRIED]

    def _bears_on_others(self, parameter: Parameter) -> bool:
        reach = self._shaped_by(parameter) or parameter.path
        return any(path != parameter.path and len(path) >= len(reach) for path in self._swept.overlapping(reach))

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
        return bool(self._swept.overlapping(undotted(key)))

    def _varies(self, key: str) -> bool:
        return bool(self._varying.overlapping(undotted(key)))

    def at(self, point: Point) -> Resolution:
        return self._resolved(self._spelled, self.space.applying(point))

    def _resolved(self, spelled: Node, point: Point) -> Resolution:
        return resolve(with_values(spelled, {key: node.spelled() for key, node in self._nodes(point).items()}))

    def _nodes(self, point: Point) -> dict[str, Node]:
        return {one.key: self._node(one, point[one.key]) for one in self.space.parameters if one.key in point}

    def _node(self, parameter: Parameter, place: float) -> Node:
        values = self._tree.closest((*PARAMETERS, parameter.key, parameter.kind))
        return values.value[place] if parameter.has_options else replace(values, value=place)
