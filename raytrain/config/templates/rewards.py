"""Reward functions. Each argument is a list, with an item for each completion."""


def has_answer(completions: list[list[dict[str, str]]], answer: list[str], **_other_columns: object) -> list[float]:
    return [float(right in messages[-1]["content"]) for messages, right in zip(completions, answer, strict=True)]
