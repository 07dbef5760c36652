"""Metrics that are no mean over samples, such as F1. torchmetrics computes them from all of a set's predictions."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from raytrain.config.schema.base import Section, UserCode
from raytrain.config.schema.evaluation import F1, Rmse
from raytrain.config.schema.experiment import Experiment
from raytrain.core import usercode
from raytrain.core.errors import InputError, user_traceback
from raytrain.core.text import first_line
from raytrain.engine.objectives.losses import logits_of
from raytrain.tensors.batch import IGNORE, has_labels

_CLASS_NAMES = {"f1": "F1Score", "precision": "Precision", "recall": "Recall", "auroc": "AUROC", "accuracy": "Accuracy"}


def whole_set_metrics(experiment: Experiment, description: Mapping[str, Any]) -> dict[str, Section]:
    """Labelled data has one without being asked."""
    usual: dict[str, Section] = {"rmse": Rmse()} if description.get("problem_type") == "regression" else {"f1": F1()}
    stated = {name: one for name, one in experiment.eval.metrics.items() if not is_per_sample(one)}
    return (usual if experiment.data.is_labelled and usual.keys().isdisjoint(experiment.eval.metrics) else {}) | stated


def is_per_sample(metric: Section) -> bool:
    if not isinstance(metric, UserCode):
        return False
    named = usercode.resolve(metric.type)
    return not (inspect.isclass(named) and hasattr(named, "update") and hasattr(named, "compute"))


class Predictions:
    """Logits and targets, in the host's memory."""

    def __init__(self, metrics: Mapping[str, Section], problem_type: str | None) -> None:
        self._metrics, self._problem_type = dict(metrics), problem_type
        self._seen: list[tuple[Tensor, Tensor]] = []

    def update(self, values: tuple[Any, Any], /) -> None:
        logits, target = logits_of(*values).double().cpu(), values[1].cpu()
        if has_labels(target) and logits.shape[:-1] == target.shape:
            self._seen.append((logits[target != IGNORE], target[target != IGNORE]))
        elif logits.numel() == target.numel():
            self._seen.append((logits.reshape(len(target), -1), target.reshape(len(target), -1)))
        else:
            raise InputError(
                f"eval.metrics: logits of {list(logits.shape)} do not line up with labels of {list(target.shape)}."
            )

    def merge(self, other: Self, /) -> None:
        self._seen += other._seen

    def compute(self) -> dict[str, float]:
        logits, target = self._all()
        found: dict[str, float] = {}
        for name, config in self._metrics.items():
            try:
                value = self._value(config, logits, target)
                values = value if isinstance(value, Mapping) else {"": value}
                found |= {f"{name}/{key}".rstrip("/"): float(one) for key, one in values.items()}
            except (RuntimeError, ValueError, TypeError, AssertionError) as error:
                reason = user_traceback(error) if isinstance(config, UserCode) else first_line(error)
                raise InputError(f"eval.metrics.{name} gives no number for these labels: {reason}") from None
        return found

    def confusion_matrix(self) -> Tensor | None:
        """True classes x predicted ones, where each sample has one."""
        if not self._seen or (seen := self._all())[1].ndim > 1:
            return None
        (logits, target), classes = seen, seen[0].size(1)
        return torch.bincount(target * classes + logits.argmax(1), minlength=classes**2).view(classes, classes)

    def _all(self) -> tuple[Tensor, Tensor]:
        logits, target = (torch.cat(parts) for parts in zip(*self._seen, strict=True))
        return logits, target

    def _value(self, config: Any, logits: Tensor, target: Tensor) -> Any:
        import torchmetrics

        are_flags = self._problem_type != "regression" and bool(((target == 0) | (target == 1)).all())
        are_numbers = target.ndim > 1 and (isinstance(config, Rmse) or not are_flags)
        if not isinstance(config, UserCode) and are_numbers != isinstance(config, Rmse):
            raise ValueError("classes and numbers have different metrics. Use rmse for numbers alone.")
        if are_numbers:
            predicted, target = logits.squeeze(1), target.double().squeeze(1)
        elif target.ndim > 1:
            predicted, target = logits.sigmoid().squeeze(1), target.long().squeeze(1)
        else:
            predicted = logits.softmax(1)

        if isinstance(config, UserCode):
            metric = usercode.call(config.type, config.args)
        elif are_numbers:
            metric, predicted, target = torchmetrics.MeanSquaredError(squared=False), logits.flatten(), target.flatten()
        else:
            task = _task(config, predicted, target)
            metric = getattr(torchmetrics, _CLASS_NAMES[config.type])(**task)
            predicted = predicted[:, 1] if task["task"] == "binary" and predicted.ndim > 1 else predicted
        metric.distributed_available_fn = lambda: False  # every rank has all predictions already
        metric.update(predicted, target)
        return metric.compute()


def _task(config: Any, predicted: Tensor, target: Tensor) -> dict[str, Any]:
    """The arguments that tell torchmetrics what is classified."""
    average = getattr(config, "average", "micro" if config.type == "accuracy" else "macro")
    if predicted.ndim == 1 or (average == "binary" and predicted.shape == (*target.shape, 2)):
        return {"task": "binary"}
    if average == "binary":
        raise ValueError("`average: binary` is for samples that have one of two classes.")
    if target.ndim > 1:
        return {"task": "multilabel", "num_labels": predicted.size(1), "average": average}
    return {"task": "multiclass", "num_classes": predicted.size(1), "average": average}
