"""Callbacks that measure a step and hand its metrics to the driver."""

import logging
import math
import time

from raytrain.core import devices
from raytrain.core.errors import RaytrainError
from raytrain.core.events import Metrics
from raytrain.engine.objective import loss_metrics
from raytrain.engine.training import Training

log = logging.getLogger(__name__)


class StepMetrics:
    """Speeds are means since the last report. They leave out evaluation and checkpoints, which follow a report."""

    def __init__(self) -> None:
        self._since = 0.0
        self._steps = self._tokens = 0

    def on_step_start(self, training: Training) -> None:
        if self._steps == 0:
            self._since = time.perf_counter()
        training.reports |= training.step == 1 or training.is_due(training.plan.experiment.logging.every)

    def on_step_end(self, training: Training) -> None:
        result, mesh = training.result, training.mesh
        assert result
        self._steps += 1
        self._tokens += result.tokens
        if not training.reports:
            return

        training.log({**loss_metrics("train", result.tally.means()), "train/grad_norm": result.grad_norm})
        elapsed = time.perf_counter() - self._since  # only now has the device caught up
        samples = self._steps * training.plan.experiment.train.global_batch_size
        training.log(
            {
                "train/lr": result.lr,
                **({"perf/tokens_per_s": self._tokens / elapsed} if self._tokens else {}),
                "perf/samples_per_s": samples / elapsed,
                "perf/step_time_s": elapsed / self._steps,
                "perf/peak_memory_bytes": max(mesh.world.gather(devices.peak_memory_bytes(mesh.device))),
            }
        )
        if training.loss_scale:
            training.log({"train/loss_scale": training.loss_scale.value})
        self._steps = self._tokens = 0
        _stop_if_diverged(training)


def _stop_if_diverged(training: Training) -> None:
    """All ranks see the same two numbers, so they stop together, before this step's checkpoint."""
    loss, norm = training.metrics["train/loss"], training.metrics["train/grad_norm"]
    was_skipped = training.loss_scale is not None and training.loss_scale.value >= 1
    if not math.isfinite(loss) or not (math.isfinite(norm) or was_skipped):
        raise RaytrainError(
            f"Training has diverged: at step {training.step} the loss is {loss:g} and the gradient norm {norm:g}. "
            "Lower optimizer.lr, or set lr_scheduler.warmup or train.max_grad_norm."
        )


class PublishMetrics:
    def on_step_end(self, training: Training) -> None:
        if training.metrics:
            values = " ".join(f"{name}={value:.5g}" for name, value in training.metrics.items())
            log.info("step %d: %s", training.step, values)
            training.send(Metrics(training.step, training.metrics))
            training.metrics = {}

    on_train_start = on_train_end = on_step_end
