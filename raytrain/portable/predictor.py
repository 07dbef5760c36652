"""From rows to predictions: a label, a number, a vector or a text for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .images import upright_rgb
from .pooling import pooled

Row = Mapping[str, Any]
"""Has `image`, or `text` and perhaps `text_pair`, or `prompt`, which may be messages. A reward's text may be too."""


@dataclass(frozen=True)
class Settings:
    """What of training a prediction must repeat."""

    task: str
    max_length: int
    pad_token_id: int = 0
    labels: list[str] = field(default_factory=list)
    problem_type: str = "single_label_classification"
    has_token_types: bool = False
    pooling: str = "mean"
    normalizes: bool = False
    is_chat: bool = False
    is_reward: bool = False
    stops: list[int] = field(default_factory=list)


class NoRoomError(ValueError):
    """Its second argument is the row's place."""


@dataclass(frozen=True)
class Predictor:
    model: Any
    settings: Settings
    tokenizer: Any = None
    preprocess: Callable[[Any], Tensor] | None = None

    @torch.no_grad()
    def __call__(self, rows: Sequence[Row], batch_size: int = 32, max_new_tokens: int = 64) -> list[Any]:
        """Texts of like length share a batch, which changes no more than the rounding."""
        if self.preprocess:
            inputs: list[Any] = [row["image"] for row in rows]
            order = list(range(len(rows)))
        else:
            inputs = [self._encoded(row, place) for place, row in enumerate(rows)]
            order = sorted(range(len(rows)), key=lambda place: len(inputs[place]["input_ids"]))
        found: dict[int, Any] = {}
        for start in range(0, len(order), batch_size):
            places = order[start : start + batch_size]
            found |= dict(zip(places, self._predict([inputs[one] for one in places], max_new_tokens), strict=True))
        return [found[place] for place in range(len(rows))]

    def _encoded(self, row: Row, place: int) -> dict[str, list[int]]:
        settings, cut = self.settings, {"truncation": True, "max_length": self.settings.max_length}
        if settings.task == "causal":
            tokens = self._tokens(row["prompt"], is_prompt=True) or [self.tokenizer.eos_token_id or 0]
            if len(tokens) >= settings.max_length:
                raise NoRoomError(f"its prompt has {len(tokens):,} tokens, which leaves the model no room", place)
            return {"input_ids": tokens}
        if settings.is_reward:
            return {"input_ids": self._tokens(row["text"], is_prompt=False)[: settings.max_length]}
        if settings.task == "seq2seq":
            said = row["prompt"]
            texts = [said if isinstance(said, str) else "\n".join(message["content"] for message in said)]
        else:
            texts = [row["text"].strip() if settings.task == "embedding" else row["text"]]
            texts += [row["text_pair"]] if row.get("text_pair") else []
        options = {"return_token_type_ids": settings.has_token_types, "return_attention_mask": False}
        return dict(self.tokenizer(*texts, **cut, **options))

    def _tokens(self, said: Any, *, is_prompt: bool) -> list[int]:
        if isinstance(said, str) and not (self.settings.is_chat and is_prompt):
            tokens, end = self.tokenizer(said)["input_ids"], self.tokenizer.eos_token_id
            bare = tokens[:-1] if tokens[-1:] == [end] else tokens
            return bare if is_prompt or end is None else [*bare, end]
        messages = [{"role": "user", "content": said}] if isinstance(said, str) else list(said)
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_prompt)
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _predict(self, inputs: list[Any], max_new_tokens: int) -> list[Any]:
        settings = self.settings
        if settings.task in ("causal", "seq2seq"):
            return self._written(inputs, max_new_tokens)
        batch = self._batch(inputs)
        output = self.model(**batch)
        if settings.task == "embedding":
            vectors = pooled(output, batch["attention_mask"], settings.pooling)
            return (F.normalize(vectors) if settings.normalizes else vectors).tolist()
        logits = (output["logits"] if isinstance(output, Mapping) else output).float()
        if settings.problem_type == "regression":
            return logits.squeeze(1).tolist()
        if settings.problem_type == "multi_label_classification":
            return [
                [name for name, one in zip(settings.labels, row, strict=True) if one > 0] for row in logits.tolist()
            ]
        return [settings.labels[number] for number in logits.argmax(1).tolist()]

    def _written(self, inputs: list[Any], most: int) -> list[str]:
        """The likeliest text. A prompt that leaves less room than its neighbours does not shorten their answers."""
        settings, is_causal = self.settings, self.settings.task == "causal"
        room = settings.max_length - len(inputs[-1]["input_ids"]) * is_causal
        if room < most and inputs[1:]:
            return [text for one in inputs for text in self._written([one], most)]
        batch = self._batch(inputs)
        greedily = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}
        ends = {"eos_token_id": settings.stops or None, "pad_token_id": settings.pad_token_id}
        written = self.model.generate(**batch, max_new_tokens=min(most, room), **greedily, **ends)
        texts = []
        for tokens in written[:, batch["input_ids"].size(1) if is_causal else 1 :].tolist():
            length = next((place for place, token in enumerate(tokens) if token in settings.stops), None)
            texts.append(self.tokenizer.decode(tokens[:length], skip_special_tokens=True))
        return texts

    def _batch(self, inputs: list[Any]) -> dict[str, Tensor]:
        device = next(self.model.parameters()).device
        if self.preprocess:
            return {"pixel_values": torch.stack([self.preprocess(upright_rgb(one)) for one in inputs]).to(device)}
        inputs = [one | {"attention_mask": [1] * len(one["input_ids"])} for one in inputs]
        return {
            name: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(one[name], device=device) for one in inputs],
                batch_first=True,
                padding_value=self.settings.pad_token_id * (name == "input_ids"),
                padding_side="left" if self.settings.task == "causal" else "right",
            )
            for name in inputs[0]
        }
