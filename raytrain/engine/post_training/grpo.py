"""Group relative policy optimization (Shao et al., 2024): generate, reward, and learn from each group's best."""

from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.config.schema.loss import Grpo
from raytrain.core.errors import UserFunctionError
from raytrain.core.seeds import derive_seed
from raytrain.data.samples import answers_batch
from raytrain.engine.generation.decoding import Completion, Decoder, prompts_in
from raytrain.engine.generation.vocabulary import Vocabulary
from raytrain.engine.objectives.losses import UNNAMED
from raytrain.engine.objectives.means import SQUARES
from raytrain.engine.objectives.objective import Occasion, Scores
from raytrain.engine.objectives.scoring import Term
from raytrain.engine.post_training import formulas
from raytrain.engine.post_training.policies import LogProbObjective, with_extras
from raytrain.engine.post_training.rewards import Rewards
from raytrain.parallel.model import ParallelModel
from raytrain.tensors.batch import Batch
from raytrain.tensors.devices import seed_generators

_MICROBATCHES_AT_ONCE = 16
"""The KV cache of so many takes about as much memory as the activations of one in training."""


def seed_of(seed: int, split: str, number: int, sample: int) -> int:
    """For one prompt of a global batch. Its completions and its rewards follow from this."""
    return derive_seed(seed, "completions", split, number, sample)


class GroupRelative(LogProbObjective):
    def __init__(self, plan: Plan, model: ParallelModel) -> None:
        super().__init__(plan, model)
        assert isinstance(plan.experiment.loss, Grpo)
        self._config, self._vocabulary, self._rewards = (
            plan.experiment.loss,
            Vocabulary.of(plan),
            Rewards(plan.experiment.loss),
        )
        self._decoder = Decoder(self.policy, self._vocabulary.stops, plan.experiment.data.sequence_length or 0)

    def prepare(self, microbatches: list[Batch], occasion: Occasion) -> list[Batch]:
        config, each = self._config, self._config.num_generations
        prompts = [prompts_in(batch) for batch in microbatches]
        places = (range(batch.first, batch.first + batch.size) for batch in microbatches)
        seeds = [[seed_of(self.experiment.seed, *occasion[:2], place) for place in own] for own in places]
        groups: list[list[Completion]] = []
        for start in range(0, len(microbatches), _MICROBATCHES_AT_ONCE):
            some = slice(start, start + _MICROBATCHES_AT_ONCE)
            asked, own = list(chain(*prompts[some])), list(chain(*seeds[some]))
            groups += self._decoder.complete(asked, own, each, config.max_new_tokens, config.temperature)
        notes = [note for batch in microbatches for note in batch.extras["notes"][::each]]
        counted = sum(batch.size for batch in microbatches[: occasion.counted])
        rewards = self._rewards_of(notes[:counted], groups, [seed for own in seeds for seed in own])
        whole = self._batch_of([prompt for own in prompts for prompt in own], groups, rewards).to(self.device)
        bounds = torch.tensor([0, *(batch.size for batch in microbatches)]).cumsum(0).tolist()
        answered = self.asking_for_log_probs([whole.rows(*pair) for pair in pairwise(bounds)], config.temperature)
        if self.reference and (found := self.reference.read(answered)):
            return [with_extras(batch, reference=values) for batch, values in zip(answered, found, strict=True)]
        return answered

    def _rewards_of(
        self, notes: Sequence[dict[str, object]], groups: Sequence[list[Completion]], seeds: Sequence[int]
    ) -> Tensor:
        """The ranks that hold one copy of the model share its prompts out, so that each is judged once."""
        mesh = self.mesh
        rewards = torch.zeros(len(groups), self._config.num_generations, len(self._rewards.names), dtype=torch.float64)
        own, failure = mesh.pipeline.rank * mesh.tensor.size + mesh.tensor.rank, None
        try:
            for place in range(own, len(notes), mesh.pipeline.size * mesh.tensor.size):
                tokens = [completion.tokens for completion in groups[place]]
                seed_generators(seeds[place])
                rewards[place] = self._rewards.of_group(notes[place], list(map(self._vocabulary.text, tokens)), tokens)
        except UserFunctionError as error:
            failure = str(error)
        if failure := next(filter(None, mesh.world.gather(failure)), None):
            raise UserFunctionError(failure)
        return mesh.pipeline.sum(mesh.tensor.sum(rewards.to(self.device))).cpu()

    def _batch_of(self, prompts: Sequence[list[int]], groups: Sequence[list[Completion]], rewards: Tensor) -> Batch:
        rows = [
            (prompt + one.tokens, len(prompt)) for prompt, group in zip(prompts, groups, strict=True) for one in group
        ]
        completions, totals = [one for group in groups for one in group], self._rewards.total(rewards)
        return answers_batch(
            rows,
            self._config.num_generations,
            self.experiment.data.sequence_length or 0,
            advantage=formulas.advantages(totals).flatten().float(),
            reward=totals.flatten(),
            rewards=rewards.flatten(0, 1),
            entropy=torch.tensor([one.entropy for one in completions]),
            is_clipped=torch.tensor([one.tokens[-1] not in self._vocabulary.stops for one in completions]),
        )

    def _score(self, output: Tensor, scored: Batch) -> Scores:
        extras = scored.extras
        lengths, reward = extras["is_labelled"].sum(1), extras["reward"]
        advantage = extras["advantage"].repeat_interleave(lengths, output_size=len(output))
        losses, divergence = formulas.grpo(output, advantage, extras.get("reference"), self._config.beta)
        each = zip(self._rewards.names, extras["rewards"].T, strict=True)
        logged = {
            "reward": Term.each(reward, ~reward.isnan()),
            f"reward{SQUARES}": Term.each(reward.square(), ~reward.isnan()),
            **{f"rewards/{name}": Term.each(values, ~values.isnan()) for name, values in each},
            "completions/mean_length": Term.each(lengths),
            "completions/clipped_ratio": Term.each(extras["is_clipped"]),
            "kl": Term.each(divergence),
            "entropy": Term(extras["entropy"].sum(), lengths.sum(), follows_labels=True),
        }
        return Scores({UNNAMED: Term.each(losses)}, logged)
