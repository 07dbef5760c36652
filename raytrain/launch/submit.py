"""From an experiment to a finished run."""

import signal
from dataclasses import replace

from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary, Plan
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import RaytrainError
from raytrain.core.signals import Stopped, StopRequest
from raytrain.core.usercode import working_in
from raytrain.launch import debug
from raytrain.launch.cluster import open_cluster
from raytrain.launch.growing import with_enough_nodes
from raytrain.launch.outcomes import RunFailed
from raytrain.launch.preparation import prepared
from raytrain.launch.supervisor import Supervisor
from raytrain.launch.view import View
from raytrain.planner.planning import make_plan
from raytrain.runs.catalog import Match, create_run, find_match
from raytrain.runs.folder import Result, RunFolder
from raytrain.runs.identity import identity_of
from raytrain.runs.recorder import recording
from raytrain.runs.start import start_cautions
from raytrain.runs.trackers import check_installed
from raytrain.tools.writing import check_sample, sample_of


def submit(
    experiment: Experiment,
    view: View,
    *,
    fresh: bool = False,
    in_process: bool = False,
    stop: StopRequest | None = None,
    since: float | None = None,
) -> Result:
    """Train the experiment, going on from its unfinished run if it has one. Its start-up counts from `since`."""
    if in_process:
        experiment = debug.on_one_rank(experiment)
    with blaming(experiment, "tracking"):
        check_installed(experiment.tracking)
    with prepared(experiment, view, stop) as (experiment, data, stop):
        check_sample(experiment, data)
        match = find_match(experiment, identity_of(experiment, data.fingerprint), fresh=fresh)
        if match.run and match.finished:
            view.note(f"{match.run} has already finished. --fresh trains it again.")
            run = match.run
        else:
            run = _train(experiment, data, match, view, stop, in_process, since)
        return replace(run.result(), sample=sample_or_warning(experiment, run, view))


def _train(
    experiment: Experiment,
    data: DataSummary,
    match: Match,
    view: View,
    stop: StopRequest,
    in_process: bool,
    since: float | None,
) -> RunFolder:
    with open_cluster(in_process=in_process) as cluster, with_enough_nodes(experiment, cluster, view):

        def plan_for(workers: int | None) -> Plan:
            resources = cluster.free() if workers else cluster.resources
            earlier = match.run.last_attempt() if match.run else None
            with working_in(experiment.working_dir):
                return make_plan(experiment, data, resources, start=match.start, workers=workers, earlier=earlier)

        plan = plan_for(None)
        for note in match.notes:
            view.note(note)
        for caution in match.cautions if match.run else start_cautions(experiment, match.identity, match.start):
            view.warn(caution)
        view.planned(plan)
        run = match.run or create_run(experiment, match.identity, match.start)
        try:
            with recording(plan, run, view.warn, since) as recorder:
                Supervisor(plan, plan_for, run, recorder, cluster, view, stop).train()
        except KeyboardInterrupt as interrupt:
            raise Stopped(getattr(interrupt, "signal", signal.SIGINT), run.result()) from None
        except (RaytrainError, OSError) as error:
            status = error.exit_status if isinstance(error, RaytrainError) else 1
            raise RunFailed(experiment.redact(str(error)), status, run.result()) from error.__cause__
    return run


def sample_or_warning(experiment: Experiment, run: RunFolder, view: View) -> str | None:
    """The run has finished, whatever becomes of its sample."""
    try:
        return sample_of(experiment, run) if experiment.sample else None
    except RaytrainError as error:
        view.warn(f"There is no sample. {error}")
        return None
