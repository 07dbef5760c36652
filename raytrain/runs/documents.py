"""The JSON files of a run. Each carries the version of its format."""

import json
from typing import Any

from raytrain.core.errors import InputError
from raytrain.core.storage import Location

FORMAT = 1


def encode(document: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **document}, indent=2).encode() + b"\n"


def read_document(file: Location) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(file.read())
        is_newer = document["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error}). Restore it, or move its folder out of the way.") from None
    if is_newer:
        raise InputError(f"{file} has format {document['format']}, and this raytrain reads {FORMAT}. Upgrade it.")
    return document
