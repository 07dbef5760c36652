"""Early stopping: finishing a run whose monitored metric no longer improves."""

from typing import Any

from raytrain.config.schema.evaluation import Monitor
from raytrain.config.schema.learning import EarlyStoppingConfig
from raytrain.core.events import Converged
from raytrain.engine.train_state import TrainState


class EarlyStopping:
    """All ranks have the same validation metrics, so they decide alike."""

    def __init__(self, config: EarlyStoppingConfig, monitor: Monitor, first_step: int) -> None:
        self._config, self._monitor, self._first_step = config, monitor, first_step
        self._state: dict[str, Any] = {"step": 0, "best": None, "misses": 0}

    def on_train_start(self, training: TrainState) -> None:
        self._finish_if_used_up(training)

    def on_step_end(self, training: TrainState) -> None:
        if not training.is_due(training.plan.experiment.eval.every):
            return
        loss, best = self._monitor.cost(training.metrics[self._monitor.metric]), self._state["best"]
        is_new_best = loss < (float("inf") if best is None else best - self._config.min_delta)
        misses = 0 if is_new_best else self._state["misses"] + 1
        self._state = {"step": training.step, "best": loss if is_new_best else best, "misses": misses}
        training.saves |= is_new_best
        self._finish_if_used_up(training)

    def on_train_end(self, training: TrainState) -> None:
        if training.step < training.max_steps:
            training.link.send(Converged(training.step))

    def state_dict(self) -> dict[str, Any]:
        return self._state | {"monitor": list(self._monitor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_alike = state.get("monitor", ["val/loss", "min"]) == list(self._monitor)
        if is_alike and state["step"] >= self._first_step:  # and not that of the run which this one starts from
            self._state = {key: state[key] for key in self._state}

    def _finish_if_used_up(self, training: TrainState) -> None:
        if self._state["misses"] >= self._config.patience:
            training.last_step, training.stops, training.saves = training.step, True, True
