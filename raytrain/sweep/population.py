"""Population-based training. Tune's scheduler picks the weak and the strong, and perturbs; the folders hold the state.

It is synchronous: every member saves at a comparison and gives its workers back, so any number of slots will do.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import PopulationBasedTraining

from raytrain.config.rules.learning import may_change_in_mid_run
from raytrain.config.schema.experiment import LEARNING_KEYS, Experiment
from raytrain.config.schema.sweep import Pbt
from raytrain.config.sweep.space import Parameter, Point
from raytrain.config.sweep.variants import space_of, trial_count
from raytrain.core.seeds import derive_seed
from raytrain.core.text import brief
from raytrain.launch.ray_private import perturbed, weak_and_strong
from raytrain.runs.sweeps.lineage import Exploit, Lineage
from raytrain.runs.sweeps.state import SweepState
from raytrain.sweep.dispatching import Dispatcher
from raytrain.sweep.sampling import domain_of


class Population(PopulationBasedTraining):
    def __init__(
        self, experiment: Experiment, state: SweepState, dispatcher: Dispatcher, note: Callable[[str], None]
    ) -> None:
        assert experiment.sweep and isinstance(experiment.sweep.scheduler, Pbt)
        config = experiment.sweep.scheduler
        self._space, self._size = space_of(experiment), trial_count(experiment)
        self._changing = [one for one in self._space.parameters if may_change_in_mid_run(one.key)]
        super().__init__(
            time_attr="step",
            metric=state.metric,
            mode=state.mode,
            hyperparam_mutations={
                one.key: one.extremes() if one.has_options else domain_of(one) for one in self._changing
            },
            synch=True,
            log_config=False,
            **config.model_dump(exclude={"type"}),
        )
        self._interval, self._seed = config.perturbation_interval, getattr(experiment.sweep.search, "seed", 0)
        self._state, self._dispatcher, self._note = state, dispatcher, note
        self._lineage = Lineage(state, self._space)

    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        """The sweep's search has drawn its values."""

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> str:
        is_due = result["step"] > self._lineage.step and result["step"] % self._interval == 0
        return self.PAUSE if is_due else self.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        due = self._lineage.step + self._interval
        waiting = {
            number: trial
            for trial in tune_controller.get_live_trials()
            if trial.status == TuneTrial.PAUSED and (number := trial.config["number"]) not in self._dispatcher.running
        }
        if behind := [number for number in waiting if self._lineage.saved_step(number) < due]:
            return waiting[min(behind)]
        if waiting and not self._dispatcher.running and len(self._state.trials) >= self._size:
            self._compare(sorted(waiting), due)
        return None

    def _compare(self, numbers: list[int], step: int) -> None:
        values = {number: self._lineage.value_at(number, step) for number in numbers}
        sign = 1 if self._state.mode == "max" else -1
        weak, strong = weak_and_strong(self, {n: sign * value for n, value in values.items() if value is not None})
        exploits = []
        for number in weak:
            seed = derive_seed(self._seed, "exploit", step, number) % 2**32
            donor = random.Random(seed).choice(strong)
            exploits.append(Exploit(trial=number, donor=donor, point=self._explored(number, donor, seed)))
        self._lineage.advance(step, exploits)
        for one in exploits:
            changed = (f"{key}={brief(value)}" for key, value in self._state.trials[one["trial"]].parameters.items())
            self._note(f"trial {one['trial']} goes on from trial {one['donor']} at step {step:,}: {' '.join(changed)}")

    def _explored(self, number: int, donor: int, seed: int) -> Point:
        """It learns what the donor does, perturbed, and keeps its own way of running."""
        theirs, own = self._lineage.point(donor), self._lineage.point(number)
        states = random.getstate(), np.random.get_state()
        try:
            random.seed(seed)  # Tune draws from the global generators
            np.random.seed(seed)
            moved = perturbed(self, {one.key: theirs[one.key] for one in self._changing})
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        kept = {one.key: own[one.key] for one in self._space.parameters if one.path[0] not in LEARNING_KEYS}
        return theirs | kept | {one.key: _within(one, moved[one.key]) for one in self._changing}


def _within(parameter: Parameter, place: Any) -> Any:
    low, *_, high = parameter.extremes() * 2
    return int(place) if parameter.has_options else min(max(parameter.snapped(place), low), high)
