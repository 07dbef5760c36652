"""The loss of a global batch: a sum divided by a count, however the batch is sliced.

The count is only known once every microbatch on every rank has been scored. So the backward pass runs on sums, divided
by a nominal count that keeps gradients at their usual size, and the gradient is put right afterwards.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.config.schema.base import UserCode
from raytrain.core.batch import IGNORE, Batch, has_labels
from raytrain.core.errors import InputError
from raytrain.engine.losses import UNNAMED, build_loss
from raytrain.engine.scoring import FusedOutput, Scorer, SplitOutput, Term, WholeOutput
from raytrain.parallel.compiling import compiled
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.model import ParallelModel


class Objective:
    def __init__(self, plan: Plan, model: ParallelModel) -> None:
        self.mesh = model.mesh
        self.scorer = _scorer(plan, model)
        self.nominal_count = plan.experiment.train.global_batch_size * max(plan.data.tokens_per_sample, 1)
        self._may_have_several_terms = isinstance(plan.experiment.loss, UserCode)

    def tally(self, microbatches: Sequence[Batch], loss_scale: float) -> "Tally":
        targets = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        if self._may_have_several_terms:
            for microbatch in microbatches:
                targets += (microbatch.target != IGNORE).sum() if has_labels(microbatch.target) else 0
            self.mesh.data.sum(targets)
        return Tally(self, microbatches, targets, loss_scale)


def _scorer(plan: Plan, model: ParallelModel) -> Scorer:
    if model.fused_head:
        return FusedOutput(model.fused_head)
    config, split = plan.experiment.loss, model.split_logits
    loss: Callable[..., Any] = split.cross_entropy if split else build_loss(config, model.mesh.device)
    if plan.compile and not isinstance(config, UserCode):
        loss = compiled(loss, plan)
    return SplitOutput(split, loss) if split else WholeOutput(loss)


class Totals:
    """The sum and the count of each term, added up on the device."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}

    def add(self, terms: dict[str, Term]) -> None:
        for name, term in terms.items():
            self._totals[name] = torch.stack([term.total.detach().double(), term.count.double()]) + self._totals.get(
                name, 0
            )

    def means(self, mesh: Mesh | None) -> dict[str, float]:
        """Each term's mean over all ranks, of which some may have scored nothing."""
        sums: dict[str, float] = {}
        counts: dict[str, float] = {}
        own = {name: pair.tolist() for name, pair in self._totals.items() if not mesh or mesh.tensor.rank == 0}
        for totals in mesh.world.gather(own) if mesh else [own]:
            for name, (total, count) in totals.items():
                sums[name], counts[name] = sums.get(name, 0) + total, counts.get(name, 0) + count
        return {name: total / max(counts[name], 1) for name, total in sums.items()}


def loss_metrics(prefix: str, means: dict[str, float]) -> dict[str, float]:
    named = {f"{prefix}/{name}": mean for name, mean in means.items() if name != UNNAMED}
    return {f"{prefix}/loss": sum(means.values()), **named}


class Tally:
    """Scores the microbatches of one step. Under a pipeline only the last stage has any scores."""

    def __init__(
        self, objective: Objective, microbatches: Sequence[Batch], global_targets: Tensor, loss_scale: float
    ) -> None:
        self._objective, self._mesh = objective, objective.mesh
        self._microbatches = microbatches
        self._global_targets = global_targets
        self._scale = loss_scale / objective.nominal_count
        self._terms: dict[int, dict[str, Term]] = {}
        self._losses: dict[int, Tensor] = {}
        self.loss = torch.zeros(())
        """The global batch's, once the tally is closed."""

    def score(self, number: int, output: Any) -> Tensor:
        terms = self._objective.scorer.losses(output, self._microbatches[number].target)
        first, *others = terms.values()
        # In the end all is divided by the first term's count, so the others are weighted to get their own.
        loss = first.total + sum(term.total * self._expected(first) / self._expected(term) for term in others)
        self._terms[number] = {name: term.detached() for name, term in terms.items()}
        self._losses[number] = loss.detach()
        return loss * self._scale

    def close(self) -> Tensor:
        """Add up over all ranks. Gives the factor that makes the gradient that of the global batch's mean loss."""
        sums = torch.zeros(2, dtype=torch.float64, device=self._mesh.device)
        for number, terms in self._terms.items():
            sums += torch.stack([self._losses[number].double(), next(iter(terms.values())).count.double()])
        # All ranks of a tensor group have scored the same samples.
        total, count = self._mesh.world.sum(sums) / self._mesh.tensor.size
        count = count.clamp(min=1)
        self.loss = total / count
        return (self._mesh.data.size / self._scale / count).float()

    def means(self) -> dict[str, float]:
        totals = Totals()
        for terms in self._terms.values():
            totals.add(terms)
        means = totals.means(self._mesh)
        if len(means) > 1:
            self._check_weighting(means)
        return means

    def _expected(self, term: Term) -> Tensor:
        """A term's global count, provided that one which does not follow the labels has as many in each microbatch."""
        slices = self._mesh.data.size * len(self._microbatches)
        return (self._global_targets if term.follows_labels else term.count * slices).clamp(min=1).float()

    def _check_weighting(self, means: dict[str, float]) -> None:
        trained_on = float(self.loss)
        tolerance = 1e-4 * sum(abs(mean) for mean in means.values())
        if math.isfinite(trained_on) and abs(trained_on - sum(means.values())) > tolerance:
            raise InputError(
                f"loss: the numbers of values in its terms ({', '.join(means)}) vary independently, so their means "
                "would depend on the layout. Give each term one value for each label, or a fixed number per sample."
            )
