"""From a model's output to sums and counts. How depends on what the model gives: logits, some of them, or scores."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.loss import Loss
from raytrain.core.errors import InputError
from raytrain.engine.objectives.losses import LOSS_OF_PROBLEM_TYPE, UNNAMED, LossFunction, build_loss, logits_of
from raytrain.parallel.compiling import compiled
from raytrain.parallel.fused_head import FusedHead
from raytrain.parallel.model import ParallelModel
from raytrain.parallel.readings import read_logits
from raytrain.parallel.tensor.layers import SplitLogits
from raytrain.tensors.batch import IGNORE, Batch, has_labels, labelled_places


@dataclass(frozen=True)
class Term:
    """One of the loss's named parts, on one microbatch."""

    total: Tensor
    count: Tensor
    follows_labels: bool

    @classmethod
    def of(cls, values: Tensor, target: Any) -> "Term":
        if has_labels(target) and values.numel() == target.numel():
            return cls.over_labels(values.flatten().where(target.flatten() != IGNORE, 0).sum(), target)
        return cls(values.sum(), torch.full((), values.numel(), device=values.device), follows_labels=False)

    @classmethod
    def over_labels(cls, total: Tensor, labels: Tensor) -> "Term":
        return cls(total, (labels != IGNORE).sum(), follows_labels=True)

    @classmethod
    def each(cls, values: Tensor, where: Tensor | None = None) -> "Term":
        """One value for each sample or row, of which only those count that are marked in `where`."""
        counts = torch.ones_like(values, dtype=torch.bool) if where is None else where
        return cls(
            (values if values.is_floating_point() else values.float()).where(counts, 0).sum(), counts.sum(), False
        )

    def detached(self) -> "Term":
        return replace(self, total=self.total.detach())


def against_fusing(experiment: Experiment, description: Mapping[str, Any], precision: str) -> Iterator[str]:
    """Why the output layer cannot compute this loss, whichever layer that is and however it is split."""
    if experiment.needs_whole_logits:
        yield "this loss, or the metrics, need the logits"
    if description.get("problem_type") in LOSS_OF_PROBLEM_TYPE:
        yield "this model's loss is no cross-entropy"
    if precision == "fp16":
        yield "its sums would overflow in fp16"


class Scorer(Protocol):
    def losses(self, output: Any, target: Any) -> dict[str, Term]: ...

    def accuracy(self, output: Any, labels: Tensor) -> Term: ...

    def read(self, output: Any, microbatch: Batch) -> Tensor:
        """The values of the microbatch's `reading`, for its labelled tokens in order."""


@dataclass(frozen=True)
class WholeOutput:
    loss: LossFunction

    def losses(self, output: Any, target: Any) -> dict[str, Term]:
        return {name: Term.of(values, target) for name, values in self.loss(output, target).items()}

    def accuracy(self, output: Any, labels: Tensor) -> Term:
        logits = logits_of(output, labels)
        return Term.of((logits.argmax(-1 if logits.shape[:-1] == labels.shape else 1) == labels).float(), labels)

    def read(self, output: Any, microbatch: Batch) -> Tensor:
        return _read(output, microbatch, None)


@dataclass(frozen=True)
class WeightedClasses(WholeOutput):
    """A mean by weight, as torch's: each sample counts as much as its class weighs."""

    weights: Tensor

    def losses(self, output: Any, target: Any) -> dict[str, Term]:
        logits = logits_of(output, target).float()
        if target.is_floating_point():
            values = F.binary_cross_entropy_with_logits(logits, target, pos_weight=self.weights, reduction="none")
            return {UNNAMED: Term.of(values, target)}
        total = F.cross_entropy(logits, target, self.weights, reduction="sum")
        return {UNNAMED: Term(total, self.weights[target].sum(), follows_labels=False)}


@dataclass(frozen=True)
class SplitOutput:
    """Each tensor-parallel rank has the logits of some classes."""

    split: SplitLogits
    cross_entropy: Callable[[Tensor, Tensor], Tensor]

    def losses(self, output: Any, target: Any) -> dict[str, Term]:
        logits = logits_of(output, target)
        if logits.shape[:-1] != target.shape or target.is_floating_point():
            raise InputError("loss: split logits need one class label for each. Plan that layer as `column_gather`.")
        return {UNNAMED: Term.of(self.cross_entropy(logits, target.long()), target)}

    def accuracy(self, output: Any, labels: Tensor) -> Term:
        return Term.of((self.split.argmax(logits_of(output, labels)) == labels).float(), labels)

    def read(self, output: Any, microbatch: Batch) -> Tensor:
        return _read(output, microbatch, self.split)


def _read(output: Any, microbatch: Batch, split: SplitLogits | None) -> Tensor:
    assert microbatch.reading
    return read_logits(
        microbatch.reading, logits_of(output, microbatch.target), labelled_places(microbatch.target), split
    )


@dataclass(frozen=True)
class FusedOutput:
    """The output layer has done the work."""

    head: FusedHead

    def losses(self, output: Any, target: Any) -> dict[str, Term]:
        return {UNNAMED: Term.over_labels(self.head.scores_in(logits_of(output, target))[0], target)}

    def accuracy(self, output: Any, labels: Tensor) -> Term:
        return Term.over_labels(self.head.scores_in(logits_of(output, labels))[1], labels)

    def read(self, output: Any, microbatch: Batch) -> Tensor:
        return self.head.values_in(logits_of(output, microbatch.target))


def scorer_of(plan: Plan, model: ParallelModel) -> Scorer:
    if model.fused_head:
        return FusedOutput(model.fused_head)
    config, split = plan.experiment.loss, model.split_logits
    whole = whole_output(config, plan.description, model.mesh.device)
    loss: Callable[..., Any] = split.cross_entropy if split else whole.loss
    if plan.compile and not isinstance(config, UserCode):
        loss = compiled(loss, plan)
    return SplitOutput(split, loss) if split else replace(whole, loss=loss)


def whole_output(config: Loss, description: Mapping[str, Any], device: torch.device) -> WholeOutput:
    loss = build_loss(config, device, description.get("problem_type"))
    weights = description.get("class_weights")
    return WeightedClasses(loss, torch.tensor(weights, device=device)) if weights else WholeOutput(loss)
