"""When checkpoints are taken."""

import time
from collections.abc import Sequence

from raytrain.config.schema.base import seconds
from raytrain.engine import checkpoint
from raytrain.engine.training import Training
from raytrain.runs.folder import RunFolder


class Checkpointing:
    def __init__(self, run: RunFolder, user_callbacks: Sequence[object]) -> None:
        self._run = run
        self._user_callbacks = user_callbacks
        self._saved_at = time.monotonic()

    def on_step_start(self, training: Training) -> None:
        training.reports |= self._is_due_by_step(training)

    def on_step_end(self, training: Training) -> None:
        if self._is_due_by_step(training) or self._is_due_by_clock(training):
            checkpoint.save(training, self._run, self._user_callbacks)
            self._saved_at = time.monotonic()

    def _is_due_by_step(self, training: Training) -> bool:
        every = training.plan.experiment.checkpoint.every
        return training.is_due(every if isinstance(every, int) else None)

    def _is_due_by_clock(self, training: Training) -> bool:
        """The ranks' clocks differ, so they vote, at steps where they wait for one another anyway."""
        every = training.plan.experiment.checkpoint.every
        if isinstance(every, int) or not training.reports:
            return False
        return any(training.mesh.world.gather(time.monotonic() - self._saved_at >= seconds(every)))
