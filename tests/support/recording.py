"""The driver's side of a run, with made-up events in place of workers."""

from contextlib import contextmanager

from raytrain.core.events import Metrics, Started
from raytrain.runs.recorder import recording
from tests.support.ranks import plan_of


@contextmanager
def attempt(task, run, start=0):
    plan, warnings = plan_of(task), []
    with recording(plan, run, warnings.append) as recorder:
        recorder.begin_attempt(plan)
        recorder.handle(Started(start))
        yield recorder, warnings


def record(task, run, lines, *, start=0, error=None):
    with attempt(task, run, start) as (recorder, warnings):
        for step, values in lines.items():
            recorder.handle(Metrics(step, values))
        if error:
            raise error
    return warnings
