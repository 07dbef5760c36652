"""Reward functions, as users write them for TRL."""

import json
import math
import time
from pathlib import Path


def low_tokens(prompts, completion_ids, **_):
    with Path("written.jsonl").open("a") as file:
        file.write(json.dumps([prompts[0], completion_ids]) + "\n")
    return [sum(token < 128 for token in tokens) for tokens in completion_ids]


def faulty(prompts, completion_ids, **_):
    """As `low_tokens`, but for the fault that a file names for a prompt."""
    start, _, fault = Path("fault").read_text().partition("|")
    if prompts[0].startswith(start):
        time.sleep(60 * (fault == "hangs"))
        return {"nan": [math.nan] * len(prompts), "short": [1.0], "text": ["good"] * len(prompts)}[fault]
    return low_tokens(prompts, completion_ids)


def in_trl(completion_ids, **_):
    return [float(sum(token < 128 for token in tokens)) for tokens in completion_ids]
