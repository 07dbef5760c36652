"""Reading text files as people save them, and wording for messages."""

import codecs
import difflib
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from raytrain.core.errors import InputError
from raytrain.core.secrets import redact

_CHUNK_LENGTH = 1 << 20
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_UNDECODABLE = "\udc80"
"""Stands in for bytes that are no text, since a `UnicodeDecodeError` does not tell their line."""
codecs.register_error("raytrain.mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))


class BinaryFile(InputError):
    """Raised before any of it has been given as text."""


def read_text(path: Path) -> str:
    try:
        return "".join(decode(path.open("rb"), str(path)))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def decode(file: Any, name: str, encoding: str | None = None, hint: str = "Save the file as UTF-8.") -> Iterator[str]:
    """Stream a binary file as text with "\\n" line ends, and close it. A byte order mark overrules `encoding`."""
    buffered, line = io.BufferedReader(file), 1
    found: str = json.detect_encoding(buffered.peek(4))
    if found not in _WITH_BYTE_ORDER_MARK:  # any array of small 32-bit numbers would pass for UTF-32
        found = encoding or (found if found.startswith("utf-16") else "utf-8")
    with io.TextIOWrapper(buffered, found, "raytrain.mark") as text:
        try:
            for index, chunk in enumerate(iter(lambda: text.read(_CHUNK_LENGTH), "")):
                if "\0" in chunk:
                    raise (InputError if index else BinaryFile)(f"{name} is a binary file. Name only text files.")
                good, bad, _ = chunk.partition(_UNDECODABLE)
                line += good.count("\n")
                if bad:
                    raise UnicodeError
                yield chunk
        except UnicodeError:  # also the codec's own, as when `utf-16` is stated and there is no mark
            raise InputError(f"{name}:{line}: this is not {encoding or 'UTF-8 or UTF-16'} text. {hint}") from None


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_plain_form = {_plain(choice): choice for choice in choices}
    matches = difflib.get_close_matches(_plain(word[:100]), by_plain_form, n=1, cutoff=cutoff)
    return by_plain_form[matches[0]] if matches else None


def _plain(word: str) -> str:
    return word.lower().replace("-", "_")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    match = nearest(word, choices)
    return f" Did you mean `{match}`?" if match else ""


def brief(value: object) -> str:
    """A setting's value on one short line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {brief(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(brief, value))}]"
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], conjunction: str = "or") -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def in_bytes(count: float) -> str:
    for unit, size in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:,.{0 if count >= 100 * size else 1}f} {unit}"
    return f"{count:.0f} B"


def in_time(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60), ("s", 0.5)):
        if seconds >= 2 * size:
            return f"{seconds / max(size, 1):,.1f} {unit}"
    return f"{1000 * seconds:.0f} ms"


def first_line(error: BaseException) -> str:
    """With the lines that follow, where it only leads up to them."""
    lines = [line.strip() for line in redact(str(error)).splitlines() if line.strip()] or [type(error).__name__]
    count = next((place + 1 for place, line in enumerate(lines) if not line.endswith(":")), None)
    return " ".join(lines[:count])[:500].rstrip(".") + "."


def inert_cell(text: str) -> str:
    """A spreadsheet takes a cell for a formula by its first character. A plain number stays one."""
    is_number = re.fullmatch(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)
    return f"'{text}" if re.match(r"[\t\r]|\s*[=+\-@]", text) and not is_number else text
