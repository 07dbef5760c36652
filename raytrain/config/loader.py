"""From files and overrides to an `Experiment`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain.config import yaml12
from raytrain.config.interpolation import Interpolator
from raytrain.config.keys import key_at
from raytrain.config.layers import Layers, expand_home, is_file, merge
from raytrain.config.problems import ExperimentError, Problem
from raytrain.config.rules import Conflict, conflicts
from raytrain.config.schema.base import RelativeToFile
from raytrain.config.schema.experiment import Experiment, Source
from raytrain.config.schema.running import Tracking
from raytrain.config.tree import KeyPath, Node, Origin, dotted, undotted
from raytrain.config.validation import validate
from raytrain.core.errors import InputError
from raytrain.core.files import glob_matches
from raytrain.core.usercode import code_file


def load(path: str | os.PathLike[str], *overrides: str | os.PathLike[str]) -> Experiment:
    """Read an experiment file. Further arguments are more files, merged left to right, and `key=value` overrides.

    Raises `ExperimentError` with everything that is wrong.
    """
    arguments = [os.fspath(argument) for argument in (path, *overrides)]
    files = [expand_home(argument) for argument in arguments if not _is_override(argument)]
    if not files:
        raise InputError("Name an experiment file before the overrides. `raytrain init` writes one.")

    problems: list[Problem] = []
    tree = Layers(problems).combine(files, [argument for argument in arguments if _is_override(argument)])
    origin = replace(tree.origin, file=str(files[0]), folder=files[0].absolute().parent)
    defaults = {"name": Node(files[0].stem.lstrip(".")[:100], origin), "working_dir": Node(".", origin)}
    interpolator = Interpolator(Node(defaults | tree.value, origin), problems)
    tree = _anchor_paths(interpolator.resolve())

    checked = validate(tree, already_reported=interpolator.failed)
    certain = [conflict for conflict in conflicts(checked.sections) if not _involves(conflict, checked.doubtful)]
    problems += checked.problems + locate([*certain, *_missing_code(tree)], tree)
    if problems or checked.experiment is None:
        raise ExperimentError(problems)
    checked.experiment._source = Source(tree, interpolator.environment, tuple(arguments))
    return checked.experiment


def load_tracking(text: str, file: str, overrides: Sequence[str]) -> tuple[Tracking, Source]:
    """The `tracking` section of a stored experiment, whose other keys may need files or variables that are gone."""
    problems: list[Problem] = []
    stored = yaml12.parse(text, Origin(file, 1, Path.cwd()), problems).closest(("tracking",))
    changes = Layers(problems).overrides(overrides)
    if others := [key for key in changes.children() if key != "tracking"]:
        raise InputError(f"`{others[0]}` cannot be changed here. Give overrides such as tracking.tensorboard=true.")
    interpolator = Interpolator(merge(Node({"tracking": stored}, stored.origin), changes), problems)
    checked = validate(_anchor_paths(interpolator.resolve()), already_reported=interpolator.failed)
    if problems := problems + [problem for problem in checked.problems if problem.key.startswith("tracking")]:
        raise ExperimentError(problems)
    return checked.sections["tracking"], Source(environment=interpolator.environment)


def check(experiment: Experiment, **changed: Any) -> None:
    """Raise if the experiment's values cannot work together, once the `changed` sections are put in."""
    if found := list(conflicts(dict(experiment) | changed)):
        raise refusal(experiment, *found)


def missing_data(experiment: Experiment) -> list[Problem]:
    """Data that this machine lacks. That is no error in the file, which may be meant for another."""
    paths = getattr(experiment.data, "path", [])
    absent = [path for path in ([paths] if isinstance(paths, str) else paths) if not glob_matches(path)]
    found = [Conflict(("data.path",), f"no file matches {path} on this machine.") for path in absent]
    return locate(found, experiment.source.tree)


def refusal(experiment: Experiment, *found: Conflict) -> ExperimentError:
    """An error that points to where the conflicting keys were written."""
    return ExperimentError(locate(found, experiment.source.tree))


@contextmanager
def blaming(experiment: Experiment, key: str) -> Iterator[None]:
    """Give bad input found within the block the file and line of the key that it comes from."""
    try:
        yield
    except ExperimentError:
        raise
    except InputError as error:
        raise refusal(experiment, Conflict((key,), experiment.redact(str(error)))) from None


def locate(found: Iterable[Conflict], tree: Node | None) -> list[Problem]:
    problems = []
    for conflict in found:
        key = conflict.keys[0]
        written = [node for other in conflict.keys if tree and (node := tree.find(undotted(other)))]
        node = written[0] if written else tree and tree.closest(undotted(key))
        problems.append(Problem(node.origin if node else None, key, conflict.message))
    return problems


def _involves(conflict: Conflict, doubtful: set[str]) -> bool:
    return any(key in doubtful or key.partition(".")[0] in doubtful for key in conflict.keys)


def _is_override(argument: str) -> bool:
    return re.match(r"[^=/]*=", argument) is not None and not is_file(Path(argument))


def _path_leaves(tree: Node) -> Iterator[tuple[KeyPath, Node]]:
    values: Mapping[str, Any] = tree.plain()
    for path, node in tree.leaves():
        key = key_at(path, values)
        if key and key.field and RelativeToFile in key.field.metadata and isinstance(node.text or node.value, str):
            yield path, node


def _anchor_paths(tree: Node) -> Node:
    """Make each path absolute, from the folder of the file that set it."""
    for path, node in _path_leaves(tree):
        written = node.text or node.value
        scheme = "sqlite:///" if written.startswith("sqlite:///") else ""
        location = written.removeprefix(scheme)
        if not location or "://" in location or not _names_a_path(path, written, node.origin.folder):
            continue
        absolute = scheme + os.path.normpath(node.origin.folder / expand_home(location))
        template = node.template
        if template and not scheme and not expand_home(location).is_absolute():
            template = f"{node.origin.folder}/{template}"
        tree = tree.edited(path, Node(absolute, node.origin, template=template))
    return tree


def _names_a_path(path: KeyPath, written: str, folder: Path) -> bool:
    match path:
        case (*_, "type" | "collate") if path[:2] != ("model", "config"):
            return code_file(written) is not None
        case (*_, "tracking_uri"):
            return written.startswith("sqlite:///")
        case ("start_from", "run"):  # otherwise a run's name
            return written.startswith((".", "/", "~")) or any(
                is_file(folder / written / name) for name in ("run.json", "manifest.json")
            )
        case ("model", *inner):  # otherwise a Hugging Face id, or a value within `config`
            is_explicit = written.startswith((".", "/", "~"))
            return len(inner) == 1 and (is_explicit or os.path.exists(folder / written))  # noqa: PTH110
    return True


def _missing_code(tree: Node) -> Iterator[Conflict]:
    for path, node in _path_leaves(tree):
        file = code_file(node.value) if path[-1] in ("type", "collate") and isinstance(node.value, str) else None
        if file and not is_file(file):
            message = f"there is no file {node.template or file}. A path is relative to the file that names it."
            yield Conflict((dotted(path),), message)
