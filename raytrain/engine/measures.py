"""What an evaluation measures: the loss, and beside it accuracy, perplexity and the user's own metrics."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.learning import CrossEntropy
from raytrain.core.batch import has_labels
from raytrain.engine.losses import UNNAMED, LossFunction, build_loss, logits_of
from raytrain.engine.objective import Term, Totals, loss_metrics
from raytrain.parallel.mesh import Mesh

_LARGEST_EXPONENT = 700


class Measures:
    """Those of one evaluation. Each is a sum divided by a count, as the loss is."""

    def __init__(
        self,
        experiment: Experiment,
        loss: LossFunction,
        device: torch.device,
        split_argmax: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self._loss, self._split_argmax = loss, split_argmax
        self._is_classifying = isinstance(experiment.loss, CrossEntropy)
        self._own = {name: build_loss(config, device) for name, config in experiment.eval.metrics.items()}
        self._losses, self._others = Totals(), Totals()

    def add(self, output: Any, target: Any) -> None:
        self._losses.add({name: Term.of(values, target) for name, values in self._loss(output, target).items()})
        others = {"accuracy": self._is_right(output, target)} if self._is_classifying and has_labels(target) else {}
        for name, metric in self._own.items():
            others |= {
                name if term == UNNAMED else f"{name}/{term}": values for term, values in metric(output, target).items()
            }
        self._others.add({name: Term.of(values.float(), target) for name, values in others.items()})

    def metrics(self, mesh: Mesh | None, *, of_language: bool) -> dict[str, float]:
        metrics = loss_metrics("val", self._losses.means(mesh))
        if self._is_classifying and of_language:
            metrics["val/perplexity"] = math.exp(min(metrics["val/loss"], _LARGEST_EXPONENT))
        return metrics | {f"val/{name}": mean for name, mean in self._others.means(mesh).items()}

    def _is_right(self, output: Any, target: Tensor) -> Tensor:
        logits = logits_of(output, target)
        if self._split_argmax:
            return self._split_argmax(logits) == target
        return logits.argmax(-1 if logits.shape[:-1] == target.shape else 1) == target
