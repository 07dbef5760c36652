"""A row's fields, under whichever of the usual names, and without what its storage format has added."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raytrain.core.text import listed
from raytrain.data.reading.rows import DECODER, BadRow, Repeated, record

Fields = dict[str, Any]
Columns = Mapping[Any, str]

USUAL_NAMES = {
    "text": ("text", "content", "document"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "input"),
    "completion": ("completion", "output", "response", "answer"),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "anchor": ("anchor", "query", "question", "sentence1"),
    "positive": ("positive", "answer", "passage", "document", "sentence2"),
    "negative": ("negative", "negatives"),
    "label": ("label", "labels", "target", "class", "category"),
    "text_pair": ("text_pair", "sentence2", "hypothesis", "text2"),
    "image": ("image", "path", "file_name", "filename", "file", "image_path"),
}
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_DEEPEST = 64


def document_of(row: Any, columns: Columns) -> str:
    if isinstance(row, str):
        return text_of(row, "the row")
    fields = fields_of(row)
    name = required_column(fields, "text", columns)
    if name != "text" and "text" not in columns:
        refuse_rivals(fields, name, USUAL_NAMES["text"], "data.columns.text names the one to use.")
    return text_of(fields[name], f"`{name}`")


def fields_of(row: Any) -> Fields:
    """By their names in lower case. Null and NaN are how tables write a missing value."""
    if not isinstance(row, dict):
        raise BadRow("it is not an object with named fields.")
    return record([(_plain(name), value) for name, value in row.items() if not _is_missing(value)])


def is_blank(value: Any) -> bool:
    return value is None or (not value.strip() if isinstance(value, str) else value in ([], {}))


def first_filled(fields: Fields, names: Sequence[str]) -> str | None:
    return next((name for name in names if not is_blank(fields.get(name))), None)


def find_column(fields: Fields, role: str, columns: Columns) -> str | None:
    """One with a value comes first, since a CSV file has an empty cell for a missing one."""
    names = [_plain(columns[role])] if role in columns else USUAL_NAMES[role]
    return first_filled(fields, names) or next((name for name in names if name in fields), None)


def required_column(fields: Fields, role: str, columns: Columns) -> str:
    if name := find_column(fields, role, columns):
        return name
    present = [f"`{name[:40]}`" for name in fields][:10]
    has = f"only {listed(present, 'and')}" if present else "nor any other value"
    raise BadRow(f"it has no `{columns.get(role, role)}`, {has}. data.columns.{role} names the column.")


def refuse_rivals(fields: Fields, chosen: str, names: Sequence[str], hint: str = "") -> None:
    """Another field of the same meaning may repeat what the chosen one says, and no more."""
    for name in names:
        if name != chosen and not is_blank(fields.get(name)) and not is_within(fields[name], fields[chosen]):
            raise BadRow(f"it has both `{chosen}` and `{name}`, which differ. {hint}".strip())


def is_within(part: Any, whole: Any) -> bool:
    if part == whole:
        return True
    if isinstance(whole, list | dict):
        return any(is_within(part, item) for item in (whole.values() if isinstance(whole, dict) else whole))
    return isinstance(whole, str) and isinstance(part, str | int | float) and str(part).strip() in whole


def text_of(value: Any, what: str) -> str:
    if type(value) in (int, float):
        return str(value)
    _check(value, what)
    if not isinstance(value, str):
        raise BadRow(f"{what} is {'empty' if value is None else f'a {type(value).__name__}'}, and not text.")
    return value.replace("\r\n", "\n")


def structure_of(value: Any, what: str) -> Any:
    """A list or an object, which CSV files and OpenAI's API hold as JSON text. None if there is nothing."""
    while isinstance(value, str):
        try:
            value = DECODER.decode(value.strip() or "null")
        except (ValueError, RecursionError):
            raise BadRow(f"{what} is text that is not JSON.") from None
    return None if _is_missing(value) else json_value(value, what)


def json_value(value: Any, what: str) -> Any:
    """A table may hold a date or a decimal, which JSON writes as text."""

    def plain(leaf: Any) -> Any:
        _check(leaf, what)
        return leaf if leaf is None or isinstance(leaf, str | int | float) else str(leaf)

    value = map_leaves(value, plain)
    if isinstance(value, list | dict):
        _check(json.dumps(value, ensure_ascii=False, skipkeys=True), what)  # for its keys
    return value


def map_leaves(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy of nested lists and objects, with each plain value changed."""
    if depth > _DEEPEST:
        raise BadRow(f"it is nested more than {_DEEPEST} levels deep.")
    if isinstance(value, dict):
        return {key: map_leaves(item, change, depth + 1) for key, item in value.items()}
    return [map_leaves(item, change, depth + 1) for item in value] if isinstance(value, list) else change(value)


def _check(value: Any, what: str) -> None:
    if isinstance(value, Repeated):
        raise BadRow(f"{what} is given twice, with different values.")
    if isinstance(value, str) and not value.isascii() and _HALF_A_CHARACTER.search(value):
        raise BadRow(f"{what} holds half of a Unicode surrogate pair.")


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _plain(name: str) -> str:
    return name.strip().lower()
