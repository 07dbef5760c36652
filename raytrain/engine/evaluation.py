"""Evaluation on the validation set: every sample counts once."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raytrain.core.batch import Batch
from raytrain.engine.measures import Measures
from raytrain.engine.training import Training
from raytrain.models.modes import evaluation_mode


class Evaluation:
    def on_train_start(self, training: Training) -> None:
        if training.plan.evaluates_at_start and training.step + 1 == training.plan.first_step:
            training.metrics |= evaluate(training)

    def on_step_start(self, training: Training) -> None:
        training.reports |= self._is_due(training)

    def on_step_end(self, training: Training) -> None:
        if self._is_due(training):
            training.metrics |= evaluate(training)

    def _is_due(self, training: Training) -> bool:
        return training.plan.data.val_samples > 0 and training.is_due(training.plan.experiment.eval.every)


def evaluate(training: Training) -> dict[str, float]:
    model, size = training.parallel_model, training.plan.micro_batch_size
    measures = Measures(training.plan.experiment, training.objective.scorer, training.mesh.device)

    def score(counted: Sequence[Batch], number: int, output: Any) -> Tensor:
        if number < len(counted):
            measures.add(output, counted[number].target)
        return torch.zeros(())

    model.share_buffers()
    # Compiled code would be compiled anew for this mode, and again for the last, shorter batch.
    eagerly = torch.compiler.set_stance("force_eager")
    with training.clock.during("evaluation"), torch.no_grad(), evaluation_mode(training.model), eagerly:
        for number, batch in enumerate(training.loader.val()):
            own, most = training.loader.batches.val_share(number)
            counted = batch.split(size) if own else []
            # A rank with fewer samples still has to take part when the others gather its shards.
            idle = [batch.rows(0, 1)] * (math.ceil(most / size) - len(counted))
            model.forward([*counted, *idle], partial(score, counted))
            if training.step:  # the first step may take any time, as it compiles
                training.link.advance(training.step)
        return measures.metrics(training.mesh, of_language=training.plan.description["is_language_model"])
