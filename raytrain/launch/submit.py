"""From an experiment to a finished run."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from raytrain.config.loader import check, refusal
from raytrain.config.plan import DataSummary, Plan
from raytrain.config.rules import Conflict
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import RaytrainError
from raytrain.core.events import Caution, Event, Metrics, Send, Started
from raytrain.core.quiet import environment, quiet_environment
from raytrain.core.signals import Stopped, stopping_on_signals
from raytrain.core.storage import Location
from raytrain.core.usercode import working_in
from raytrain.data.prepare import prepare_data
from raytrain.launch import cluster, debug
from raytrain.launch.outcomes import RunFailed
from raytrain.launch.view import View
from raytrain.planner.planning import make_plan
from raytrain.planner.resources import this_machine
from raytrain.runs.catalog import Match, create_run, find_match
from raytrain.runs.folder import Result, RunFolder
from raytrain.runs.identity import identity_of
from raytrain.runs.recorder import recording
from raytrain.tools.sample import Sampler

Launch = Callable[[Plan, RunFolder, Send], None]


def submit(experiment: Experiment, view: View, *, fresh: bool = False, in_process: bool = False) -> Result:
    """Train the experiment, going on from its unfinished run if it has one."""
    check(experiment)
    _check_folders(experiment)
    if in_process:
        experiment = debug.on_one_rank(experiment)

    with environment(quiet_environment()), stopping_on_signals():
        with working_in(experiment.working_dir):
            data = prepare_data(experiment)
        sampler = Sampler(experiment, data) if experiment.sample else None
        identity = identity_of(experiment, data.fingerprint)
        match = Match(None) if fresh else find_match(experiment, identity)
        if match.run and match.finished:
            view.note(f"{match.run} has already finished. --fresh trains it again.")
            run = match.run
        else:
            with _launcher(experiment, data, view, in_process) as (plan, launch):
                for note in match.notes:
                    view.note(note)
                for caution in match.cautions:
                    view.warn(caution)
                run = match.run or create_run(experiment, identity)
                _train(plan, run, launch, view)
        return replace(run.result(), sample=sampler.write(run) if sampler else None)


@contextmanager
def _launcher(experiment: Experiment, data: DataSummary, view: View, in_process: bool) -> Iterator[tuple[Plan, Launch]]:
    """Make the plan, and have ready what will run it."""
    address = None if in_process else cluster.running_cluster_address()
    with ExitStack() as stack:
        resources = stack.enter_context(cluster.attached_cluster(address)) if address else this_machine()
        with working_in(experiment.working_dir):
            plan = make_plan(experiment, data, resources)
        view.planned(plan)
        if in_process:
            yield plan, debug.run_in_process
            return

        scratch = None
        if not address:
            cpus, gpus = (int(resources.total(name)) for name in ("CPU", "GPU"))
            scratch = stack.enter_context(cluster.local_cluster(cpus, gpus))
        stack.enter_context(stopping_on_signals())  # Ray has put in a handler of its own
        from raytrain.launch.job import run_job  # only now: Ray reads its environment as it is imported

        yield plan, partial(run_job, local_scratch=scratch)


def _train(plan: Plan, run: RunFolder, launch: Launch, view: View) -> None:
    try:
        with recording(plan, run, view.warn) as recorder:

            def handle(event: Event) -> None:
                recorder.handle(event)
                match event:
                    case Started(step):
                        view.started(run, step)
                    case Metrics(step, values):
                        view.metrics(step, values)
                    case Caution(text):
                        view.warn(text)

            launch(plan, run, handle)
    except KeyboardInterrupt as interrupt:
        raise Stopped(getattr(interrupt, "signal", signal.SIGINT), run.result()) from None
    except (RaytrainError, OSError) as error:
        status = error.exit_status if isinstance(error, RaytrainError) else 1
        raise RunFailed(plan.experiment.redact(str(error)), status, run.result()) from error.__cause__


def _check_folders(experiment: Experiment) -> None:
    if not Path(experiment.working_dir).is_dir():
        raise refusal(experiment, Conflict(("working_dir",), "there is no such folder. Correct it, or remove the key."))
    storage = Location(experiment.storage)
    try:
        storage.check_writable()
    except OSError as error:
        message = f"{storage} cannot be written to ({error.strerror or error}). Choose another place."
        raise refusal(experiment, Conflict(("storage",), message)) from None
