"""Rows of preferences, prompts, pairs and labelled texts, each as the texts to tokenize and a note of the rest."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from raytrain.data.reading.conversations import SYSTEM, Conversation, as_context, variables_of, with_system
from raytrain.data.reading.fields import (
    USUAL_NAMES,
    Columns,
    Fields,
    fields_of,
    find_column,
    first_filled,
    is_blank,
    json_value,
    refuse_rivals,
    required_column,
    structure_of,
    text_of,
)
from raytrain.data.reading.marks import truth_of
from raytrain.data.reading.messages import Message, holds_messages, messages_of
from raytrain.data.reading.rows import BadRow

_FIRST_OF_A_PAIR = ("sentence", "sentence1", "premise", "text1")


@dataclass(frozen=True)
class TextRow:
    parts: list[Any]
    """Plain texts, or conversations for a chat template to write."""
    note: dict[str, Any] = field(default_factory=dict)

    def texts(self) -> Iterator[str]:
        for part in self.parts:
            yield from [part] if isinstance(part, str) else part.texts()


def preference_of(row: Any, columns: Columns, *, as_chat: bool, takes_single: bool) -> TextRow:
    """The prompt, and then the prompt with each answer. A single answer's note says whether it is `desirable`."""
    fields, note = fields_of(row), {}
    is_pair = any(find_column(fields, role, columns) for role in ("chosen", "rejected"))
    if not is_pair and find_column(fields, "label", columns):
        if not takes_single:
            raise BadRow("it has one answer with a `label`, which only `kto` learns from, and no `chosen` one.")
        label = required_column(fields, "label", columns)
        if (is_desirable := truth_of(fields[label])) is None:
            raise BadRow(f"its `{label}` is neither true nor false.")
        note = {"desirable": is_desirable}
    names = [required_column(fields, role, columns) for role in (["completion"] if note else ["chosen", "rejected"])]
    if empty := [name for name in names if is_blank(fields[name])]:
        raise BadRow(f"its `{empty[0]}` is empty.")
    variables, asking = variables_of(fields), find_column(fields, "prompt", columns)
    if note or "prompt" in columns:
        asking = required_column(fields, "prompt", columns)
    prompt = _said(fields, asking, variables) if asking and not is_blank(fields[asking]) else ""
    answers = [_said(fields, name, variables) for name in names]
    if answers[1:] == answers[:1]:
        raise BadRow(f"its `{names[0]}` and its `{names[1]}` are the same.")
    if _are_plain(fields, variables, prompt, *answers) and not as_chat:
        texts = [f"{prompt}{answer}" for answer in answers]
        return TextRow([prompt or _common_text(texts), *texts], note)
    asked = _as_messages(prompt, "user") if prompt else []
    wholes = [with_system(fields, _continued(asked, _as_messages(answer, "assistant"))) for answer in answers]
    for name, whole in zip(names, wholes, strict=True):
        if whole[-1]["role"] != "assistant":
            raise BadRow(f"its `{name}` does not end with the assistant's answer.")
    if note:
        shared = with_system(fields, asked) if asked else []
    else:
        alike = takewhile(lambda pair: pair[0] == pair[1], zip(*(as_context(one[:-1]) for one in wholes), strict=False))
        shared = [message for message, _ in alike]
    if not shared:
        raise BadRow("it has no `prompt`, and its answers do not begin with the same message.")
    return TextRow([Conversation(messages, variables) for messages in (as_context(shared), *wholes)], note)


def prompt_of(row: Any, columns: Columns, *, as_chat: bool) -> TextRow:
    """The note has the prompt as reward functions get it, and the other columns under the names that they have."""
    row = {"prompt": row} if isinstance(row, str) else row
    fields = fields_of(row)
    name, variables = required_column(fields, "prompt", columns), variables_of(fields)
    if is_blank(fields[name]):
        raise BadRow(f"its `{name}` is empty.")
    others = {key.strip(): json_value(value, f"`{key}`") for key, value in row.items() if key.strip().lower() != name}
    prompt = _said(fields, name, variables)
    if _are_plain(fields, variables, prompt) and not as_chat:
        return TextRow([prompt], {"prompt": prompt, "columns": others})
    messages = as_context(with_system(fields, _as_messages(prompt, "user")))
    if messages[-1]["role"] == "assistant":
        raise BadRow(f"its `{name}` ends with the assistant's message, and leaves nothing to answer.")
    return TextRow([Conversation(messages, variables)], {"prompt": messages, "columns": others})


