"""From a trial's values to its plan."""

import json
import threading
from contextlib import suppress
from dataclasses import replace

from raytrain.config.loader import refusal
from raytrain.config.plan import DataSummary, Plan, Start
from raytrain.config.rules import Conflict
from raytrain.config.schema.data import UserData
from raytrain.config.schema.experiment import Experiment
from raytrain.config.sweep.variants import each_option, trial_count
from raytrain.core.errors import RaytrainError
from raytrain.core.usercode import working_in
from raytrain.data.prepare import prepare_data
from raytrain.launch.cluster import Cluster
from raytrain.launch.preparation import means_to_prepare
from raytrain.launch.view import View
from raytrain.planner.planning import make_plan
from raytrain.planner.resources import share_of
from raytrain.runs.folder import Attempt


class TrialPlanner:
    def __init__(self, experiment: Experiment, view: View) -> None:
        assert experiment.sweep
        self._experiment, self._sweep, self._view = experiment, experiment.sweep, view
        self.most_at_once = min(self._sweep.max_concurrent_trials or trial_count(experiment), trial_count(experiment))
        if self._sweep.times_its_trials:
            self.most_at_once = 1
        self._data: dict[str, DataSummary] = {}
        self._in_working_dir = threading.Lock()  # a process has one, and trials plan anew from their threads

    def fingerprint(self) -> str:
        """Of all the data that trials may read."""
        found = set()
        for variant in each_option(self._experiment, under="data"):
            with suppress(RaytrainError):  # its trials will be recorded as invalid
                found.add(self.data_of(variant).fingerprint)
        return " ".join(sorted(found)) if found else self.data_of(self._experiment).fingerprint

    def data_of(self, trial: Experiment) -> DataSummary:
        """Prepared once for all trials that share it."""
        # How many tokens a user's sample has is told from the first batch.
        first_batch = [trial.seed, trial.train.global_batch_size] if isinstance(trial.data, UserData) else []
        tokenizer_from = [getattr(trial.model, key, None) for key in ("pretrained", "task", "vocab_size")]
        key = json.dumps(
            [trial.data.model_dump(), trial.train.overfit_samples, trial.eval.max_samples, tokenizer_from, *first_batch]
        )
        if key not in self._data:
            with self._in_working_dir, working_in(trial.working_dir), means_to_prepare(self._view) as means:
                self._data[key] = prepare_data(trial, means)
        return self._data[key]

    def plan(
        self,
        trial: Experiment,
        cluster: Cluster,
        start: Start | None,
        earlier: Attempt | None,
        workers: int | None = None,
    ) -> Plan:
        data, metric = self.data_of(trial), self._sweep.metric
        if metric == "val/loss" and not data.val_samples:
            raise refusal(trial, Conflict(("data",), "it has no validation samples. Add some, or change sweep.metric."))
        resources = cluster.free() if workers else share_of(cluster.resources, trial, self.most_at_once)
        with self._in_working_dir, working_in(trial.working_dir):
            plan = make_plan(trial, data, resources, start=start, workers=workers, earlier=earlier)
        return replace(plan, judged_by=metric if self._sweep.stops_early else None)
