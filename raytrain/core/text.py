"""Reading text files as people save them, and wording for messages."""

import codecs
import difflib
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from raytrain.core.errors import InputError

_CHUNK_BYTES = 1 << 20
# UTF-32's marks come first, since the little-endian one begins like UTF-16's.
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


class BinaryFile(InputError):
    """Raised before any of it has been given as text."""


def read_chunks(path: Path) -> Iterator[str]:
    """Stream a UTF-8, UTF-16 or UTF-32 file as text, without its byte order mark and with "\\n" line ends."""
    try:
        with path.open("rb") as file:
            yield from decode(file, str(path), None, "Save the file as UTF-8.")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def decode(file: IO[bytes], name: str, encoding: str | None, mend: str) -> Iterator[str]:
    raw, line = file.read(_CHUNK_BYTES), 1
    is_found_out = not encoding or raw.startswith((codecs.BOM_UTF8, *dict(_BYTE_ORDER_MARKS)))
    codec = codecs.lookup(_detect_encoding(raw[:256]) if is_found_out else str(encoding))
    if b"\0" in raw and not codec.name.startswith(("utf-16", "utf-32")):
        raise BinaryFile(f"{name} is a binary file. Name only text files.")
    decoder = io.IncrementalNewlineDecoder(codec.incrementaldecoder(), translate=True)
    while True:
        try:
            text = decoder.decode(raw, final=not raw)
        except UnicodeError as error:
            line += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise InputError(f"{name}:{line}: this is not {encoding or 'UTF-8 or UTF-16'} text. {mend}") from None
        if text:
            yield text
        if not raw:
            return
        raw, line = file.read(_CHUNK_BYTES), line + text.count("\n")


def _detect_encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark shows as a zero in every other byte.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if min(even, odd) == 0 and max(even, odd) > len(head) / 4:
        return "utf-16-be" if even else "utf-16-le"
    return "utf-8-sig"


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


def first_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:300].rstrip(".") + "."
