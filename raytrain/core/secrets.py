"""Keeping secrets out of what is stored, printed or tracked."""

import re
from collections.abc import Mapping
from typing import Any

# A password may hold "/" and "@", so after "user:" everything up to the last "@" is masked.
_USERINFO = re.compile(r"(?<=://)(?:[^\s:/@]{0,256}:[^\s]{0,2048}|[^\s/]{1,2048})@")
_QUERY_SECRET = re.compile(r"(?i)([?&;][\w-]{0,64}(?:token|key|secret|password|pwd|signature|sig|credential)=)[^\s&;]+")
# Shorter values, and numbers, occur in ordinary text by chance.
_SHORTEST_SECRET = 6


def mask_credentials(text: str) -> str:
    """Mask the user, password and secret query values of every URI in the text."""
    if "://" not in text:
        return text
    return _QUERY_SECRET.sub(r"\1***", _USERINFO.sub("***@", text))


def masked(value: Any) -> Any:
    """Mask the credentials in all text within mappings and lists."""
    if isinstance(value, dict):
        return {key: masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return mask_credentials(value) if isinstance(value, str) else value


def redact(text: str, environment: Mapping[str, str]) -> str:
    """Turn the given variables' values back into `${env:NAME}`, and mask credentials in URIs."""
    for name, value in sorted(environment.items(), key=lambda item: -len(item[1])):
        if len(value) >= _SHORTEST_SECRET and not re.fullmatch(r"[\d.e+-]{,12}", value):
            text = text.replace(value, f"${{env:{name}}}")
    return mask_credentials(text)
