"""When checkpoints are taken, and writing them while training goes on."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

import torch
from torch import Tensor

from raytrain.config.schema.base import seconds
from raytrain.core.errors import RaytrainError
from raytrain.core.events import CheckpointWritten, Metrics
from raytrain.engine.checkpoints.contents import collect
from raytrain.engine.checkpoints.tensor_files import DiskFullError, write_tensors
from raytrain.engine.train_state import TrainState
from raytrain.runs.folder import RunFolder
from raytrain.tensors import devices
from raytrain.tensors.host_memory import StagingBuffers

log = logging.getLogger(__name__)


class SaveOrStop:
    """Decides whether a step is saved or is the last. Clocks differ and a stop reaches rank 0 first, so all vote."""

    def __init__(self, training: TrainState, saver: "Saver") -> None:
        every = training.plan.experiment.checkpoint.every
        self._every_steps = every if isinstance(every, int) else None
        self._every_s = None if isinstance(every, int) else seconds(every)
        self._saver = saver
        self._voters = training.mesh.hosts()

    def on_step_start(self, training: TrainState) -> None:
        training.saves = training.is_due(self._every_steps)
        training.reports |= training.saves

    def on_step_end(self, training: TrainState) -> None:
        is_time = self._every_s is not None and self._saver.idle_for_s() >= self._every_s
        votes = torch.tensor([training.link.wants_stop(), not is_time], dtype=torch.int32)
        for_stop, against_saving = self._voters.sum(votes).tolist()
        ends_phase = training.step == training.plan.phase.stop
        training.stops = (for_stop > 0 or ends_phase) and training.step < training.max_steps
        training.saves |= training.stops or not against_saving
        training.reports |= training.saves


class Saver:
    """A step waits only for its rank's share to be copied, and for an earlier checkpoint that is not yet written."""

    def __init__(self, training: TrainState, run: RunFolder, user_callbacks: Sequence[object]) -> None:
        self._run, self._user_callbacks = run, user_callbacks
        self._writers = training.mesh.hosts()
        self._buffers = StagingBuffers()
        self._written: Future[None] = Future()
        self._written.set_result(None)
        self._written_at, self._saved_step = time.monotonic(), 0

    def idle_for_s(self) -> float:
        return time.monotonic() - self._written_at if self._written.done() else 0

    def on_step_end(self, training: TrainState) -> None:
        if training.saves:
            with training.clock.during("checkpoints"):
                self._written.result()
                began = time.monotonic()
                self._save(training)
            log.info("step %d: the checkpoint held training up for %.2f s", training.step, time.monotonic() - began)
        elif self._written.done():
            self._written.result()

    def save_last_whole_step(self, training: TrainState) -> None:
        """For an error that all ranks have met, in a step's preparation or in its evaluation."""
        self._written.result()
        if not training.owes_evaluation:
            training.step, training.metrics = training.step - 1, {}
        if training.result and training.step != self._saved_step:
            training.link.send(Metrics(training.step, training.metrics | training.result.metrics()))
            training.stops = True
            self._save(training)

    def close(self) -> None:
        """A step that fails leaves the checkpoint of an earlier one as good as it was."""
        wait([self._written])

    def _save(self, training: TrainState) -> None:
        _refuse_nan_weights(training)
        step, (chunks, state) = training.step, collect(training, self._user_callbacks)
        goes_on = training.plan.experiment.checkpoint.background and not training.stops and step < training.max_steps
        self._saved_step = step
        written = self._written = Future()
        released = threading.Event()

        def copy(share: dict[str, Tensor]) -> dict[str, Tensor]:
            copies = self._buffers.copies_of(share)
            released.set()
            return copies

        def write() -> None:
            try:
                devices.select(training.mesh.device)
                folder = self._run.checkpoints.at(step).location
                files = write_tensors(folder, chunks, self._writers, copy if goes_on else None)
                training.link.send(CheckpointWritten(step, files, state))
                log.info("step %d: checkpoint written", step)
                self._written_at = time.monotonic()
                written.set_result(None)
            except DiskFullError as error:
                hint = self._run.checkpoints.advice_when_full(training.plan.experiment.checkpoint.keep)
                advice = f"Earlier checkpoints are whole. {hint} and submit the same file to resume."
                written.set_exception(DiskFullError(f"{error} {advice}"))
            except BaseException as error:
                written.set_exception(error)
            released.set()

        threading.Thread(target=write, name="checkpoint", daemon=True).start()
        released.wait()
        if written.done():
            written.result()


def _refuse_nan_weights(training: TrainState) -> None:
    """An update can overflow although its gradient was finite, and only the next step's loss would show it."""
    total = torch.zeros((), device=training.mesh.device)
    for name in training.stepper.updater.targets:
        total += training.parallel_model.weights[name].chunk.tensor.sum().isnan()
    if training.mesh.world.sum(total):
        raise RaytrainError(f"Training has diverged: step {training.step} made the weights NaN. Lower optimizer.lr.")
