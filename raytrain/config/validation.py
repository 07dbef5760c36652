"""Checking a tree against the schema, and saying in the user's terms what does not fit."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from raytrain.config.defaults import with_default_rate
from raytrain.config.keys import Key, key_at, known_keys
from raytrain.config.problems import MOST_SHOWN, Problem
from raytrain.config.schema.base import PRETRAINED, USER_CODE, Section, UserCode, sections_of, type_name
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import Llama, Pretrained
from raytrain.config.spellings import ADVICE, OUR_KEY, OUR_SWEEP_KEY
from raytrain.config.tree import KeyPath, Node, dotted
from raytrain.core.text import did_you_mean, listed, nearest

_EXAMPLES = {
    "callbacks": "[{type: file.py:name}]",
    "metrics": "{my_name: {type: file.py:name}}",
    "mix": "[{path: a.txt, weight: 3}, {path: b.txt}]",
    "groups": "[{match: head, lr: 1e-2}]",
    "lora": "{rank: 8}",
}


@dataclass
class Validation:
    sections: dict[str, Any]
    """The top-level values that are valid, or become so when their faulty keys are left out."""
    experiment: Experiment | None = None
    problems: list[Problem] = field(default_factory=list)
    doubtful: set[str] = field(default_factory=set)
    """Keys whose value in `sections` may not be what the user meant."""


def validate(tree: Node, already_reported: Collection[KeyPath]) -> Validation:
    try:
        experiment = Experiment.model_validate(tree.plain())
        return Validation(dict(experiment), with_default_rate(experiment))
    except ValidationError as error:
        errors = error.errors(include_url=False)

    if (respelled := _as_spelled(tree, errors)) is not tree:
        return validate(respelled, already_reported)

    values, result, faulty = tree.plain(), Validation({}), {}
    for detail in errors:
        if key := key_at(_written_path(detail, values), values):
            faulty[key.path] = key, detail
    # A union reports a failure for each member. Only the innermost says what was meant.
    for outer in {path[:depth] for path in faulty for depth in range(len(path))}:
        faulty.pop(outer, None)

    unknown = [path for path, (key, _) in faulty.items() if key.field is None]
    meant = {path: _meant_key(faulty[path][0]) for path in unknown[:MOST_SHOWN]}
    result.doubtful = {*map(dotted, faulty), *filter(None, meant.values())}
    for path, (key, detail) in faulty.items():
        is_misspelt = detail["type"] == "missing" and dotted(path) in meant.values()
        if path not in already_reported and not is_misspelt:
            result.problems.append(_explain(key, detail, tree, meant.get(path)))
    result.sections = _valid_sections(tree.with_edits({path: None for path in faulty if tree.find(path)}).plain())
    return result


def validate_section(name: str, tree: Node, already_reported: Collection[KeyPath] = ()) -> tuple[Any, list[Problem]]:
    """One section by itself, or None if it cannot be made out."""
    checked = validate(tree.with_children({name: tree.closest((name,))}), already_reported)
    return checked.sections.get(name), [problem for problem in checked.problems if problem.key.startswith(name)]


def _as_spelled(tree: Node, errors: list[ErrorDetails]) -> Node:
    """Take `name: 2024` as text and `max_tokens: 1e9` as a whole number, since that is what these keys want."""
    values, edits = tree.plain(), dict[KeyPath, Node]()
    for detail in errors:
        node = tree.find(path := _written_path(detail, values))
        if node is None or node.text is None or path in edits or not (key := key_at(path, values)):
            continue
        if detail["type"] == "string_type" and "number" not in key.accepts():
            edits[path] = replace(node, value=node.text, text=None)
        elif detail["type"] == "int_type" and _is_whole(node.value):
            edits[path] = replace(node, value=int(node.value), text=None)
    return tree.with_edits(edits) if edits else tree


def _is_whole(value: Any) -> bool:
    """Where a key takes steps or a fraction, 1.0 would be mistaken for one step."""
    return isinstance(value, float) and value.is_integer() and value > 1


def _written_path(detail: ErrorDetails, values: Any) -> KeyPath:
    """The error's location, without the names that pydantic gives to a union's members."""
    path: list[str | int] = []
    for part in detail["loc"]:
        is_an_index = isinstance(values, list) and isinstance(part, int) and part < len(values)
        if is_an_index or (isinstance(values, dict) and part in values):
            path.append(part)
            values = values[part]
    return (*path, detail["loc"][-1]) if detail["type"] == "missing" else tuple(path)


def _explain(key: Key, detail: ErrorDetails, tree: Node, meant: str | None) -> Problem:
    node, name = tree.closest(key.path), dotted(key.path)
    if key.field is None:
        return Problem(node.origin, name, f"unknown key. {_hint_for_unknown(key, meant)}")
    if detail["type"] == "missing":
        return Problem(node.origin, name, f"this key is required. {_example(key)}")
    if detail["type"] == "union_tag_invalid":
        stated = node.closest(("type",))
        types = [name for name in map(type_name, sections_of(key.field)) if name != PRETRAINED]
        hint = f"Use {listed('your own code as `file.py:name`' if one == USER_CODE else f'`{one}`' for one in types)}."
        return Problem(
            stated.origin,
            f"{name}.type",
            f"{_shown(stated)} is unknown. {hint}{did_you_mean(str(stated.value), types)}",
        )
    if sections_of(key.field):
        return Problem(node.origin, name, f"expected {key.accepts()}, not {_shown(node)}. {_example(key, node)}")
    return Problem(node.origin, name, f"expected {key.accepts()}, not {_shown(node)}.{_hint_for_value(node, detail)}")


def _hint_for_value(node: Node, detail: ErrorDetails) -> str:
    if detail["type"] == "less_than_equal":
        return f" The most is {detail['ctx']['le']:,}."
    if not isinstance(node.value, str) or node.template:
        return ""
    if boolean := {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(node.value.lower()):
        return f" Did you mean `{boolean}`?"
    choices = str(detail.get("ctx", {}).get("expected", "")).replace(" or ", ", ").replace("'", "").split(", ")
    return did_you_mean(node.value, choices)


def _shown(node: Node) -> str:
    if isinstance(node.value, dict):
        return "a mapping"
    if any(leaf.template for _, leaf in node.leaves()):
        return f"the value of {node.template}" if node.template else "this list"
    if node.value is None:
        return "an empty value"
    shown = node.text or repr(node.plain())
    return shown if len(shown) <= 60 else "this value"


def _example(key: Key, given: Node | None = None) -> str:
    assert key.field
    name, sections = key.path[-1], sections_of(key.field)
    if not sections:
        return f"Set it to {key.accepts()}."
    if example := _EXAMPLES.get(str(name)):
        return f"For example: `{name}: {example}`."
    if len(sections) > 1:
        stated = given.value if given and isinstance(given.value, str) and not given.template else None
        return f"For example: `{name}: {{type: {_type_like(stated or '', sections)[:60]}}}`."
    return f"Give it keys such as `{name}: {{{next(iter(sections[0].model_fields))}: ...}}`."


def _type_like(stated: str, sections: list[type[Section]]) -> str:
    """One that would be taken: the user's own code, or the type that most resembles theirs."""
    if re.fullmatch(r"([^\x00]+\.py|[\w.]+):[\w.]+", stated):
        return stated
    types = [name for name in map(type_name, sections) if name not in (PRETRAINED, USER_CODE)]
    within = max((name for name in types if name in stated.lower()), key=len, default=None)
    return within or nearest(stated, types) or next(iter(types), "file.py:name")


