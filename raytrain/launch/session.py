"""What every command that starts workers does before and after."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from raytrain.config.loader import check, refusal
from raytrain.config.plan import DataSummary, Plan
from raytrain.config.rules import Conflict
from raytrain.config.schema.experiment import Experiment
from raytrain.core.quiet import environment, quiet_environment
from raytrain.core.signals import stopping_on_signals
from raytrain.core.storage import Location
from raytrain.core.usercode import working_in
from raytrain.data.prepare import prepare_data
from raytrain.launch import cluster, debug
from raytrain.launch.view import View
from raytrain.launch.work import Launch
from raytrain.planner.planning import make_plan
from raytrain.planner.resources import this_machine


@contextmanager
def prepared(experiment: Experiment) -> Iterator[DataSummary]:
    """Check the experiment and get its data ready. Within the block, nothing calls outside and signals unwind."""
    check(experiment)
    _check_folders(experiment)
    with environment(quiet_environment()), stopping_on_signals():
        with working_in(experiment.working_dir):
            data = prepare_data(experiment)
        yield data


@contextmanager
def launcher(experiment: Experiment, data: DataSummary, view: View, in_process: bool) -> Iterator[tuple[Plan, Launch]]:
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


def _check_folders(experiment: Experiment) -> None:
    if not Path(experiment.working_dir).is_dir():
        raise refusal(experiment, Conflict(("working_dir",), "there is no such folder. Correct it, or remove the key."))
    storage = Location(experiment.storage)
    try:
        storage.check_writable()
    except OSError as error:
        message = f"{storage} cannot be written to ({error.strerror or error}). Choose another place."
        raise refusal(experiment, Conflict(("storage",), message)) from None
