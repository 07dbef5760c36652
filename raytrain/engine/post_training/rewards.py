"""Reward functions: the built-in ones, and calling the user's as TRL does."""

import asyncio
import inspect
import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raytrain.config.schema.base import seconds
from raytrain.config.schema.loss import ExactMatch, Grpo, RewardFunction, UserReward
from raytrain.core import usercode
from raytrain.core.errors import InputError, UserFunctionError, user_traceback
from raytrain.core.text import brief, did_you_mean

_GIVEN = ("prompts", "completions", "completion_ids")
_HINT = "Fix it, and submit the same file to go on."


class Rewards:
    def __init__(self, config: Grpo) -> None:
        self._configs, self._timeout_s = config.rewards, seconds(config.reward_timeout)
        self._functions = list(map(_function_of, config.rewards))
        self.weights = torch.tensor([one.weight for one in config.rewards], dtype=torch.float64)
        seen: Counter[str] = Counter()
        self.names = []
        for name in (one.type.rpartition(":")[2] for one in config.rewards):
            seen[name] += 1
            self.names.append(f"{name}_{seen[name]}" if seen[name] > 1 else name)

    def check(self, columns: Collection[str]) -> None:
        """Refuse a function that needs a column which no row has."""
        for config, function in zip(self._configs, self._functions, strict=True):
            needs = [config.column] if isinstance(config, ExactMatch) else _keywords(function, required=True)
            for name in (name for name in needs if name not in {*_GIVEN, *columns}):
                hint = did_you_mean(name, {*_GIVEN, *columns}) or " Add it to the data."
                raise InputError(f"`{config.type}` needs `{name}`, and the rows have no such column.{hint}")

    def of_group(self, note: Mapping[str, Any], texts: Sequence[str], tokens: Sequence[list[int]]) -> Tensor:
        """Completions x functions, for one prompt. NaN stands for None. Raises `UserFunctionError`."""
        found = []
        for config, function in zip(self._configs, self._functions, strict=True):
            columns = {
                name: [value] * len(texts) for name, value in (note["columns"] | {"prompts": note["prompt"]}).items()
            }
            completions = [[{"role": "assistant", "content": text}] if note["is_chat"] else text for text in texts]
            arguments = columns | {"completions": completions, "completion_ids": list(map(list, tokens))}
            try:
                found.append(_checked(self._call(function, arguments), len(texts)))
            except UserFunctionError as error:
                prompt = brief(_text(note["prompt"]))
                raise UserFunctionError(f"On the prompt {prompt}, the reward function {config.type} {error}") from None
        return torch.tensor(found, dtype=torch.float64).T

    def total(self, rewards: Tensor) -> Tensor:
        return (rewards * self.weights).nansum(-1).where(~rewards.isnan().all(-1), torch.nan)

    def _call(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """In a thread, which is left behind if it hangs."""
        result: Future[Any] = Future()
        takes_any = any(one.kind is one.VAR_KEYWORD for one in inspect.signature(function).parameters.values())
        taken = arguments if takes_any else {name: arguments[name] for name in _keywords(function) if name in arguments}

        def run() -> None:
            try:
                value = function(**taken)
                result.set_result(asyncio.run(value) if inspect.iscoroutine(value) else value)
            except BaseException as error:  # a function that runs generated code may be told to exit
                result.set_exception(error)

        threading.Thread(target=run, name="reward", daemon=True).start()
        if not wait([result], self._timeout_s).done:
            raise UserFunctionError(
                f"has not returned within {self._timeout_s:g} s. "
                "Fix it or raise loss.reward_timeout, and submit again to go on."
            )
        if error := result.exception():
            raise UserFunctionError(f"failed:\n{user_traceback(error)}\n{_HINT}")
        return result.result()


def _checked(values: Any, count: int) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != count:
        raise UserFunctionError(f"returned {brief(values)}, and not a list of {count} rewards. {_HINT}")
    for value in (value for value in values if value is not None):
        if not hasattr(value, "__float__") or getattr(value, "shape", None) or not math.isfinite(value):
            raise UserFunctionError(
                f"returned {brief(value)} for a completion. It must be a finite number, or None. {_HINT}"
            )
    return [math.nan if value is None else float(value) for value in values]


def _keywords(function: Callable[..., Any], *, required: bool = False) -> list[str]:
    named = (
        one
        for one in inspect.signature(function).parameters.values()
        if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
    )
    return [one.name for one in named if not required or one.default is one.empty]


def _function_of(config: RewardFunction) -> Callable[..., Any]:
    """The user's may be a class or a factory that takes the `args`."""
    if not isinstance(config, UserReward):
        return partial(_exact_match if isinstance(config, ExactMatch) else _has_format, config)
    named = usercode.resolve(config.type)
    is_made = inspect.isclass(named) or not (
        set(_GIVEN) & set(_keywords(named)) or usercode.signature_mismatch(named, **config.args, completions=[]) is None
    )
    function = usercode.call(config.type, config.args) if is_made else partial(named, **config.args)
    if not callable(function):
        raise InputError(f"{config.type} must take `completions`, or return a function that does.")
    return function


def _text(said: Any) -> str:
    return said if isinstance(said, str) else str(said[-1]["content"])


def _exact_match(config: Any, /, completions: list[Any], **columns: list[Any]) -> list[float | None]:
    def answer_in(text: str) -> str | None:
        if not config.pattern:
            return text.strip()
        matches = list(re.finditer(config.pattern, text, re.DOTALL))
        return (matches[-1][min(matches[-1].re.groups, 1)] or "").strip() if matches else None

    pairs = zip(completions, columns[config.column], strict=True)
    return [None if right is None else float(answer_in(_text(one)) == str(right).strip()) for one, right in pairs]


def _has_format(config: Any, /, completions: list[Any]) -> list[float | None]:
    return [float(re.fullmatch(config.pattern, _text(one).strip(), re.DOTALL) is not None) for one in completions]
