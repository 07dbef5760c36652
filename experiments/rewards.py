"""A reward function, as TRL takes it. `value` is a column of the data."""

import re


def repeats_the_value(completions: list[str], value: list[str], **_columns: list) -> list[float]:
    """Any other number counts for a little, which shows the way."""
    numbers = (re.findall(r"\d+", completion) for completion in completions)
    return [1.0 if right in found else 0.2 * bool(found) for found, right in zip(numbers, value, strict=True)]
