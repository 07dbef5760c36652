"""Running an experiment's first steps on its layout, to be compared with one plain process."""

from dataclasses import replace
from functools import partial

from raytrain.config.schema.experiment import Experiment
from raytrain.core.events import DriverLink, Event, Metrics, WarningEvent
from raytrain.core.usercode import working_in
from raytrain.launch.cluster import open_cluster
from raytrain.launch.preparation import prepared
from raytrain.launch.scratch import scratch_storage
from raytrain.launch.view import View
from raytrain.planner.planning import make_plan
from raytrain.runs.folder import RunFolder
from raytrain.verification.comparison import VerifyResult, compare, in_fp32
from raytrain.verification.layout_steps import probe


def verify(experiment: Experiment, view: View, steps: int) -> VerifyResult:
    metrics: list[dict[str, float]] = []

    def handle(event: Event) -> None:
        match event:
            case Metrics(_, values):
                metrics.append(values)
            case WarningEvent(text):
                view.warn(text)

    if experiment.start_from:
        view.note("The steps are taken from the initial weights, and not from start_from.")
    with scratch_storage(experiment) as storage:
        experiment = in_fp32(experiment).model_copy(update={"storage": storage.uri})
        run = RunFolder(storage, "verify", 1)
        with prepared(experiment, view) as (experiment, data, _):
            with open_cluster(in_process=False) as cluster:
                with working_in(experiment.working_dir):
                    plan = make_plan(experiment, data, cluster.resources)
                plan = replace(plan, dropout=plan.dropout and experiment.train.exact_dropout)
                view.planned(plan)
                cluster.launch(partial(probe, steps=min(steps, plan.steps)), plan, run, DriverLink(handle))
            view.note("Taking the same steps in one plain process.")
            return compare(plan, run, metrics)
