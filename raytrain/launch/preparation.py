"""Checking an experiment and preparing its data, as every command that starts workers does first."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

from raytrain.config.loader import check, refusal
from raytrain.config.plan import DataSummary
from raytrain.config.rules import Conflict
from raytrain.config.schema.experiment import Experiment
from raytrain.core.quiet import environment, quiet_environment
from raytrain.core.signals import StopRequest, stopping_on_signals
from raytrain.core.usercode import working_in
from raytrain.data.prepare import prepare_data
from raytrain.data.tasks import Map
from raytrain.data.tokenizing import Means
from raytrain.launch.cluster import open_cluster
from raytrain.launch.view import View
from raytrain.models.pretrained import with_revision
from raytrain.planner.resources import Resources
from raytrain.planner.sequence_length import with_sequence_length
from raytrain.runs.identity import identity_of
from raytrain.runs.resumed import with_defaults_of_its_run
from raytrain.storage.location import Location


@contextmanager
def prepared(
    experiment: Experiment, view: View, stop: StopRequest | None = None, *, fresh: bool = True
) -> Iterator[tuple[Experiment, DataSummary, StopRequest]]:
    """Check the experiment, settle its model's revision and its defaults, and get its data ready, `quietly`."""
    check(experiment)
    known: dict[str, DataSummary] = {}

    def data_of(variant: Experiment) -> DataSummary:
        if (key := variant.model_dump_json(include={"seed", "model", "data", "train"})) not in known:
            with working_in(variant.working_dir), means_to_prepare(view) as means:
                known[key] = prepare_data(variant, means)
        return known[key]

    with quietly(experiment, stop) as stop:
        experiment = with_defaults_of_its_run(
            with_revision(experiment), lambda variant: identity_of(variant, data_of(variant).fingerprint), fresh=fresh
        )
        with working_in(experiment.working_dir), means_to_prepare(view) as means:
            experiment = with_sequence_length(experiment, means)
        yield experiment, data_of(experiment), stop


@contextmanager
def means_to_prepare(view: View) -> Iterator[Means]:
    """A cluster is opened only for a corpus that needs it."""
    with ExitStack() as lifetime:

        @cache
        def connected() -> Resources:
            cluster = lifetime.enter_context(open_cluster(in_process=False))
            cluster.connect()
            return cluster.resources

        def cluster_map(*, on_gpus: bool = False) -> Map:
            resources = connected()
            from raytrain.launch.cluster_map import map_on_cluster  # Ray reads its environment as it is imported

            return partial(map_on_cluster, resources, cache(view.warn), on_gpus=on_gpus)

        yield Means(view.progress, cluster_map)


@contextmanager
def quietly(experiment: Experiment, stop: StopRequest | None = None) -> Iterator[StopRequest]:
    """Within the block the experiment's folders are usable, nothing calls outside, and signals ask to stop."""
    _check_folders(experiment)
    with environment(quiet_environment()), stopping_on_signals(stop) as stop:
        yield stop


def _check_folders(experiment: Experiment) -> None:
    if not Path(experiment.working_dir).is_dir():
        raise refusal(experiment, Conflict(("working_dir",), "there is no such folder. Correct it, or remove the key."))
    storage = Location(experiment.storage)
    try:
        storage.check_writable()
    except OSError as error:
        message = f"{storage} cannot be written to ({error.strerror or error}). {storage.hint}"
        raise refusal(experiment, Conflict(("storage",), message)) from None
