"""A row as what a trained model is asked about."""

from typing import Any

from raytrain.data.reading.conversations import as_context, with_system
from raytrain.data.reading.examples import texts_to_classify
from raytrain.data.reading.fields import Columns, Fields, fields_of, find_column, is_blank, required_column, text_of
from raytrain.data.reading.messages import holds_messages, messages_of
from raytrain.data.reading.rows import BadRow


def query_of(row: Any, columns: Columns, *, task: str, is_chat: bool, is_reward: bool) -> dict[str, Any]:
    fields = fields_of(row)
    if is_reward:
        return {"text": _answered(fields, columns, is_chat)}
    if task == "embedding":
        role = "anchor" if "text" not in columns and find_column(fields, "anchor", columns) else "text"
        return {"text": _said(fields, "text" if find_column(fields, "text", columns) else role, columns)}
    if task == "sequence_classification":
        return dict(zip(("text", "text_pair"), texts_to_classify(row, columns).parts, strict=False))
    role = next((role for role in ("messages", "prompt", "text") if find_column(fields, role, columns)), "prompt")
    prompt = _said(fields, role, columns)
    if isinstance(prompt, str) and not is_chat:
        return {"prompt": prompt}
    messages = with_system(fields, _as_messages(prompt, "user"))
    return {"prompt": messages[:-1] if messages[1:] and messages[-1]["role"] == "assistant" else messages}


def _answered(fields: Fields, columns: Columns, is_chat: bool) -> Any:
    if not (find_column(fields, "prompt", columns) and find_column(fields, "completion", columns)):
        return _said(fields, "messages" if find_column(fields, "messages", columns) else "text", columns)
    prompt, answer = _said(fields, "prompt", columns), _said(fields, "completion", columns)
    if isinstance(prompt, str) and isinstance(answer, str) and not is_chat:
        return prompt + answer
    return with_system(fields, _as_messages(prompt, "user") + _as_messages(answer, "assistant"))


def _said(fields: Fields, role: str, columns: Columns) -> Any:
    if is_blank(value := fields[name := required_column(fields, role, columns)]):
        raise BadRow(f"its `{name}` is empty.")
    is_listed = role != "text" and holds_messages(value)
    return as_context(messages_of(value, f"`{name}`", [])) if is_listed else text_of(value, f"`{name}`")


def _as_messages(said: Any, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": said}] if isinstance(said, str) else said
