"""What every command that starts workers does first."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain.config.loader import check, refusal
from raytrain.config.plan import DataSummary
from raytrain.config.rules import Conflict
from raytrain.config.schema.experiment import Experiment
from raytrain.core.quiet import environment, quiet_environment
from raytrain.core.signals import StopRequest, stopping_on_signals
from raytrain.core.storage import Location
from raytrain.core.usercode import working_in
from raytrain.data.prepare import prepare_data


@contextmanager
def prepared(experiment: Experiment, stop: StopRequest | None = None) -> Iterator[tuple[DataSummary, StopRequest]]:
    """Check the experiment, and get its data ready `quietly`."""
    check(experiment)
    with quietly(experiment, stop) as stop:
        with working_in(experiment.working_dir):
            data = prepare_data(experiment)
        yield data, stop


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
        message = f"{storage} cannot be written to ({error.strerror or error}). Choose another place."
        raise refusal(experiment, Conflict(("storage",), message)) from None
