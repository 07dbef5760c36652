"""Paths in an experiment, which are relative to the file that names them."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from raytrain.config.keys import key_at
from raytrain.config.layers import expand_home, is_file
from raytrain.config.rules import Conflict
from raytrain.config.schema.base import RelativeToFile
from raytrain.config.schema.data import BUILT_IN_TOKENIZERS, NAMED_TEMPLATES
from raytrain.config.tree import KeyPath, Node, dotted
from raytrain.core.usercode import code_file


def _path_leaves(tree: Node, named: Collection[str] = ()) -> Iterator[tuple[KeyPath, Node]]:
    values: Mapping[str, Any] = tree.plain()
    for path, node in tree.leaves():
        is_candidate = isinstance(node.text or node.value, str) and (not named or path[-1] in named)
        key = key_at(path, values) if is_candidate else None
        if key and key.field and RelativeToFile in key.field.metadata:
            yield path, node


def anchor_paths(tree: Node) -> Node:
    """Make each path absolute, from the folder of the file that set it."""
    anchored = {}
    for path, node in _path_leaves(tree):
        written = node.text or node.value
        scheme = "sqlite:///" if written.startswith("sqlite:///") else ""
        location = written.removeprefix(scheme)
        is_unknown_yet = node.template and location.startswith("${")  # it follows a swept key
        if not location or is_unknown_yet or "://" in location or not _names_a_path(path, written, node.origin.folder):
            continue
        absolute = scheme + os.path.normpath(node.origin.folder / expand_home(location))
        template = node.template
        if template and not scheme and not expand_home(location).is_absolute():
            template = f"{node.origin.folder}/{template}"
        anchored[path] = Node(absolute, node.origin, template=template)
    return tree.with_edits(anchored)


def _names_a_path(path: KeyPath, written: str, folder: Path) -> bool:
    match path:
        case (*_, "type" | "collate" | "transform") if path[:2] != ("model", "config"):
            return code_file(written) is not None
        case (*_, "tracking_uri"):
            return written.startswith("sqlite:///")
        case ("start_from", "run"):  # otherwise a run's name
            return written.startswith((".", "/", "~")) or any(
                is_file(folder / written / name) for name in ("run.json", "manifest.json")
            )
        case ("data", "chat_template"):
            is_a_name = written in NAMED_TEMPLATES and not is_file(folder / written)
            return "{{" not in written and "{%" not in written and not is_a_name
        case ("data", "tokenizer") if written in (*BUILT_IN_TOKENIZERS, "auto"):
            return False
        case ("model", "config", _, *_):
            return False
        case ("model", *_) | ("loss", _) | ("data", *_, "tokenizer" | "dataset"):  # otherwise a Hugging Face id
            return written.startswith((".", "/", "~")) or os.path.exists(folder / written)  # noqa: PTH110
    return True


def missing_code(tree: Node) -> Iterator[Conflict]:
    for path, node in _path_leaves(tree, named=("type", "collate", "transform")):
        file = code_file(node.value) if isinstance(node.value, str) else None
        if file and not is_file(file):
            message = f"there is no file {node.template or file}. A path is relative to the file that names it."
            yield Conflict((dotted(path),), message)
