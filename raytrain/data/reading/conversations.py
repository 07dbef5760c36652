"""A row as a conversation: its messages, which of them are learned, and what else its template is given."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytrain.data.reading.fields import (
    USUAL_NAMES,
    Columns,
    Fields,
    fields_of,
    find_column,
    first_filled,
    is_blank,
    is_within,
    refuse_rivals,
    required_column,
    structure_of,
    text_of,
)
from raytrain.data.reading.marks import is_row_learned, truth_of
from raytrain.data.reading.messages import (
    LEARNED,
    REASONING,
    Message,
    as_text,
    holds_messages,
    message_of,
    messages_of,
    reasoning,
)
from raytrain.data.reading.rows import BadRow
from raytrain.data.reading.tools import Tool, function_of, tools_of

_SUBJECTS = ("input", "context")
"""Alpaca's rows, and Dolly's, have what the instruction is about in a field of its own."""
SYSTEM = ("system", "system_prompt", "system_message")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_REASONING_MODES = ("on", "off", "none", "low", "medium", "high")
"""A column of that name may say how a model was run, in place of what it thought."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template: `tools`, `documents`, and the row's `chat_template_kwargs`."""

    @property
    def answers(self) -> list[int]:
        """The places of the messages that are learned."""
        return [place for place, message in enumerate(self.messages) if LEARNED in message]

    def texts(self) -> Iterator[str]:
        """All that it says, to fit a tokenizer to."""
        for message in self.messages:
            yield str(as_text(message["content"]))
            yield from (str(message[key]) for key in (*REASONING, "tool_calls") if key in message)
        yield from map(str, self.variables.values())


def conversation_of(row: Any, columns: Columns) -> Conversation:
    fields = {"messages": row} if isinstance(row, list) else fields_of(row)
    named = {find_column(fields, role, columns) for role in columns}
    others = {name: value for name, value in fields.items() if name not in named}  # a column has one meaning
    if name := first_filled({key: others.get(key) for key in _MEDIA if others.get(key) != "[]"}, _MEDIA):
        raise BadRow(f"it has `{name}`, and only text can be trained on.")
    variables = variables_of(others)
    tools = variables.get("tools", [])
    is_listed = "messages" in columns or (not columns and first_filled(fields, USUAL_NAMES["messages"]))
    turns = (_listed_turns if is_listed else _prompt_and_completion)(fields, columns, tools)
    messages = with_system(others, _with_history(others, turns, tools))
    answers = [one for one in messages if LEARNED in one] or [one for one in messages if one["role"] == "assistant"]
    if not any(map(_says_something, answers)):
        raise BadRow("it has no answer to learn.")
    completion = None if is_listed else find_column(fields, "completion", columns)
    is_learned = is_row_learned(others, completion, answers[-1]["content"])
    return Conversation(messages if is_learned else as_context(messages), variables)


def _listed_turns(fields: Fields, columns: Columns, tools: list[Tool]) -> list[Message]:
    name = required_column(fields, "messages", columns)
    messages = messages_of(fields[name], f"`{name}`", tools)
    if columns:
        return messages
    if messages[-1]["role"] != "assistant" and first_filled(fields, USUAL_NAMES["completion"]):
        messages = as_context(messages) + _completion(fields, columns, tools)
    if rival := _other_conversation(fields, name, messages, tools):
        raise BadRow(f"it has both `{name}` and `{rival}`, which differ. data.columns names what to use.")
    return messages


def _other_conversation(fields: Fields, name: str, messages: list[Message], tools: list[Tool]) -> str | None:
    """A column that says what the messages do not. One that only holds the bare question or answer does not count."""

    def unsaid(names: Sequence[str]) -> str | None:
        for other in (one for one in names if one != name and not is_blank(fields.get(one))):
            value = text_of(fields[other], f"`{other}`") if isinstance(fields[other], str) else fields[other]
            its = messages_of(value, f"`{other}`", tools) if holds_messages(value) else [{"content": value}]
            if not all(is_within(as_text(one["content"]), said) for one in its):
                return other
        return None

    said = [as_text(message["content"]) for message in messages]
    lists = [other for other in USUAL_NAMES["messages"] if other != name and holds_messages(fields.get(other))]
    if rival := unsaid([*lists, "completion"]):
        return rival
    is_unasked = all(message["role"] != "user" for message in messages)
    asking = first_filled(fields, USUAL_NAMES["prompt"])
    return unsaid([asking]) if asking and (is_unasked or unsaid(USUAL_NAMES["completion"])) else None


