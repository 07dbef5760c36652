"""An experiment as a trainable, for a `Tuner` of the user's own."""

import json
import queue
import signal
import threading
from typing import Any, ClassVar

from ray import tune

from raytrain.config.sweep.variants import experiment_from
from raytrain.core.signals import StopRequest
from raytrain.launch.submit import submit
from raytrain.launch.view import View
from raytrain.runs.folder import Result

_NEXT_TO_NOTHING = {"memory": 2**20}  # Tune wants some resource, and a CPU would be taken from the trial's workers


class _Reports(View):
    def __init__(self, metric: str) -> None:
        self.incoming: queue.SimpleQueue[dict[str, Any] | Result | BaseException] = queue.SimpleQueue()
        self._metric = metric

    def warn(self, text: str) -> None:
        print(f"warning: {text}")

    def metrics(self, step: int, values: dict[str, float]) -> None:
        if self._metric in values:
            self.incoming.put({"step": step, **values})


class ExperimentTrainable(tune.Trainable):
    """A class, since Tune waits for its `cleanup`. A function would be killed, and its workers' resources leak."""

    settings: ClassVar[dict[str, Any]]
    """The experiment with `${env:...}` unexpanded: Tune stores its trainable."""
    metric: ClassVar[str]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        return tune.PlacementGroupFactory([_NEXT_TO_NOTHING])

    def setup(self, config: dict[str, Any]) -> None:
        self._reports, self._stop = _Reports(self.metric), StopRequest()
        self._thread = threading.Thread(target=self._submit, args=(config,), name="submit", daemon=True)
        self._thread.start()

    def step(self) -> dict[str, Any]:
        match self._reports.incoming.get():
            case BaseException() as error:
                raise RuntimeError(str(error) or "The run was stopped.") from None
            case Result() as result:
                return {"step": result.step, **result.metrics, "run": result.run, "done": True}
            case report:
                return report

    def cleanup(self) -> None:
        self._stop.reason, self._stop.signal = "Tune stopped it.", signal.SIGTERM
        self._thread.join()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The run's own folder has them, and a trial finds that again by its id."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        pass

    def _submit(self, config: dict[str, Any]) -> None:
        try:
            values = json.loads(json.dumps(config, default=lambda numpy_value: numpy_value.tolist()))
            name = f"{self.settings['name'][:80]}-{self.trial_id}"
            experiment = experiment_from(self.settings, {"name": name, **values})
            self._reports.incoming.put(submit(experiment, self._reports, stop=self._stop))
        except BaseException as error:
            self._reports.incoming.put(error)
