"""From an experiment to a finished run."""

import signal
from dataclasses import replace

from raytrain.config.plan import Plan
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import RaytrainError
from raytrain.core.events import Caution, Event, Metrics, Started
from raytrain.core.signals import Stopped
from raytrain.engine.loop import train
from raytrain.launch import debug
from raytrain.launch.outcomes import RunFailed
from raytrain.launch.session import launcher, prepared
from raytrain.launch.view import View
from raytrain.launch.work import Launch
from raytrain.runs.catalog import Match, create_run, find_match
from raytrain.runs.folder import Result, RunFolder
from raytrain.runs.identity import identity_of
from raytrain.runs.recorder import recording
from raytrain.tools.sample import Sampler


def submit(experiment: Experiment, view: View, *, fresh: bool = False, in_process: bool = False) -> Result:
    """Train the experiment, going on from its unfinished run if it has one."""
    if in_process:
        experiment = debug.on_one_rank(experiment)
    with prepared(experiment) as data:
        sampler = Sampler(experiment, data) if experiment.sample else None
        identity = identity_of(experiment, data.fingerprint)
        match = Match(None) if fresh else find_match(experiment, identity)
        if match.run and match.finished:
            view.note(f"{match.run} has already finished. --fresh trains it again.")
            run = match.run
        else:
            with launcher(experiment, data, view, in_process) as (plan, launch):
                for note in match.notes:
                    view.note(note)
                for caution in match.cautions:
                    view.warn(caution)
                run = match.run or create_run(experiment, identity)
                _train(plan, run, launch, view)
        return replace(run.result(), sample=sampler.write(run) if sampler else None)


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

            launch(train, plan, run, handle)
    except KeyboardInterrupt as interrupt:
        raise Stopped(getattr(interrupt, "signal", signal.SIGINT), run.result()) from None
    except (RaytrainError, OSError) as error:
        status = error.exit_status if isinstance(error, RaytrainError) else 1
        raise RunFailed(plan.experiment.redact(str(error)), status, run.result()) from error.__cause__
