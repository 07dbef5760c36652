"""The validation loss: every sample counts once, with no padding rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.core.batch import Batch
from raytrain.engine.objective import Totals, loss_metrics
from raytrain.engine.training import Training


class Evaluation:
    def on_step_start(self, training: Training) -> None:
        training.reports |= self._is_due(training)

    def on_step_end(self, training: Training) -> None:
        if self._is_due(training):
            training.metrics |= evaluate(training)

    def _is_due(self, training: Training) -> bool:
        return training.plan.data.val_samples > 0 and training.is_due(training.plan.experiment.eval.every)


def evaluate(training: Training) -> dict[str, float]:
    totals = Totals()

    def score(microbatches: Sequence[Batch], number: int, output: Any) -> Tensor:
        terms = training.objective.terms(output, microbatches[number].target)
        totals.add(terms)
        return next(iter(terms.values())).total

    training.parallel_model.share_buffers()
    # Compiled code would be compiled anew for this mode, and again for the last, shorter batch.
    with torch.no_grad(), _eval_mode(training.model), torch.compiler.set_stance("force_eager"):
        for batch in training.loader.val():
            microbatches = batch.split(training.plan.micro_batch_size)
            training.parallel_model.executor.forward(microbatches, partial(score, microbatches))
    return loss_metrics("val", totals.means(training.mesh))


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
