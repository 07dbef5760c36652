"""MLflow: one MLflow run for each run folder, over all its restarts."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from filelock import FileLock

from raytrain.config.plan import Plan
from raytrain.config.schema.running import Mlflow
from raytrain.config.tree import dotted, flatten
from raytrain.core.quiet import quiet_environment
from raytrain.core.storage import Location
from raytrain.runs.folder import RunFolder, Status
from raytrain.runs.record import Line

_SQLITE = "sqlite:///"
_STATUS = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_LONGEST_VALUE = 6000
_METRICS_PER_CALL = 1000
_SETTINGS = {
    # MLflow's own retries block a call for minutes. The mirror tries again instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


def tracking_uri(stated: str | None, storage: Location) -> str:
    return stated or os.environ.get("MLFLOW_TRACKING_URI") or default_tracking_uri(storage)


def default_tracking_uri(storage: Location) -> str:
    """SQLite needs a local file, so with a URI as storage it lies in the current folder."""
    database = (storage.local or Path()).absolute() / "mlflow.db"
    return _SQLITE + re.sub(r"[%?]", lambda special: quote(special[0]), str(database))


def database_file(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])).absolute() if uri.startswith(_SQLITE) else None


def mlflow_environment() -> dict[str, str]:
    """This process's environment, with raytrain's defaults for MLflow and without MLflow's outside calls."""
    return _SETTINGS | dict(os.environ) | quiet_environment()


class MlflowTracker:
    name = "MLflow"

    def __init__(self, config: Mlflow, plan: Plan, run: RunFolder) -> None:
        self._plan, self._run = plan, run
        self._uri = tracking_uri(config.tracking_uri, run.storage)
        self._database = database_file(self._uri)
        self._experiment_name = config.experiment_name or plan.experiment.name
        self._client: Any = None
        self._id = ""
        self._last_step: dict[str, int] = {}

    def open(self) -> None:
        os.environ.update(mlflow_environment())
        from mlflow import MlflowClient  # it takes seconds, which this thread can spare

        logging.getLogger("alembic").setLevel(logging.WARNING)
        with self._creation_lock():
            self._client = MlflowClient(self._uri)
            held = self._existing_run() or self._client.create_run(self._experiment_id(), run_name=str(self._run))
        self._id = held.info.run_id
        self._run.update(mlflow_run_id=self._id)
        self._client.update_run(self._id, status="RUNNING")
        for key in held.data.metrics:
            self._last_step[key] = max(point.step for point in self._client.get_metric_history(self._id, key))
        self._describe(held.data.params)

    def log(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        points, timestamp = [], int(time.time() * 1000)
        for line in lines:
            for name, value in line.items():
                key = _accepted_key(name)
                if name != "step" and line["step"] > self._last_step.get(key, -1):
                    points.append(Metric(key, float("nan") if value is None else value, timestamp, line["step"]))
                    self._last_step[key] = line["step"]
        try:
            for start in range(0, len(points), _METRICS_PER_CALL):
                self._client.log_batch(self._id, metrics=points[start : start + _METRICS_PER_CALL])
        except Exception:
            self._last_step.clear()
            raise

    def finish(self, status: Status) -> None:
        self._client.set_terminated(self._id, _STATUS[status])

    def _creation_lock(self) -> AbstractContextManager[object]:
        """Processes that create one database at the same time crash."""
        if self._database is None:
            return nullcontext()
        self._database.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self._database.with_name(f".{self._database.name}.lock"))

    def _existing_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        known = self._run.info().get("mlflow_run_id")
        try:
            held = self._client.get_run(known) if known else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None  # it was tracked somewhere else
        return held if held and held.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> str:
        if found := self._client.get_experiment_by_name(self._experiment_name):
            return found.experiment_id
        # Left to itself, a database puts artifacts in ./mlruns.
        artifacts = self._database and (self._database.parent / "mlflow-artifacts").as_uri()
        # Without the tag, MLflow's pages open on traces of language-model applications, not on training runs.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return self._client.create_experiment(self._experiment_name, artifacts, tags)

    def _describe(self, held_params: dict[str, str]) -> None:
        from mlflow.entities import Param, RunTag

        info = self._run.info()
        settings = {dotted(path): value for path, value in flatten(self._plan.experiment.public()).items()}
        chosen = {key: value for key, value in self._plan.choices().items() if settings.get(key) == "auto"}
        params = {_accepted_key(key): _as_text(value) for key, value in (settings | chosen).items()}
        tags = {f"version.{library}": version for library, version in info["versions"].items()}
        tags |= {"raytrain.run": str(self._run), "raytrain.path": str(self._run.location)}
        tags |= {"mlflow.source.git.commit": info["git_commit"]} if info["git_commit"] else {}
        # A param can never change, so what a resumed run does differently goes in tags.
        tags |= {f"resumed.{key}": value for key, value in params.items() if held_params.get(key, value) != value}
        self._client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in params.items() if key not in held_params],
            tags=[RunTag(key, value) for key, value in tags.items()],
        )
        self._client.log_text(self._id, self._run.experiment_file.read().decode(), "experiment.yaml")


def _accepted_key(name: str) -> str:
    """MLflow refuses names such as `acc@1`. The digest keeps those that had to change apart."""
    if re.fullmatch(r"[\w-][\w. -]*(/[\w-][\w. -]*)*", name) and len(name) <= 200:
        return name
    return f"{re.sub(r'[^a-zA-Z0-9_-]', '_', name)[:190]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
