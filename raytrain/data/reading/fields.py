"""What a row says, under whichever of the usual names: a document, or a conversation."""

import json
import re
from collections.abc import Mapping
from typing import Any

from raytrain.core.text import listed
from raytrain.data.reading.rows import BadRow

Message = dict[str, Any]

_NAMES = {
    "text": ("text", "content", "document"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "input"),
    "completion": ("completion", "output", "response", "answer"),
}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


def document_of(row: Any, columns: Mapping[Any, str]) -> str:
    if isinstance(row, str):
        return _text(row, "the row")
    fields = _fields(row)
    name = _required(fields, "text", columns)
    return _text(fields[name], f"`{name}`")


def conversation_of(row: Any, columns: Mapping[Any, str]) -> list[Message]:
    fields = {"messages": row} if isinstance(row, list) else _fields(row)
    has_messages = "messages" in columns or (not columns and _column(fields, "messages", columns))
    messages = _messages(fields[_required(fields, "messages", columns)]) if has_messages else _pair(fields, columns)
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(fields["system"], "`system`")})
    if not any(one["role"] == "assistant" and (one["content"].strip() or one.get("tool_calls")) for one in messages):
        raise BadRow("it has no answer to learn.")
    if messages[0]["role"] == "assistant":
        messages.insert(0, {"role": "user", "content": ""})
    return messages


def _pair(fields: dict[str, Any], columns: Mapping[Any, str]) -> list[Message]:
    asking, answering = (_required(fields, role, columns) for role in ("prompt", "completion"))
    prompt, completion = fields[asking], fields[answering]
    if isinstance(prompt, list):
        asked = _messages(prompt)
    else:
        # Alpaca's rows, and Dolly's, have what the instruction is about in a field of its own.
        extras = [
            name for name in ("input", "context") if name != asking and fields.get(name) and "prompt" not in columns
        ]
        asked = [
            {"role": "user", "content": "\n\n".join(_text(fields[name], f"`{name}`") for name in [asking, *extras])}
        ]
    if not any(message["content"].strip() for message in asked):
        raise BadRow(f"its `{asking}` is empty.")
    if isinstance(completion, list):
        return asked + _messages(completion)
    return [*asked, {"role": "assistant", "content": _text(completion, f"`{answering}`")}]


def _messages(value: Any) -> list[Message]:
    if isinstance(value, str):  # as in a CSV file
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise BadRow("its messages are text that is not JSON.") from None
    if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
        raise BadRow('its messages must be a list such as [{"role": "user", "content": "..."}].')
    return [_message(_fields(item), f"message {number}") for number, item in enumerate(value, start=1)]


def _message(fields: dict[str, Any], what: str) -> Message:
    stated = str(fields.get("role") or fields.get("from")).strip().lower()
    if (role := _ROLES.get(stated, stated)) not in _KNOWN_ROLES:
        raise BadRow(f"{what} has the role `{stated[:40]}`, and not {listed(_KNOWN_ROLES)}.")
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), what) for part in content)
    calls = {key: fields[key] for key in ("tool_calls", "tool_call_id", "name") if fields.get(key)}
    return {"role": role, "content": _text("" if content is None and "tool_calls" in calls else content, what), **calls}


def _fields(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise BadRow("it is not an object with named fields.")
    return {_plain(name): value for name, value in row.items()}


def _plain(name: str) -> str:
    return name.strip().lower()


def _column(fields: dict[str, Any], role: str, columns: Mapping[Any, str]) -> str | None:
    names = [_plain(columns[role])] if role in columns else _NAMES[role]
    return next((name for name in names if fields.get(name) is not None), None)


def _required(fields: dict[str, Any], role: str, columns: Mapping[Any, str]) -> str:
    if name := _column(fields, role, columns):
        return name
    present = [f"`{name[:40]}`" for name, value in fields.items() if value is not None][:10]
    has = f"only {listed(present, 'and')}" if present else "nor any other value"
    raise BadRow(f"it has no `{columns.get(role, role)}`, {has}. data.columns.{role} names the column.")


def _text(value: Any, what: str) -> str:
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str):
        raise BadRow(f"{what} is {'empty' if value is None else f'a {type(value).__name__}'}, and not text.")
    if not value.isascii() and _HALF_A_CHARACTER.search(value):
        raise BadRow(f"{what} holds half of a Unicode surrogate pair.")
    return value.replace("\r\n", "\n")
