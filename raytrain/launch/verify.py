"""Running an experiment's first steps on its layout, to be judged against one plain process."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from raytrain.config.schema.experiment import Experiment
from raytrain.core.events import Caution, Event, Metrics
from raytrain.core.storage import Location
from raytrain.engine.probe import probe
from raytrain.launch.cluster import running_cluster_address
from raytrain.launch.session import launcher, prepared
from raytrain.launch.view import View
from raytrain.runs.folder import RunFolder
from raytrain.tools.verification import Verdict, in_exact_arithmetic, judge


def verify(experiment: Experiment, view: View, steps: int) -> Verdict:
    metrics: list[dict[str, float]] = []

    def handle(event: Event) -> None:
        match event:
            case Metrics(_, values):
                metrics.append(values)
            case Caution(text):
                view.warn(text)

    with _scratch_storage(experiment) as storage:
        experiment = in_exact_arithmetic(experiment).model_copy(update={"storage": storage.uri})
        run = RunFolder(storage, "verify", 1)
        with prepared(experiment) as data:
            with launcher(experiment, data, view, in_process=False) as (plan, launch):
                plan = replace(plan, dropout=False)
                launch(partial(probe, steps=min(steps, plan.steps)), plan, run, handle)
            view.note("Taking the same steps in one plain process.")
            return judge(plan, run, metrics)


@contextmanager
def _scratch_storage(experiment: Experiment) -> Iterator[Location]:
    """A place that is gone afterwards. A cluster's nodes share only the experiment's own storage."""
    if not running_cluster_address():
        with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
            yield Location(folder)
        return
    storage = Location(experiment.storage) / f".verify-{uuid.uuid4().hex}"
    try:
        yield storage
    finally:
        storage.remove()