def _meant_key(key: Key) -> str | None:
    """The key that an unknown one most likely stands for."""
    name, parent = str(key.path[-1]), key.path[:-1]
    if name in ADVICE:
        return "parallel.micro_batch_size"
    if parent[:1] == ("sweep",):
        return OUR_SWEEP_KEY.get(name) or _sibling(key)
    if renamed := OUR_KEY.get(dotted(key.path)) or OUR_KEY.get(name):
        return renamed
    known = known_keys()
    if "." in name and name in known:
        return name
    if dotted(key.path) in known:
        return None  # a key of this section's other types
    if sibling := _sibling(key, cutoff=0.75):
        return sibling
    if moved := next((path for path, other in known.items() if other.path[-1] == name), None):
        return moved
    if theirs := nearest(name, OUR_KEY, cutoff=0.85):
        return OUR_KEY[theirs]
    return _sibling(key)


def _sibling(key: Key, cutoff: float = 0.6) -> str | None:
    name = nearest(str(key.path[-1]), key.section.model_fields, cutoff)
    return dotted((*key.path[:-1], name)) if name else None


def _hint_for_unknown(key: Key, meant: str | None) -> str:
    name, parent = str(key.path[-1]), dotted(key.path[:-1])
    if name in ADVICE:
        return ADVICE[name]
    if key.section is Pretrained and name in Llama.model_fields:
        return "A pretrained model brings its own sizes. Remove this."
    if meant == name and "." in name:
        return f"In a file, nest it: `{meant.replace('.', ': {', 1)}: ...}}`."
    if issubclass(key.section, UserCode) and not (meant or "").startswith(f"{parent}.{name[:2]}"):
        return f"Arguments of your own code go under `{parent}.args`."
    if meant == name:
        return "It belongs at the top level."
    if meant:
        return f"Did you mean `{meant}`?"
    typed = f" of type `{type_name(key.section)}`" if "type" in key.section.model_fields else ""
    return f"{f'`{parent}`{typed}' if parent else 'The top level'} has {listed(key.section.model_fields, 'and')}."


@cache
def _validator_of(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(Experiment.model_fields[name].rebuild_annotation())


def _valid_sections(values: dict[str, Any]) -> dict[str, Any]:
    sections = {}
    for name, info in Experiment.model_fields.items():
        try:
            if name in values:
                sections[name] = _validator_of(name).validate_python(values[name])
            elif not info.is_required():
                sections[name] = info.get_default(call_default_factory=True)
        except ValidationError:
            continue
    return sections
