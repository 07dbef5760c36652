"""The metrics of one evaluation: the loss, what is logged beside it, and those of the whole set."""

import math
from typing import Any

from raytrain.engine.objectives.losses import build_loss
from raytrain.engine.objectives.means import Means, compute_over_ranks, loss_metrics, merged_over_ranks
from raytrain.engine.objectives.objective import Objective
from raytrain.engine.objectives.predictions import Predictions, whole_set_metrics
from raytrain.parallel.mesh import Mesh
from raytrain.tensors.batch import Batch

_LARGEST_EXPONENT = 700


class EvalMetrics:
    def __init__(self, objective: Objective) -> None:
        self._objective, experiment = objective, objective.experiment
        self._of_whole_set = whole_set_metrics(experiment, objective.description)
        each = {name: one for name, one in experiment.eval.own_metrics.items() if name not in self._of_whole_set}
        self._own = {name: build_loss(config, objective.device) for name, config in each.items()}
        self._losses, self._others = Means(), Means()
        self.predictions = Predictions(self._of_whole_set, objective.description.get("problem_type"))
        """After `compute`, those of all ranks."""

    def update(self, features: Any, scored: Batch) -> None:
        (losses, others), output = self._objective.evaluate(features, scored, self._own)
        self._losses.update(losses)
        self._others.update(others)
        is_repeated = self._objective.gathers and self._objective.data_axis.rank > 0
        if self._of_whole_set and not is_repeated:
            self.predictions.update((output, scored.target))

    def compute(self, mesh: Mesh | None) -> dict[str, float]:
        metrics = loss_metrics("val", compute_over_ranks(self._losses, mesh))
        if self._objective.is_classifying and self._objective.description["is_language_model"]:
            metrics["val/perplexity"] = math.exp(min(metrics["val/loss"], _LARGEST_EXPONENT))
        others = compute_over_ranks(self._others, mesh)
        if self._of_whole_set:
            self.predictions = merged_over_ranks(self.predictions, mesh)
            others |= self.predictions.compute()
        return metrics | {f"val/{name}": value for name, value in others.items()}
