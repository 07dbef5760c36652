"""Writing a first experiment file: from a template, or from another trainer's."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from raytrain.config import axolotl, yaml12
from raytrain.config.loader import load
from raytrain.config.problems import ExperimentError
from raytrain.config.templates import template
from raytrain.core.errors import InputError


@dataclass(frozen=True)
class Written:
    path: str
    examples: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What has no counterpart, and what is left to fix."""


def from_template(file: Path, name: str) -> Written:
    """A file of the user's that has an example's name stays."""
    text, examples = template(name)
    target = _write_new(file, text)
    there = {top for top in (path.partition("/")[0] for path in examples) if (target.parent / top).exists()}
    new = {path: content for path, content in examples.items() if path.partition("/")[0] not in there}
    for path, content in new.items():
        (target.parent / path).parent.mkdir(parents=True, exist_ok=True)
        (target.parent / path).write_bytes(content)
    notes = [f"{target.parent / top} was there already, and is taken for the template's own." for top in sorted(there)]
    return Written(str(target), sorted({str(target.parent / path.partition("/")[0]) for path in new}), notes)


def from_axolotl(file: Path, source: Path) -> Written:
    settings, notes = axolotl.converted(source, file if file.is_dir() else file.parent)
    lines = (
        re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", line) for line in [f"From Axolotl's {source.name}.", *notes]
    )
    body = yaml12.dump(settings)
    target = _write_new(file, "".join(f"# {line}\n" for line in lines) + body)
    try:
        load(target)
    except ExperimentError as error:
        notes += [f"To fix: {problem}" for problem in error.problems]
    return Written(str(target), notes=notes)


def _write_new(file: Path, text: str) -> Path:
    target = file / "experiment.yaml" if file.is_dir() else file
    if target.exists():
        raise InputError(f"{target} exists already. Name another file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text, "utf-8")
    return target
