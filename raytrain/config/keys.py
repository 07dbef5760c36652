"""Looking up a dotted key in the schema."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, get_origin

from pydantic.fields import FieldInfo

from raytrain.config.schema.base import Section, sections_of, selected_type, type_name
from raytrain.config.schema.experiment import Experiment
from raytrain.config.tree import KeyPath, dotted
from raytrain.core.text import listed


@dataclass(frozen=True)
class Key:
    path: KeyPath
    section: type[Section]

    @property
    def field(self) -> FieldInfo | None:
        return _fields(self.section).get(str(self.path[-1]))

    def accepts(self) -> str:
        """The values that this key takes, in words."""
        return describe(_properties(self.section)[self.path[-1]])


@cache
def _fields(section: type[Section]) -> dict[str, FieldInfo]:
    return section.model_fields


@cache
def _properties(section: type[Section]) -> dict[Any, Any]:
    return section.model_json_schema()["properties"]


def key_at(path: KeyPath, values: Any) -> Key | None:
    """The innermost key of a section along `path`, where `values` decide each section's type."""
    key: Key | None = None
    section: type[Section] | None = Experiment
    for depth, part in enumerate(path):
        is_a_name = key and key.field and len(key.path) == depth and get_origin(key.field.annotation) is dict
        if isinstance(values, list) and isinstance(part, int):
            values = values[part]
        elif is_a_name and section and isinstance(values, dict):  # a mapping of sections
            values = values.get(part)
        elif section and isinstance(values, dict):
            key = Key(path[: depth + 1], section)
            values = values.get(part)
        else:
            break
        section = _select(sections_of(key.field) if key and key.field else [], values)
    return key


def _select(sections: list[type[Section]], values: Any) -> type[Section] | None:
    if len(sections) <= 1:
        return next(iter(sections), None)
    selected = selected_type(values, default=type_name(sections[0]))
    return next((section for section in sections if type_name(section) == selected), None)


def all_keys(section: type[Section] = Experiment, path: KeyPath = ()) -> Iterator[Key]:
    """Every key of every type of section."""
    for name, field in section.model_fields.items():
        yield Key((*path, name), section)
        for inner in sections_of(field):
            yield from all_keys(inner, (*path, name))


@cache
def known_keys() -> dict[str, Key]:
    """By their dotted names."""
    return {dotted(key.path): key for key in all_keys()}


def describe(schema: dict[str, Any]) -> str:
    """Put a JSON Schema into words."""
    return listed(dict.fromkeys(_alternatives(schema)))


def _alternatives(schema: dict[str, Any]) -> list[str]:
    if not schema:
        return ["any value"]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return [words for option in options for words in _alternatives(option)]
    if "const" in schema or "enum" in schema:
        return [f"`{str(value).lower()}`" for value in schema.get("enum") or [schema["const"]]]
    match schema.get("type"):
        case "integer":
            return [f"a whole number{_bounds(schema)}"]
        case "number":
            return [f"a number{_bounds(schema)}"]
        case "boolean":
            return ["`true`", "`false`"]
        case "null":
            return ["`null`"]
        case "string":
            return [schema.get("title", "text") if "pattern" in schema else "text"]
        case "array":
            up_to = "up to " * (schema.get("minItems") != schema.get("maxItems"))
            length = f" of {up_to}{schema['maxItems']}" if "maxItems" in schema else ""
            return [f"a list{length} (each {describe(schema['items'])})"]
    values = schema.get("additionalProperties") or next(iter(schema.get("patternProperties", {}).values()), None)
    return [f"a mapping (each value {describe(values)})" if isinstance(values, dict) and values else "a mapping"]


def _bounds(schema: dict[str, Any]) -> str:
    words = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to", "exclusiveMaximum": "to below"}
    # The larger limits only keep absurd input from costing time or memory.
    return "".join(f" {word} {schema[name]:g}" for name, word in words.items() if schema.get(name, 1e9) < 1e5)
