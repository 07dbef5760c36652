"""What an evaluation measures: the loss, and beside it accuracy, perplexity and the user's own metrics."""

import math
from typing import Any

import torch

from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.learning import CrossEntropy
from raytrain.core.batch import has_labels
from raytrain.engine.losses import UNNAMED, build_loss
from raytrain.engine.objective import Totals, loss_metrics
from raytrain.engine.scoring import Scorer, Term
from raytrain.parallel.mesh import Mesh

_LARGEST_EXPONENT = 700


class Measures:
    """Those of one evaluation. Each is a sum divided by a count, as the loss is."""

    def __init__(self, experiment: Experiment, scorer: Scorer, device: torch.device) -> None:
        self._scorer = scorer
        self._is_classifying = isinstance(experiment.loss, CrossEntropy)
        self._own = {name: build_loss(config, device) for name, config in experiment.eval.metrics.items()}
        self._losses, self._others = Totals(), Totals()

    def add(self, output: Any, target: Any) -> None:
        self._losses.add(self._scorer.losses(output, target))
        if self._is_classifying and has_labels(target):
            self._others.add({"accuracy": self._scorer.accuracy(output, target)})
        for name, metric in self._own.items():
            for term, values in metric(output, target).items():
                self._others.add({name if term == UNNAMED else f"{name}/{term}": Term.of(values.float(), target)})

    def metrics(self, mesh: Mesh | None, *, of_language: bool) -> dict[str, float]:
        metrics = loss_metrics("val", self._losses.means(mesh))
        if self._is_classifying and of_language:
            metrics["val/perplexity"] = math.exp(min(metrics["val/loss"], _LARGEST_EXPONENT))
        return metrics | {f"val/{name}": mean for name, mean in self._others.means(mesh).items()}
