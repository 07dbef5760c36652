"""The interface through which a submission reports its progress."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from raytrain.config.plan import Plan
from raytrain.config.schema.experiment import Experiment
from raytrain.core.events import Profiled
from raytrain.runs.folder import RunFolder
from raytrain.runs.sweeps.trials import Trial


class View:
    """Shows nothing. A terminal overrides these."""

    scheduler_metric: str | None = None
    """Whenever this is recorded, the workers wait until `metrics` has returned."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def progress(self, task: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        """Of preparing the data. Gives a function to call with each amount that has been done."""
        return nullcontext(lambda _amount: None)

    def uploading(self, items: Sequence[str]) -> None:
        pass

    def relayed(self, line: str) -> None:
        """One that a job on a cluster has printed."""

    def planned(self, plan: Plan) -> None:
        pass

    def placed(self, is_placed: bool) -> None:
        """The workers have taken their resources, or given them back."""

    def started(self, run: RunFolder, step: int) -> None:
        """The workers are ready to take the step after `step`."""

    def metrics(self, step: int, values: dict[str, float]) -> None:
        pass

    def generated(self, rows: Sequence[Sequence[str]]) -> None:
        """Each is a prompt, and what the model has made of it."""

    def profiled(self, run: RunFolder, profile: Profiled) -> None:
        pass

    def sweep_begun(self, sweep: RunFolder, experiment: Experiment, trials: Sequence[Trial]) -> None:
        """`trials` are those of earlier submits."""

    def trial_changed(self, trial: Trial) -> None:
        """It has started or ended."""

    def trial_reported(self, trial: Trial, values: dict[str, float]) -> None:
        pass
