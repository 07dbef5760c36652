"""A KV cache within any model that has the attention hook. A prompt's keys and values serve all its completions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.tensors import devices
from raytrain.tensors.model_spec import AROUND_ATTENTION


class KvCache:
    """Its first pass is on the prompts, padded on the right. Each later one is on a token of each completion.

    It holds only what this rank computes: its stages' layers, and its share of the heads.
    """

    def __init__(self, lengths: Tensor, copies: int, most: int) -> None:
        self._lengths, self._copies, self._most = lengths, copies, most
        self._layers: list[list[Tensor]] = []
        self._calls = self._written = 0

    @contextmanager
    def within(self, model: nn.Module) -> Iterator[None]:
        before = {layer: vars(layer).get(AROUND_ATTENTION) for layer in model.modules()}
        for layer in before:
            setattr(layer, AROUND_ATTENTION, self)
        try:
            yield
        finally:
            for layer, hook in before.items():
                setattr(layer, AROUND_ATTENTION, hook)

    def advance(self) -> None:
        self._calls, self._written = 0, self._written + 1

    def __call__(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        dtype = torch.float32 if query.is_cpu else devices.compute_dtype(query)
        if not self._written:
            of_prompts = [one.to(dtype).contiguous() for one in (key, value)]
            shapes = ((len(one) * self._copies, one.size(1), self._most, one.size(3)) for one in of_prompts)
            self._layers.append([*of_prompts, *map(of_prompts[0].new_empty, shapes)])
            return attend(query, key, value, *args, **options)
        prompt_keys, prompt_values, keys, values = self._layers[self._calls]
        self._calls, count = self._calls + 1, self._written
        keys[:, :, count - 1], values[:, :, count - 1] = key[:, :, 0], value[:, :, 0]
        with torch.autocast(query.device.type, enabled=False):
            scaled = query[:, :, 0].to(dtype) * (options.get("scale") or query.size(-1) ** -0.5)
            mixed = self._attend(
                scaled, prompt_keys, prompt_values, keys[:, :, :count], values[:, :, :count], options.get("window")
            )
        return mixed[:, None].to(query.dtype)

    def _attend(
        self,
        query: Tensor,
        prompt_keys: Tensor,
        prompt_values: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
    ) -> Tensor:
        """In the subscripts: prompts, their completions, key-value heads, the queries of each, tokens, features."""
        rows, count = (len(prompt_keys), self._copies), keys.size(2)
        query, keys, values = (
            query.unflatten(1, (keys.size(1), -1)).unflatten(0, rows),
            keys.unflatten(0, rows),
            values.unflatten(0, rows),
        )
        to_prompt = torch.einsum("pchqf,phtf->pchqt", query, prompt_keys)
        scores = torch.cat([to_prompt, query @ keys.mT], -1).float()
        back = self._lengths[:, None] - 1 - torch.arange(prompt_keys.size(2), device=query.device)
        own = torch.arange(count - 1, -1, -1, device=query.device).expand(len(back), -1)
        distances = torch.cat([(back + count).where(back >= 0, -1), own], -1)
        is_visible = (distances >= 0) & (distances < window) if window else distances >= 0
        weights = scores.where(is_visible[:, None, None, None], -torch.inf).softmax(-1).to(query.dtype)
        mixed = torch.einsum("pchqt,phtf->pchqf", weights[..., :-count], prompt_values) + weights[..., -count:] @ values
        return mixed.flatten(2, 3).flatten(0, 1)
