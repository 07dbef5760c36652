"""The objective: from a model's output on a microbatch to sums and counts.

The plain step, the pipeline, evaluation in a run and `raytrain eval` all call it. Adding up is left to them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.loss import CrossEntropy
from raytrain.engine.objectives.losses import LOSS_OF_PROBLEM_TYPE, UNNAMED, LossFunction
from raytrain.engine.objectives.scoring import (
    FusedOutput,
    Scorer,
    Term,
    scorer_of,
    whole_output,
)
from raytrain.parallel.dropout.draws import Draws
from raytrain.parallel.dropout.positions import LOSS
from raytrain.parallel.fused_head import FusedHead
from raytrain.parallel.global_batch import GlobalBatch
from raytrain.parallel.mesh import ALONE, Axis
from raytrain.parallel.model import ParallelModel
from raytrain.storage.location import Location
from raytrain.tensors.batch import IGNORE, Batch, concatenated, has_labels
from raytrain.tensors.chunk import Chunk

Terms = dict[str, Term]


class Occasion(NamedTuple):
    """Which global batch some microbatches belong to."""

    split: str
    number: int
    counted: int
    """How many of them count. The others only keep this rank in step with the rest."""


class Scores(NamedTuple):
    losses: Terms
    logged: Terms
    """Recorded beside the loss, and not trained on."""


@dataclass
class Objective:
    """As it stands, that of supervised learning. Others add to it."""

    experiment: Experiment
    description: Mapping[str, Any]
    """The model's."""
    scorer: Scorer
    draws: Draws
    device: torch.device
    data_axis: Axis = ALONE
    gathers: bool = False
    """For a loss that compares samples: each data-parallel rank scores the features of the whole global batch."""

    @classmethod
    def of_parallel_model(cls, plan: Plan, model: ParallelModel, *, gathers: bool = False) -> Self:
        mesh, scorer = model.mesh, scorer_of(plan, model)
        return cls(plan.experiment, plan.description, scorer, model.draws, mesh.device, mesh.data, gathers)

    @classmethod
    def of_whole_model(
        cls,
        experiment: Experiment,
        description: Mapping[str, Any],
        head: FusedHead | None,
        draws: Draws,
        device: torch.device,
    ) -> Self:
        """For a process that has no group."""
        scorer = FusedOutput(head) if head else whole_output(experiment.loss, description, device)
        return cls(experiment, description, scorer, draws, device)

    @property
    def is_classifying(self) -> bool:
        """Whether the loss is a cross-entropy over classes or tokens."""
        is_replaced = self.description.get("problem_type") in LOSS_OF_PROBLEM_TYPE
        return isinstance(self.experiment.loss, CrossEntropy) and not is_replaced

    @property
    def takes_packed_rows(self) -> bool:
        return not isinstance(self.experiment.loss, UserCode)

    def prepare(self, microbatches: list[Batch], occasion: Occasion) -> list[Batch]:
        """Every rank calls this before a global batch's pass, with as many microbatches. It may run models."""
        return microbatches

    def features(self, output: Any, microbatch: Batch) -> Any:
        """What the loss needs of the model's output."""
        return output

    def scored(self, microbatches: Sequence[Batch], samples: int) -> Sequence[Batch]:
        """What the loss sees of each of this rank's microbatches, in a global batch of that many samples."""
        if not self.gathers:
            return microbatches
        targets = concatenated([batch.target for batch in microbatches], into_lists=False)
        return [GlobalBatch(self.data_axis, samples).batch(Batch(samples, (), {}, targets))]

    def state(self) -> dict[str, Chunk]:
        """This rank's part of what a checkpoint must hold for it."""
        return {}

    def restore(self, folder: Location | None, *, is_own: bool) -> None:
        """The model has just got a checkpoint's weights. There is no `folder` if it gets nothing else of it."""

    def count_targets(self, scored: Sequence[Batch]) -> Tensor:
        """Those of the global batch, by which a loss's terms are weighted. A loss with one term is spared the count."""
        targets = torch.zeros((), dtype=torch.float64, device=self.device)
        if isinstance(self.experiment.loss, UserCode):
            for batch in scored:
                targets += (batch.target != IGNORE).sum() if has_labels(batch.target) else 0
            self.data_axis.sum(targets)
        return targets

    def score(self, features: Any, scored: Batch) -> Scores:
        with self._scoring(features, scored) as output:
            return self._score(output, scored)

    def evaluate(self, features: Any, scored: Batch, own: Mapping[str, LossFunction]) -> tuple[Scores, Any]:
        """With accuracy and the user's `own` metrics among what is logged, and the output that they are of."""
        with self._scoring(features, scored) as output:
            scores, target = self._score(output, scored), scored.target
            if self.is_classifying and has_labels(target):
                scores.logged["accuracy"] = self.scorer.accuracy(output, target)
            for name, metric in own.items():
                for term, values in metric(output, target).items():
                    scores.logged[name if term == UNNAMED else f"{name}/{term}"] = Term.of(values.float(), target)
        return scores, output

    def _score(self, output: Any, scored: Batch) -> Scores:
        return Scores(self.scorer.losses(output, scored.target), {})

    @contextmanager
    def _scoring(self, output: Any, scored: Batch) -> Iterator[Any]:
        """Gives the output that belongs to those samples. What the user's code draws meanwhile follows them."""
        output = GlobalBatch(self.data_axis, scored.size).output(output) if self.gathers else output
        with self.draws.running(scored, LOSS) if self.experiment.reads_logits else nullcontext():
            yield output
