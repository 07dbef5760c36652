"""A reward that costs nothing, and differs among a prompt's completions."""


def brevity(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    return [-len(messages[0]["content"]) / 100 for messages in completions]
