"""The loss of a global batch: a sum divided by a count, however the batch is sliced.

The count is only known once every microbatch on every rank has been scored. So the backward pass runs on sums, divided
by a nominal count that keeps gradients at their usual size, and the gradient is put right afterwards.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.core.errors import InputError
from raytrain.engine.objectives.means import Means, compute_over_ranks, loss_metrics
from raytrain.engine.objectives.objective import Objective
from raytrain.engine.objectives.scoring import Term
from raytrain.parallel.executor import Score
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.model import ParallelModel
from raytrain.tensors.batch import Batch, concatenated, map_tensors, tensors_in


class LossAccumulator:
    """Scores the microbatches of one step. Under a pipeline only the last stage has any scores."""

    def __init__(
        self, objective: Objective, plan: Plan, mesh: Mesh, microbatches: Sequence[Batch], loss_scale: float
    ) -> None:
        self._objective, self._mesh, self._given = objective, mesh, microbatches
        self._microbatches = objective.scored(microbatches, mesh.data.size * sum(batch.size for batch in microbatches))
        self._global_targets = objective.count_targets(self._microbatches)
        nominal_count = plan.experiment.train.global_batch_size * max(plan.data.tokens_per_sample, 1)
        self._scale = loss_scale / nominal_count
        self._terms: dict[int, dict[str, Term]] = {}
        self._logged: dict[int, dict[str, Term]] = {}
        self._losses: dict[int, Tensor] = {}
        self.loss = torch.zeros(())
        """The global batch's, once the accumulator is closed."""

    def score(self, number: int, output: Any) -> Tensor:
        return self._score(number, self._objective.features(output, self._given[number]))

    def with_cached_gradients(self, model: ParallelModel) -> Score:
        """For a loss that compares samples of several microbatches (GradCache; Gao et al., 2021).

        A statistics pass gives all features, and the loss their gradients. The score that this gives has just those.
        """
        kept: list[Any] = []

        def keep(number: int, output: Any) -> Tensor:
            features = self._objective.features(output, self._given[number])
            kept.append(map_tensors(lambda one: one.detach().requires_grad_(one.is_floating_point()), features))
            return torch.zeros(())

        with torch.no_grad():
            model.forward(self._given, keep)
        if kept:  # a pipeline's last stage
            self._score(0, concatenated(kept)).backward()
        gradients = [[one.grad for one in tensors_in(features)] for features in kept]

        def score(number: int, output: Any) -> Tensor:
            features = tensors_in(self._objective.features(output, self._given[number]))
            pairs = zip(features, gradients[number], strict=True)
            return torch.stack(
                [(one.float() * gradient).sum() for one, gradient in pairs if gradient is not None]
            ).sum()

        return score

    def _score(self, number: int, features: Any) -> Tensor:
        terms, logged = self._objective.score(features, self._microbatches[number])
        self._logged[number] = {name: term.detached() for name, term in logged.items()}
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
        count = count.where(count > 0, 1)
        self.loss = total / count
        return (self._mesh.copies.all.size / self._scale / count).float()

    def metrics(self) -> dict[str, float]:
        """All ranks must ask."""
        means, logged = (
            self._over_ranks(self._terms),
            self._over_ranks(self._logged) if self._objective.experiment.loss.logs else {},
        )
        if len(means) > 1:
            self._check_weighting(means)
        return loss_metrics("train", means) | {f"train/{name}": mean for name, mean in logged.items()}

    def _over_ranks(self, by_microbatch: dict[int, dict[str, Term]]) -> dict[str, float]:
        own = Means()
        for terms in by_microbatch.values():
            own.update(terms)
        return compute_over_ranks(own, self._mesh)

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
