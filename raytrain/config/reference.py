"""The schema for editors, and the key reference that is generated from it."""

import json
from collections.abc import Iterator
from typing import Any

from raytrain.config.keys import describe
from raytrain.config.schema.experiment import Experiment

Schema = dict[str, Any]

_EXTENDS = {
    "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
    "description": "Files to start from. They merge key by key, later ones win, and this file wins over them.",
}
_INTERPOLATION = {"type": "string", "pattern": r"\$\{.+\}"}


def json_schema() -> Schema:
    """The schema of one file. It requires no key, since a file may hold any part of an experiment."""
    schema = _schema()
    schema["properties"]["parallel"] = {
        "anyOf": [{"$ref": "#/$defs/Parallel"}, {"const": "auto"}],
        "description": schema["properties"]["parallel"]["description"],
    }
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)
        for key in section["properties"].values():
            annotations = {name: key.pop(name) for name in ("description", "default") if name in key}
            options = key.get("anyOf") or key.get("oneOf") or [dict(key)]
            key.clear()
            key.update(annotations, anyOf=[*options, _INTERPOLATION])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _schema() -> Schema:
    schema = Experiment.model_json_schema()
    schema["properties"] = {"extends": dict(_EXTENDS), **schema["properties"]}
    return schema


def key_reference() -> str:
    """The Markdown of docs/keys.md."""
    schema = _schema()
    lines = [
        "# Key reference",
        "",
        "Generated from the schema by `make docs`. [Experiment files](experiment-files.md) explains how files combine.",
        *_section("", schema, schema["$defs"], set()),
    ]
    return "\n".join(lines) + "\n"


def _section(path: str, section: Schema, definitions: Schema, shown: set[str]) -> Iterator[str]:
    nested = {name: found for name, key in section["properties"].items() if (found := _references(key, definitions))}
    plain = {name: key for name, key in section["properties"].items() if name not in nested and "const" not in key}
    if plain:
        yield from ["", "| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for name, key in plain.items():
        default = "required" if name in section.get("required", []) else _default(key)
        yield f"| `{path}{name}` | {describe(key)} | {default} | {' '.join(key['description'].split())} |"
    for name, variants in nested.items():
        if f"{path}{name}" in shown:  # several types of a section have it
            yield from ["", f"It also has [`{path}{name}`](#{path.replace('.', '')}{name})."]
            continue
        shown.add(f"{path}{name}")
        yield from ["", f"## `{path}{name}`", "", section["properties"][name]["description"]]
        for variant in variants:
            if len(variants) > 1:
                selector = f"type: {variant['properties']['type'].get('const', 'file.py:name')}"
                selector = "pretrained: ..." if "pretrained" in variant.get("required", []) else selector
                remark = " (default)" if variant is variants[0] else ""
                yield from ["", f"### `{selector}`{remark}", "", variant["description"]]
            yield from _section(f"{path}{name}.", variant, definitions, shown)


def _references(key: Schema, definitions: Schema) -> list[Schema]:
    options = [option.get("items", option) for option in key.get("anyOf") or key.get("oneOf") or [key]]
    options += key.get("patternProperties", {}).values()
    return [definitions[option["$ref"].rpartition("/")[2]] for option in options if "$ref" in option]


def _default(key: Schema) -> str:
    default = key.get("default")
    if default is None or "Default:" in key["description"]:
        return ""
    return f"`{default if isinstance(default, str) and default.isprintable() else json.dumps(default)}`"
