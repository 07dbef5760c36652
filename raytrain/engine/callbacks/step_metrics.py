"""Callbacks that measure a step and hand its metrics to the driver."""

import logging
import time

import psutil
import torch

from raytrain.config.plan import Flops
from raytrain.core.events import Metrics, TimeSpent
from raytrain.engine.train_state import TrainState
from raytrain.tensors import devices

log = logging.getLogger(__name__)

_SYSTEM_METRICS_EVERY_S = 10


class StepMetrics:
    """Speeds are means since the last report. They leave out evaluation and checkpoints, which follow a report."""

    def __init__(self, training: TrainState) -> None:
        plan, mesh = training.plan, training.mesh
        self._model_flops = plan.flops or Flops(6 * sum(w.numel() for w in training.model.parameters()), 0)
        self._peak = sum(
            mesh.world.gather(devices.peak_flops(mesh.device, plan.precision, plan.experiment.performance.tf32))
        )
        self._since = self._flops = 0.0
        self._steps = self._tokens = 0

    def on_step_start(self, training: TrainState) -> None:
        if self._steps == 0:
            self._since = time.perf_counter()
        training.reports |= training.step == 1 or training.is_due(training.plan.experiment.logging.every)
        training.reports |= any(first == training.step for first, _ in training.loader.batches.skips)

    def on_step_end(self, training: TrainState) -> None:
        result, mesh = training.result, training.mesh
        assert result
        self._steps += 1
        self._tokens += result.tokens
        self._flops += self._model_flops.of(training.plan.experiment.train.global_batch_size, result.tokens)
        if not training.reports:
            return

        training.stepper.guard.catch_up()
        training.log(result.metrics())
        elapsed = time.perf_counter() - self._since  # only now has the device caught up
        samples = self._steps * training.plan.experiment.train.global_batch_size
        training.log(
            {
                "train/lr": result.lr,
                **({"perf/tokens_per_s": self._tokens / elapsed} if self._tokens else {}),
                "perf/samples_per_s": samples / elapsed,
                "perf/step_time_s": elapsed / self._steps,
                "perf/mfu": self._flops / elapsed / self._peak,
                "perf/peak_memory_bytes": max(mesh.world.gather(devices.peak_memory_bytes(mesh.device))),
            }
        )
        if training.stepper.loss_scale:
            training.log({"train/loss_scale": training.stepper.loss_scale.value})
        if training.plan.experiment.train.on_non_finite == "skip":
            training.log({"train/skipped_steps": training.stepper.guard.skips.total})
        if training.stepper.spikes or training.loader.batches.skips:
            batches = training.loader.batches
            rollbacks = sum(first <= training.step for first, _ in batches.skips)
            training.log({"train/rollbacks": rollbacks, "train/skipped_batches": batches.skipped(training.step)})
        self._steps, self._tokens, self._flops = 0, 0, 0.0


class SystemMetrics:
    """The load on rank 0's machine and device, under the names that MLflow shows as system metrics."""

    def __init__(self) -> None:
        self._due_at = 0.0
        psutil.cpu_percent()  # each call gives the mean since the one before

    def on_step_end(self, training: TrainState) -> None:
        if training.rank or not training.reports or time.monotonic() < self._due_at:
            return
        self._due_at, memory = time.monotonic() + _SYSTEM_METRICS_EVERY_S, psutil.virtual_memory()
        load = {
            "cpu_utilization_percentage": psutil.cpu_percent(),
            "system_memory_usage_megabytes": (memory.total - memory.available) / 1e6,
            "system_memory_usage_percentage": memory.percent,
            **devices.gpu_load(training.mesh.device),
        }
        training.log({f"system/{name}": value for name, value in load.items()})


class PublishMetrics:
    def on_step_end(self, training: TrainState) -> None:
        if training.metrics:
            values = " ".join(f"{name}={value:.5g}" for name, value in training.metrics.items())
            log.info("step %d: %s", training.step, values)
            training.link.send(Metrics(training.step, training.metrics))
            training.metrics = {}

    on_train_start = on_train_end = on_step_end


class PublishForDecision(PublishMetrics):
    """A sweep's scheduler stops a trial on the very step that it decides on, so that a sweep can be repeated."""

    def __init__(self, training: TrainState) -> None:
        self._voters = training.mesh.hosts()

    def on_step_end(self, training: TrainState) -> None:
        is_scheduled = training.rank == 0 and training.plan.scheduler_metric in training.metrics
        super().on_step_end(training)
        if training.reports and training.step < training.max_steps:
            vote = torch.tensor(is_scheduled and training.link.await_decision(), dtype=torch.int32)
            training.stops |= bool(self._voters.sum(vote))
            training.saves |= training.stops


class PublishTime:
    """With each checkpoint, so that workers which die later leave the time of the steps that count."""

    def on_step_end(self, training: TrainState) -> None:
        if training.saves:
            self.on_train_end(training)

    def on_train_end(self, training: TrainState) -> None:
        training.link.send(TimeSpent(training.clock.split()))
