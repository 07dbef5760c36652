"""Learning from preferences: DPO, IPO, SimPO, ORPO, KTO and reward models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.config.schema.loss import Dpo, Ipo, Kto, Orpo, Simpo
from raytrain.engine.checkpoints.tensor_files import read_whole, stored_tensors
from raytrain.engine.objectives.losses import UNNAMED, logits_of
from raytrain.engine.objectives.objective import Objective, Occasion, Scores, Terms
from raytrain.engine.objectives.scoring import Term
from raytrain.engine.post_training import formulas
from raytrain.engine.post_training.policies import LogProbObjective, by_row, with_extras
from raytrain.parallel.model import ParallelModel
from raytrain.storage.location import Location
from raytrain.tensors.batch import IGNORE, Batch
from raytrain.tensors.chunk import Chunk

_CACHE = "reference_log_probs"


class Preferences(LogProbObjective):
    """The reference's log-probability of an answer is computed once, and kept by a hash of its tokens."""

    def __init__(self, plan: Plan, model: ParallelModel) -> None:
        super().__init__(plan, model)
        self._known: dict[int, float] = {}

    def prepare(self, microbatches: list[Batch], occasion: Occasion) -> list[Batch]:
        microbatches = self.asking_for_log_probs(microbatches)
        if not self.reference:
            return microbatches
        # Evaluation has keys of its own, so that how often it runs changes no rounding in training.
        keys = [[key if occasion.split == "train" else ~key for key in batch.extras["keys"]] for batch in microbatches]
        if any(self.mesh.world.gather(any(key not in self._known for own in keys for key in own))):
            sums = (
                by_row(*pair).sum(1).tolist()
                for pair in zip(self.reference.read(microbatches), microbatches, strict=False)
            )
            found = [pair for own, values in zip(keys, sums, strict=False) for pair in zip(own, values, strict=True)]
            for key, value in (pair for rank in self.mesh.world.gather(found) for pair in rank):
                self._known.setdefault(key, value)
        known = (torch.tensor([self._known[key] for key in own], device=self.device) for own in keys)
        return [with_extras(batch, reference=values) for batch, values in zip(microbatches, known, strict=True)]

    def state(self) -> dict[str, Chunk]:
        """With the cache, since computing it again among other samples would round differently."""
        table = {"keys": torch.tensor(list(self._known)), "values": torch.tensor(list(self._known.values()))}
        return super().state() | {f"{_CACHE}.{name}": Chunk.all_of(one) for name, one in table.items() if len(one)}

    def restore(self, folder: Location | None, *, is_own: bool) -> None:
        super().restore(folder, is_own=is_own)
        self._known = {}
        if folder and is_own and f"{_CACHE}.keys" in (stored := stored_tensors(folder)):
            names = (f"{_CACHE}.{name}" for name in ("keys", "values"))
            self._known = dict(zip(*(read_whole(folder, name, stored[name]).tolist() for name in names), strict=True))

    def _score(self, output: Tensor, scored: Batch) -> Scores:
        losses, rewards = self._pair_values(by_row(output, scored), scored.extras["is_labelled"], scored)
        return Scores({UNNAMED: Term.each(losses)}, _of_rewards(rewards))

    def _pair_values(self, log_probs: Tensor, is_answer: Tensor, scored: Batch) -> formulas.PairValues:
        config, reference = self.experiment.loss, scored.extras.get("reference")
        assert isinstance(config, Dpo | Ipo | Simpo | Orpo)
        sums, lengths = (one.sum(1).view(-1, 2) for one in (log_probs.where(is_answer, 0), is_answer))
        return formulas.preference(config, sums, None if reference is None else reference.view(-1, 2), lengths)


class OddsRatio(Preferences):
    """ORPO. Its likelihood counts per token of the chosen texts, their prompts included."""

    def prepare(self, microbatches: list[Batch], occasion: Occasion) -> list[Batch]:
        def with_prompt_labelled(batch: Batch) -> Batch:
            is_answer, labels = batch.target != IGNORE, batch.target.clone()
            following = F.pad(batch.kwargs["input_ids"][::2, 1:], (0, 1))
            labels[::2] = following.where(is_answer[::2].cumsum(1) == 0, labels[::2])
            return with_extras(replace(batch, target=labels), is_answer=is_answer)

        return self.asking_for_log_probs(list(map(with_prompt_labelled, microbatches)))

    def count_targets(self, scored: Sequence[Batch]) -> Tensor:
        return self.data_axis.sum(
            torch.stack([batch.extras["is_labelled"][::2].sum() for batch in scored]).sum().double()
        )

    def _score(self, output: Tensor, scored: Batch) -> Scores:
        log_probs = by_row(output, scored)
        losses, rewards = self._pair_values(log_probs, scored.extras["is_answer"], scored)
        likelihood = Term(-log_probs[::2].sum(), scored.extras["is_labelled"][::2].sum(), follows_labels=True)
        return Scores({"nll_loss": likelihood, "odds_ratio_loss": Term.each(losses)}, _of_rewards(rewards))


class Unpaired(Preferences):
    """KTO. A statistics pass gives its baseline, which is that of the whole global batch."""

    def prepare(self, microbatches: list[Batch], occasion: Occasion) -> list[Batch]:
        assert self.reference
        mismatched = self.asking_for_log_probs([Batch(one.size, (), *one.extras["mismatched"]) for one in microbatches])
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        passes = zip(
            self.policy.read(mismatched),
            self.reference.read(mismatched),
            microbatches[: occasion.counted],
            strict=False,
        )
        for own, frozen, batch in passes:
            totals[0] += (own - frozen).sum(dtype=torch.float64)
            totals[1] += batch.size
        total, count = self.mesh.world.sum(totals)
        baseline = (total / count).clamp(min=0).float()
        return [with_extras(batch, baseline=baseline) for batch in super().prepare(microbatches, occasion)]

    def _score(self, output: Tensor, scored: Batch) -> Scores:
        config, desirable, baseline = self.experiment.loss, scored.extras["desirable"], scored.extras["baseline"]
        assert isinstance(config, Kto)
        ratios = by_row(output, scored).sum(1) - scored.extras["reference"]
        logged = {
            "rewards/chosen": Term.each(config.beta * ratios, desirable),
            "rewards/rejected": Term.each(config.beta * ratios, ~desirable),
            "kl": Term.each(baseline.expand_as(ratios)),
        }
        return Scores({UNNAMED: Term.each(formulas.kto(config, ratios, desirable, baseline))}, logged)


class RewardModel(Objective):
    def _score(self, output: Any, scored: Batch) -> Scores:
        losses, rewards = formulas.bradley_terry(logits_of(output, torch.zeros(())).float().view(scored.size, 2))
        return Scores({UNNAMED: Term.each(losses)}, _of_rewards(rewards))


def _of_rewards(rewards: Tensor) -> Terms:
    chosen, rejected = rewards.detach().unbind(1)
    values = {"chosen": chosen, "rejected": rejected, "margins": chosen - rejected, "accuracies": chosen > rejected}
    return {f"rewards/{name}": Term.each(one) for name, one in values.items()}
