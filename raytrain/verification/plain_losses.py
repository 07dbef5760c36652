"""Each objective's mean over a global batch, from whole logits. It shares the formulas with training, and no more."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.config.schema.loss import Contrastive, Distill, Dpo, Grpo, Ipo, Kto, Orpo, Reward, Simpo
from raytrain.data.samples import answers_batch
from raytrain.engine.generation.decoding import prompts_in
from raytrain.engine.generation.sampling import Sampler
from raytrain.engine.generation.vocabulary import Vocabulary
from raytrain.engine.objectives.losses import build_loss, logits_of
from raytrain.engine.post_training import formulas
from raytrain.engine.post_training.grpo import seed_of
from raytrain.engine.post_training.rewards import Rewards
from raytrain.models.build import frozen_model_for
from raytrain.portable.pooling import pooled
from raytrain.tensors.batch import IGNORE, Batch, has_labels
from raytrain.tensors.devices import seed_generators
from raytrain.tensors.model_spec import ModelSpec


class PlainLosses:
    def __init__(self, plan: Plan, spec: ModelSpec, device: torch.device) -> None:
        self._plan, self._config, self._spec, self._device = plan, plan.experiment.loss, spec, device
        self._loss = build_loss(self._config, device, plan.description.get("problem_type"))
        self._frozen = frozen_model_for(plan.experiment) if self._config.frozen_model else spec
        self._initial: dict[str, Tensor] = {}
        if self._config.frozen_model:
            self._frozen.whole(device, compact=True).eval()
        elif self._config.keeps_initial_weights:
            self._initial = {
                name: one.detach().clone() for name, one in spec.module.named_parameters() if one.requires_grad
            }

    @torch.no_grad()
    def prepare(self, step: int, batch: Batch) -> Batch:
        """With what the passes before the trained one give."""
        config = self._config
        batch = self._answered(config, step, batch) if isinstance(config, Grpo) else batch
        if not config.frozen_model and not config.keeps_initial_weights:
            return batch
        extras = batch.extras | {"frozen": self._frozen_logits(batch)}
        if isinstance(config, Kto):
            other = Batch(batch.size, (), *batch.extras["mismatched"])
            ours, theirs = _log_probs(self._logits(other), other), _log_probs(self._frozen_logits(other), other)
            extras["baseline"] = (ours - theirs).sum(1).mean().clamp(min=0)
        return replace(batch, extras=extras)

    def mean(self, output: Any, batch: Batch) -> Tensor:
        config, target, extras = self._config, batch.target, batch.extras
        if self._plan.experiment.task == "embedding":
            rows = batch.size, batch.rows_per_sample
            vectors = pooled(output, batch.kwargs["attention_mask"], self._plan.description.get("pooling", "mean"))
            output, target = vectors.unflatten(0, rows), extras["present"].view(rows)
        if config.is_supervised:
            return self._supervised(output, target)
        if isinstance(config, Contrastive):
            scores = formulas.similarities(output, target, config.temperature)
            return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))
        logits = logits_of(output, torch.zeros(()))
        if isinstance(config, Reward):
            return formulas.bradley_terry(logits.view(-1, 2)).losses.mean()
        is_answer = target != IGNORE
        if isinstance(config, Distill):
            ours, theirs = ((one[is_answer] / config.temperature).log_softmax(-1) for one in (logits, extras["frozen"]))
            return F.kl_div(ours, theirs, log_target=True, reduction="batchmean")
        temperature = config.temperature if isinstance(config, Grpo) else 1
        own = _log_probs(logits / temperature, batch)
        frozen = _log_probs(extras["frozen"] / temperature, batch) if "frozen" in extras else None
        if isinstance(config, Grpo):
            return formulas.grpo(own, extras["advantage"][:, None], frozen, config.beta)[0][is_answer].mean()
        if isinstance(config, Kto):
            assert frozen is not None
            return formulas.kto(config, (own - frozen).sum(1), extras["desirable"], extras["baseline"]).mean()
        assert isinstance(config, Dpo | Ipo | Simpo | Orpo)
        reference = None if frozen is None else frozen.sum(1).view(-1, 2)
        loss = formulas.preference(
            config, own.sum(1).view(-1, 2), reference, is_answer.sum(1).view(-1, 2)
        ).losses.mean()
        if not isinstance(config, Orpo):
            return loss
        whole = batch.kwargs["input_ids"].roll(-1, 1).where(is_answer.cumsum(1) == 0, target)
        return loss + F.cross_entropy(logits[::2].flatten(0, 1), whole[::2].flatten())

    def _supervised(self, output: Any, target: Any) -> Tensor:
        if weights := self._plan.data.class_weights:
            logits, weight = logits_of(output, target), torch.tensor(weights, device=self._device)
            if target.is_floating_point():
                return F.binary_cross_entropy_with_logits(logits, target, pos_weight=weight)
            return F.cross_entropy(logits, target, weight)
        return torch.stack([_mean(values, target) for values in self._loss(output, target).values()]).sum()

    def _logits(self, batch: Batch) -> Tensor:
        return logits_of(self._spec.module(*batch.args, **batch.kwargs), batch.target)

    def _frozen_logits(self, batch: Batch) -> Tensor:
        batch = self._frozen.adapt(batch)
        return logits_of(
            torch.func.functional_call(self._frozen.module, self._initial, batch.args, batch.kwargs), batch.target
        )

    def _answered(self, config: Grpo, step: int, batch: Batch) -> Batch:
        """One prompt at a time, and with no KV cache."""
        experiment, vocabulary, rewards = self._plan.experiment, Vocabulary.of(self._plan), Rewards(config)
        length, each, rows, totals = experiment.data.sequence_length or 0, config.num_generations, [], []
        for place, prompt in enumerate(prompts_in(batch)):
            seed = seed_of(experiment.seed, "train", step, place)
            sampler, written = (
                Sampler([seed], each, config.temperature),
                torch.tensor([prompt] * each, device=self._device),
            )
            for _ in range(min(config.max_new_tokens, length - len(prompt))):
                logits = self._logits(Batch(each, (), {"input_ids": written}, written))
                written = torch.cat([written, sampler.draw(logits[:, -1])[0][:, None]], 1)
            completions = [_up_to_stop(tokens, vocabulary) for tokens in written[:, len(prompt) :].tolist()]
            seed_generators(seed)
            found = rewards.of_group(
                batch.extras["notes"][place * each], list(map(vocabulary.text, completions)), completions
            )
            totals.append(rewards.total(found))
            rows += [(prompt + tokens, len(prompt)) for tokens in completions]
        advantage = formulas.advantages(torch.stack(totals)).flatten().float()
        return answers_batch(rows, each, length, advantage=advantage).to(self._device)


def _up_to_stop(tokens: list[int], vocabulary: Vocabulary) -> list[int]:
    return tokens[: next((place + 1 for place, token in enumerate(tokens) if token in vocabulary.stops), None)]


def _log_probs(logits: Tensor, batch: Batch) -> Tensor:
    return -F.cross_entropy(logits.mT, batch.target, reduction="none")


def _mean(values: Tensor, target: Any) -> Tensor:
    if has_labels(target) and values.numel() == target.numel():
        values = values.flatten()[target.flatten() != IGNORE]
    return values.sum() / max(values.numel(), 1)
