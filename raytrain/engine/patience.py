"""Finishing a run whose validation loss no longer falls."""

from typing import Any

from raytrain.config.plan import Plan
from raytrain.engine.training import Training


class Patience:
    """All ranks have the same validation loss, so they decide alike."""

    def __init__(self, plan: Plan) -> None:
        self._config = plan.experiment.train.early_stopping
        self._first_step = plan.first_step
        self._state: dict[str, Any] = {"step": 0, "best": None, "misses": 0}

    @property
    def is_used_up(self) -> bool:
        return self._config is not None and self._state["misses"] >= self._config.patience

    def on_step_end(self, training: Training) -> None:
        if self._config is None or not training.is_due(training.plan.experiment.eval.every):
            return
        loss, best = training.metrics["val/loss"], self._state["best"]
        is_new_best = loss < (float("inf") if best is None else best - self._config.min_delta)
        misses = 0 if is_new_best else self._state["misses"] + 1
        self._state = {"step": training.step, "best": loss if is_new_best else best, "misses": misses}
        training.stops |= self.is_used_up
        training.saves |= is_new_best or self.is_used_up

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["step"] >= self._first_step:  # and not that of the run which this one starts from
            self._state = state