def _prompt_and_completion(fields: Fields, columns: Columns, tools: list[Tool]) -> list[Message]:
    asking, answering = (required_column(fields, role, columns) for role in ("prompt", "completion"))
    if "prompt" not in columns:
        rivals = [name for name in USUAL_NAMES["prompt"] if name not in (*_SUBJECTS, answering)]
        refuse_rivals(fields, asking, rivals, "data.columns.prompt names the one to use.")
    prompt = fields[asking]
    subjects = [name for name in _SUBJECTS if name not in (asking, answering) and not is_blank(fields.get(name))]
    if holds_messages(prompt):
        asked = messages_of(prompt, f"`{asking}`", tools)
        refuse_rivals(fields | {asking: asked}, asking, subjects, "Put it into a message.")
    else:
        if asking not in USUAL_NAMES["prompt"]:  # such a column is often made from the others
            subjects = [name for name in subjects if not _is_quoted(str(fields[name]).strip(), str(prompt))]
        texts = [text_of(fields[name], f"`{name}`") for name in (asking, *subjects)]
        asked = [{"role": "user", "content": "\n\n".join(texts)}]
    if not any(map(_says_something, asked)):
        raise BadRow(f"its `{asking}` is empty.")
    asked, answered = as_context(asked), _completion(fields, columns, tools)
    repeats_prompt = as_context(answered[: len(asked)]) == asked
    return asked + answered[len(asked) * repeats_prompt :]


def _is_quoted(part: str, whole: str) -> bool:
    """As it stands, and not by chance within a word."""
    return re.search(r"(?<!\w)\0(?!\w)", whole.replace(part, "\0")) is not None


def _completion(fields: Fields, columns: Columns, tools: list[Tool]) -> list[Message]:
    name = required_column(fields, "completion", columns)
    if "completion" not in columns:
        rivals = [other for other in USUAL_NAMES["completion"] if other != find_column(fields, "prompt", columns)]
        refuse_rivals(fields, name, rivals, "data.columns.completion names the one to use.")
    if holds_messages(fields[name]):
        messages = messages_of(fields[name], f"`{name}`", tools)
        if not any(message["role"] == "assistant" for message in messages):
            raise BadRow(f"its `{name}` has no answer to learn.")
        return messages
    content = text_of(fields[name], f"`{name}`")
    used = (name, find_column(fields, "prompt", columns))
    beside = [key for key in (*REASONING, "tool_calls") if key in fields and key not in used]
    extras = {key: fields[key] for key in beside if not is_within(fields[key], content) and not _is_mode(fields[key])}
    return [message_of({"role": "assistant", "content": content, **extras}, f"`{name}`", tools)]


def _is_mode(value: Any) -> bool:
    return truth_of(value) is not None or str(value).strip().lower() in _REASONING_MODES


def _with_history(fields: Fields, messages: list[Message], tools: list[Tool]) -> list[Message]:
    """Alpaca's earlier exchanges, whose answers are learned too."""
    history = structure_of(fields.get("history"), "`history`")
    if isinstance(history, list) and all(isinstance(pair, list) for pair in history):
        history = [pair for pair in history if not all(map(is_blank, pair))]  # a filler that keeps a column's type
        if any(len(pair) != 2 for pair in history):
            raise BadRow('`history` must be a list of pairs, such as [["question", "answer"]].')
        history = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    if not history:
        return messages
    system = int(messages[0]["role"] == "system")
    return messages[:system] + messages_of(history, "`history`", tools) + messages[system:]


def with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    if not (name := first_filled(fields, SYSTEM)):
        return messages
    refuse_rivals(fields, name, SYSTEM)
    system = text_of(fields[name], f"`{name}`")
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if not is_within(system, as_text(messages[0]["content"])):
        raise BadRow(f"it has both `{name}` and a system message, which differ.")
    return messages


def variables_of(fields: Fields) -> dict[str, Any]:
    variables = structure_of(fields.get("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    if not isinstance(variables, dict):
        raise BadRow("`chat_template_kwargs` must be an object with named values.")
    variables = {name: value for name, value in variables.items() if value is not None}
    definitions = fields.get("tools"), fields.get("functions"), variables.pop("tools", None)
    tools: list[Tool] = []
    for value in definitions:
        known = list(map(function_of, tools))
        tools += [tool for tool in tools_of(value, "`tools`") if function_of(tool) not in known]
    documents = structure_of(fields.get("documents", variables.pop("documents", None)), "`documents`") or []
    if not isinstance(documents, list):
        raise BadRow('`documents` must be a list such as [{"title": "...", "text": "..."}].')
    return variables | {name: value for name, value in (("tools", tools), ("documents", documents)) if value}


def as_context(messages: list[Message]) -> list[Message]:
    return [{key: value for key, value in message.items() if key != LEARNED} for message in messages]


def _says_something(message: Message) -> bool:
    return not is_blank(as_text(message["content"])) or "tool_calls" in message or bool(reasoning(message))
