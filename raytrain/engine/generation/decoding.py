"""Completing a batch of prompts through the executor that trains the model, so on any layout."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raytrain.data.samples import stacked
from raytrain.engine.generation.kv_cache import KvCache
from raytrain.engine.generation.sampling import Sampler
from raytrain.engine.post_training.policies import Policy
from raytrain.models.modes import evaluation_mode
from raytrain.parallel.readings import whole_logits
from raytrain.tensors.batch import IGNORE, Batch


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)
    """With the token that stopped it, if one did."""
    entropy: float = 0.0
    """Summed over its tokens."""


def prompts_in(batch: Batch) -> list[list[int]]:
    """Each sample's tokens up to the first that has a label."""
    each = batch.rows_per_sample
    lasts = (batch.target[::each] != IGNORE).int().argmax(1).tolist()
    return [row[: last + 1] for row, last in zip(batch.input_tensors()[0][::each].tolist(), lasts, strict=True)]


@dataclass(frozen=True)
class Decoder:
    """A model without the attention hook has no KV cache, and reads each whole sequence again for every token."""

    policy: Policy
    stops: Collection[int]
    max_length: int

    def complete(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], copies: int, most: int, temperature: float
    ) -> list[list[Completion]]:
        """Every rank calls this. The ranks of one copy of the model bring the same prompts, and get the same."""
        model, mesh = self.policy.model, self.policy.model.mesh
        lengths = torch.tensor(list(map(len, prompts)), device=mesh.device)
        cache = KvCache(lengths, copies, most) if model.spec.has_attention_hook else None
        sampler, rows = Sampler(seeds, copies, temperature), [prompt for prompt in prompts for _ in range(copies)]
        completions, batch = [Completion() for _ in rows], self._whole(prompts, has_cache=bool(cache))
        is_in_lockstep = mesh.copies.shards.size > 1 or mesh.expert.size > 1
        eagerly = torch.compiler.set_stance("force_eager")
        with evaluation_mode(model.module), eagerly, cache.within(model.module) if cache else nullcontext():
            while True:
                is_open = self._extend(rows, completions, self._drawn(batch, sampler, len(rows)), most)
                if not (
                    mesh.world.largest(torch.tensor(int(is_open), device=mesh.device)) if is_in_lockstep else is_open
                ):
                    return [completions[start : start + copies] for start in range(0, len(rows), copies)]
                if cache:
                    cache.advance()
                    batch = self._last_tokens(rows, completions)
                else:
                    written = [
                        (row + one.tokens)[: self.max_length] for row, one in zip(rows, completions, strict=True)
                    ]
                    batch = self._whole(written, has_cache=False)

    def _drawn(self, batch: Batch, sampler: Sampler, rows: int) -> list[list[float]]:
        """Each row's token and entropy, which a pipeline's last stage tells the others."""
        mesh = self.policy.model.mesh
        drawn = torch.zeros(rows, 2, dtype=torch.float64, device=mesh.device)
        for logits in self.policy.read([batch.to(mesh.device)]):
            logits = logits if len(logits) == rows else logits.repeat_interleave(rows // len(logits), 0)
            drawn[:, 0], drawn[:, 1] = sampler.draw(logits)
        return mesh.pipeline.sum(drawn).tolist()

    def _extend(
        self, rows: Sequence[list[int]], completions: Sequence[Completion], drawn: list[list[float]], most: int
    ) -> bool:
        """Gives whether any has yet to end."""

        def is_open(prompt: list[int], tokens: list[int]) -> bool:
            return not tokens or (
                tokens[-1] not in self.stops and len(tokens) < min(most, self.max_length - len(prompt))
            )

        for prompt, completion, (token, entropy) in zip(rows, completions, drawn, strict=True):
            if is_open(prompt, completion.tokens):
                completion.tokens.append(int(token))
                completion.entropy += entropy
        return any(is_open(prompt, one.tokens) for prompt, one in zip(rows, completions, strict=True))

    def _whole(self, rows: Sequence[list[int]], *, has_cache: bool) -> Batch:
        """A label marks where the logits are wanted."""
        tokens, labels = (
            stacked(rows, 0, self.max_length),
            stacked([[*[IGNORE] * len(row[1:]), 0] for row in rows], IGNORE, self.max_length),
        )
        return Batch(
            len(rows),
            (),
            {"input_ids": tokens},
            labels,
            documents=_one_each(tokens) if has_cache else None,
            reading=whole_logits,
        )

    def _last_tokens(self, rows: Sequence[list[int]], completions: Sequence[Completion]) -> Batch:
        tokens = torch.tensor([one.tokens[-1:] for one in completions])
        positions = torch.tensor([[len(row) + len(one.tokens) - 1] for row, one in zip(rows, completions, strict=True)])
        inputs = {"input_ids": tokens, "position_ids": positions.clamp(max=self.max_length - 1)}
        return Batch(len(rows), (), inputs, torch.zeros_like(tokens), documents=_one_each(tokens), reading=whole_logits)


def _one_each(tokens: Tensor) -> Tensor:
    return tokens.new_zeros((len(tokens), 1))
