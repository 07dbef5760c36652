"""An exported model as a version in MLflow's registry."""

from collections.abc import Sequence
from pathlib import Path

from raytrain.config.loader import load_tracking
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.secrets import redact
from raytrain.core.text import first_line
from raytrain.runs.folder import RunFolder
from raytrain.runs.trackers.mlflow import MlflowTracker


class Registry:
    """Made before the export, so that what is amiss shows at once."""

    def __init__(self, run: RunFolder, name: str) -> None:
        if not name.strip() or set(name) & set("/:"):
            raise InputError("A registered model needs a name, without `/` or `:`.")
        tracking, self._source = load_tracking(run.experiment_text(), str(run.experiment_file), [])
        if not tracking.mlflow:
            raise InputError(f"{run} has no MLflow run to register a model from. Export it without --register.")
        self._run, self._name, self._tracker = run, name, MlflowTracker(tracking.mlflow, run)

    def register(self, files: Sequence[Path], step: int) -> str:
        """Upload the files to the run's artifacts, and give the new version's URI."""
        try:
            self._tracker.load()
            from mlflow.exceptions import MlflowException

            client, held = self._tracker.connect()
            place = f"models/{self._name}-{len(client.list_artifacts(held.info.run_id, 'models')) + 1}"
            for file in files:
                client.log_artifact(held.info.run_id, file, place)
            try:
                client.create_registered_model(self._name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            tags = {"raytrain.run": str(self._run), "raytrain.step": step}
            version = client.create_model_version(
                self._name, f"{held.info.artifact_uri}/{place}", held.info.run_id, tags
            )
        except Exception as error:
            reason = redact(first_line(error), self._source.environment)
            raise RaytrainError(f"The export is whole, but MLflow has not registered it: {reason}") from None
        return f"models:/{self._name}/{version.version}"
