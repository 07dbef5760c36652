"""Reading text files as people save them, and wording for messages."""

import codecs
import difflib
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from raytrain.core.errors import InputError

_CHUNK_BYTES = 1 << 22
# UTF-32's marks come first, since the little-endian one begins like UTF-16's.
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_chunks(path: Path) -> Iterator[str]:
    """Stream a UTF-8, UTF-16 or UTF-32 file as text, without its byte order mark and with "\\n" line ends."""
    try:
        with path.open("rb") as file:
            yield from _decode(path, file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def _decode(path: Path, file: io.BufferedReader) -> Iterator[str]:
    encoding = _detect_encoding(file.peek(256)[:256])
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    while True:
        raw = file.read(_CHUNK_BYTES)
        try:
            text = decoder.decode(raw, final=not raw)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise InputError(f"{path}:{line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
        if text:
            yield text
        if not raw:
            return
        line += text.count("\n")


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