def pair_of(row: Any, columns: Columns) -> TextRow:
    """The anchor, the positive, and any negatives: a text, a list of them, or columns such as `negative_1`."""
    fields = fields_of(row)
    texts = [_filled_text(fields, required_column(fields, role, columns)) for role in ("anchor", "positive")]
    if (label := find_column(fields, "label", {})) and not truth_of(fields[label]):
        raise BadRow(f"its `{label}` is not 1 or true, and each row must be a pair that belongs together.")
    numbered = [name for name in fields if re.fullmatch(r"negative_?\d+", name) and "negative" not in columns]
    for name in filter(None, [find_column(fields, "negative", columns), *numbered]):
        value = _list_in(fields[name], name) if _is_a_list_of_texts(fields[name]) else fields[name]
        texts += [
            text_of(one, f"`{name}`") for one in (value if isinstance(value, list) else [value]) if not is_blank(one)
        ]
    if texts[1] in texts[2:]:
        raise BadRow("its positive is also one of its negatives.")
    return TextRow(texts)


def texts_to_classify(row: Any, columns: Columns) -> TextRow:
    fields = fields_of(row)
    if "text" not in columns and not first_filled(fields, USUAL_NAMES["text"]):
        columns = {**columns, "text": name} if (name := first_filled(fields, _FIRST_OF_A_PAIR)) else columns
    texts = [_filled_text(fields, required_column(fields, "text", columns))]
    second = (required_column if "text_pair" in columns else find_column)(fields, "text_pair", columns)
    return TextRow(texts + ([_filled_text(fields, second)] if second and not is_blank(fields[second]) else []))


def labelled_text_of(row: Any, columns: Columns, *, separator: str | None) -> TextRow:
    return TextRow(texts_to_classify(row, columns).parts, {"label": label_of(fields_of(row), columns, separator)})


def label_of(fields: Fields, columns: Columns, separator: str | None) -> str | list[str]:
    """As it is written. Only all rows together tell whether `1.5` is a name or a number."""
    name = required_column(fields, "label", columns)
    if "label" not in columns:
        refuse_rivals(fields, name, USUAL_NAMES["label"][:2], "data.columns.label names the one to use.")
    value = fields[name]
    if isinstance(value, str) and separator:
        value = value.split(separator)
    elif _is_a_list_of_texts(value) or (isinstance(value, str) and re.fullmatch(r"\s*\[[\d\s.,]*\]\s*", value)):
        value = _list_in(value, name)

    def written(one: Any) -> str:
        return str(one).lower() if isinstance(one, bool) else text_of(json_value(one, f"`{name}`"), f"`{name}`").strip()

    if isinstance(value, list):
        return [written(one) for one in value if not is_blank(one)]
    if is_blank(value):
        raise BadRow(f"its `{name}` is empty.")
    return written(value)


def _is_a_list_of_texts(value: Any) -> bool:
    """As a CSV file holds one."""
    return isinstance(value, str) and re.fullmatch(r"""\s*\[\s*(["'].*["'])?\s*\]\s*""", value, re.DOTALL) is not None


def _list_in(text: str, name: str) -> Any:
    """pandas writes a list as Python does."""
    with suppress(BadRow):
        return structure_of(text, f"`{name}`")
    try:
        if re.search(r"'\s+'", text) is None:  # NumPy writes no commas, and Python would join the items
            return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        pass
    raise BadRow(f'its `{name}` looks like a list, and is none. Write one as ["a", "b"].')


def _filled_text(fields: Fields, name: str) -> str:
    if is_blank(fields[name]):
        raise BadRow(f"its `{name}` is empty.")
    return text_of(fields[name], f"`{name}`")


def _said(fields: Fields, name: str, variables: dict[str, Any]) -> str | list[Message]:
    if holds_messages(fields[name]):
        return messages_of(fields[name], f"`{name}`", variables.get("tools", []))
    return text_of(fields[name], f"`{name}`")


def _are_plain(fields: Fields, variables: dict[str, Any], *parts: str | list[Message]) -> bool:
    return all(isinstance(part, str) for part in parts) and not variables and not first_filled(fields, SYSTEM)


def _as_messages(said: str | list[Message], role: str) -> list[Message]:
    return messages_of([{"role": role, "content": said}], "it", []) if isinstance(said, str) else said


def _continued(asked: list[Message], answer: list[Message]) -> list[Message]:
    """An answer may be a whole conversation, which repeats its prompt."""
    return answer if answer[0]["role"] in ("system", "user") else asked + answer


def _common_text(texts: list[str]) -> str:
    """A space before the first difference belongs to the answers' first word."""
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(*texts, strict=False))
    return "".join(character for character, _ in alike).removesuffix(" ")
