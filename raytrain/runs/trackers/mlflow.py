"""MLflow: one MLflow run for each run folder, over all its restarts."""

import hashlib
import json
import logging
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from filelock import FileLock

from raytrain.config.schema.running import Mlflow
from raytrain.core.errors import InputError
from raytrain.core.events import CONFUSION_MATRIX, GENERATIONS
from raytrain.core.quiet import environment, quiet_environment
from raytrain.core.secrets import redact
from raytrain.core.text import first_line
from raytrain.runs.documents import read_document
from raytrain.runs.folder import RunFolder, Status
from raytrain.runs.heartbeat import locked
from raytrain.runs.record import Line
from raytrain.runs.trackers.base import LOCAL_WAIT_S, SERVER_WAIT_S, settings_of
from raytrain.runs.trackers.figures import confusion_figure
from raytrain.runs.trackers.mlflow_datasets import dataset_inputs
from raytrain.runs.trackers.mlflow_servers import IMPATIENCE, patiently
from raytrain.storage.location import Location

_SQLITE = "sqlite:///"
_STATUS = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED", "invalid": "FAILED"}
_ID_TAG = "raytrain.id"
_NO_ARTIFACTS = "MLflow's artifact store cannot be written to, and the metrics go on: "
_LONGEST_VALUE = 6000
_METRICS_PER_CALL = 1000
_SETTINGS = IMPATIENCE | {
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


def tracking_uri(stated: str | None, storage: Location) -> str:
    return stated or os.environ.get("MLFLOW_TRACKING_URI") or default_tracking_uri(storage)


def default_tracking_uri(storage: Location) -> str:
    """SQLite needs a local file, so with a URI as storage it lies in the current folder."""
    return _SQLITE + _quoted((storage.local or Path()).absolute() / "mlflow.db")


def _quoted(path: Path) -> str:
    return re.sub(r"[%?]", lambda special: quote(special[0]), str(path))


def database_file(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])).absolute() if uri.startswith(_SQLITE) else None


def artifact_folder(database: Path) -> Path:
    return database.parent / "mlflow-artifacts"


def creation_lock(uri: str) -> AbstractContextManager[object]:
    """Processes that create one database at the same time crash."""
    if (database := database_file(uri)) is None:
        return nullcontext()
    database.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(database.with_name(f".{database.name}.lock"))


def mlflow_environment() -> dict[str, str]:
    """This process's environment, with raytrain's defaults for MLflow and without MLflow's outside calls."""
    return _SETTINGS | dict(os.environ) | quiet_environment()


def check_reachable(uri: str) -> None:
    """With a real query: a server answers /health even to a host name that it refuses."""
    with environment(mlflow_environment()):
        from mlflow import MlflowClient

        try:
            MlflowClient(uri).search_experiments(max_results=1)
        except Exception as error:  # MLflow and its databases' drivers have many kinds
            hint = "Check tracking.mlflow.tracking_uri. Credentials go by remote.env."
            if "403" in str(error):
                hint = "Name that host in the server's --allowed-hosts, and check your credentials."
            raise InputError(f"MLflow at {uri} fails: {first_line(error)} {hint}") from None


class MlflowTracker:
    name = "MLflow"

    def __init__(self, config: Mlflow, run: RunFolder, *, patient: bool = False) -> None:
        self._run, self._uploading = run, patiently if patient else nullcontext
        self._uri = tracking_uri(config.tracking_uri, run.storage)
        self._database = database_file(self._uri)
        self.end_wait_s = LOCAL_WAIT_S if self._database else SERVER_WAIT_S
        if self._database and not self._uri.startswith(f"{_SQLITE}/"):  # planning changes the current folder
            self._uri = _SQLITE + _quoted(Path.cwd()) + "/" + self._uri.removeprefix(_SQLITE)
        self._experiment_name = config.experiment_name or run.name
        self._client: Any = None
        self._id = ""
        self._warn: Callable[[str], None] = lambda _text: None
        self._has_file = False
        self._last_step: dict[str, int] = {}
        self._steps: dict[str, set[int]] = {}

    def load(self) -> None:
        os.environ.update(mlflow_environment())
        import mlflow.tracking  # noqa: F401

        logging.getLogger("alembic").setLevel(logging.WARNING)

    def connect(self) -> tuple[Any, Any]:
        """A client, and the run's counterpart."""
        from mlflow import MlflowClient

        with creation_lock(self._uri):
            self._client = MlflowClient(self._uri)
            return self._client, self._counterpart(self._run)

    def open(self, warn: Callable[[str], None]) -> str:
        self._warn = warn
        _, held = self.connect()
        self._has_file &= self._id == held.info.run_id
        self._id = held.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        self._last_step, self._steps = {point.key: point.step for point in held.data.to_proto().metrics}, {}
        self._describe(held.data.params)
        if not held.inputs or not held.inputs.dataset_inputs:
            with suppress(Exception):  # an old server has no inputs, and the params name the data too
                self._client.log_inputs(self._id, dataset_inputs(self._run))
        try:
            self._attach_file()
        except Exception as error:  # artifacts may lie in a store of their own, and the metrics must not wait for it
            warn(_NO_ARTIFACTS + first_line(error))
        return self._id

    def log(self, lines: Sequence[Line]) -> int:
        from mlflow.entities import Metric

        timestamp = int(time.time() * 1000)
        values = {(_accepted_key(name), line["step"]): line[name] for line in lines for name in line if name != "step"}
        points = [
            Metric(key, math.nan if value is None else value, timestamp, step)
            for (key, step), value in values.items()
            if not self._holds(key, step)
        ]
        for start in range(0, len(points), _METRICS_PER_CALL):
            self._client.log_batch(self._id, metrics=points[start : start + _METRICS_PER_CALL])
        for point in points:
            self._last_step[point.key] = max(point.step, self._last_step.get(point.key, 0))
            self._steps.get(point.key, set()).add(point.step)
        self._log_tables({line["step"] for line in lines if "val/loss" in line})
        return len(points)

    def _log_tables(self, steps: set[int]) -> None:
        files = [self._run.table_file(name, step) for name in (GENERATIONS, CONFUSION_MATRIX) for step in sorted(steps)]
        if not (files := list(filter(Location.exists, files))):
            return
        try:
            held = {
                Path(artifact.path).stem for artifact in self._client.list_artifacts(self._id, self._run.tables.name)
            }
            for file in (file for file in files if Path(file.name).stem not in held):
                table, place = read_document(file), f"{self._run.tables.name}/{Path(file.name).stem}"
                if file.name.startswith(CONFUSION_MATRIX):
                    self._client.log_figure(self._id, confusion_figure(table["columns"], table["data"]), f"{place}.png")
                else:
                    columns = dict(zip(table["columns"], map(list, zip(*table["data"], strict=True)), strict=True))
                    self._client.log_table(self._id, columns, f"{place}.json")
        except Exception as error:
            self._warn(_NO_ARTIFACTS + first_line(error))

    def finish(self, status: Status, at: float | None = None) -> None:
        self._client.set_terminated(self._id, _STATUS[status], int((at or time.time()) * 1000))
        self._attach_file()
        if self._run.sweep:
            self._client.set_tag(self._id, "raytrain.reason", _as_text(self._run.reason() or "It took the last step."))
        for file in [*filter(Location.exists, [self._run.best_file]), *self._run.plots.children()]:
            self._upload(file)
        for file in self._run.profiles.children():
            self._upload(file, self._run.profiles.name)

    def _upload(self, file: Location, into: str | None = None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            with file.open_reader() as source, Path(folder, file.name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
            with self._uploading():
                self._client.log_artifact(self._id, Path(folder, file.name), into)

    def _holds(self, key: str, step: int) -> bool:
        """A metric's history is fetched only for steps that are taken again: it may be long."""
        last = self._last_step.get(key, -1)
        if step < last and key not in self._steps:
            self._steps[key] = {point.step for point in self._client.get_metric_history(self._id, key)}
        return step == last or step in self._steps.get(key, ())

    def _attach_file(self) -> None:
        if not self._has_file:
            self._client.log_text(self._id, self._run.experiment_text(), "experiment.yaml")
            self._has_file = True

    def _counterpart(self, run: RunFolder) -> Any:
        from mlflow.entities import ViewType

        held = self._known_run(run)
        if not held or held.info.lifecycle_stage != "active":
            # An earlier request may have created it, and its answer have been lost.
            with locked(run.location) if run.is_sweep() else nullcontext():  # its trials must not each create a parent
                held = self._tagged_run(run, [self._experiment_id()], ViewType.ACTIVE_ONLY) or self._new_run(run)
            if run == self._run:  # a sweep's files have another writer than its trial's
                run.update(mlflow_run_id=held.info.run_id)
        return held

    def _known_run(self, run: RunFolder) -> Any:
        from mlflow.exceptions import MlflowException

        known = run.info().get("mlflow_run_id")
        try:
            return self._client.get_run(known) if known else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None  # it was tracked somewhere else

    def _tagged_run(self, run: RunFolder, experiments: list[str], view: int) -> Any:
        condition = f"tags.`{_ID_TAG}` = '{quote(run.info()['id'])}'"
        return next(iter(self._client.search_runs(experiments, condition, view, max_results=1)), None)

    def _new_run(self, run: RunFolder) -> Any:
        info = run.info()
        parent = {"mlflow.parentRunId": self._counterpart(run.sweep).info.run_id} if run.sweep else {}
        began = int(datetime.fromisoformat(info["created"]).timestamp() * 1000)
        return self._client.create_run(self._experiment_id(), began, {_ID_TAG: info["id"], **parent}, str(run))

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        found = self._client.get_experiment_by_name(self._experiment_name)
        if found and found.lifecycle_stage == "active":
            return found.experiment_id
        if found:
            self._free_name_of_deleted(found.experiment_id)
        # Left to itself, a database puts artifacts in ./mlruns.
        artifacts = self._database and artifact_folder(self._database).as_uri()
        # Without the tag, MLflow's pages open on traces of language-model applications, not on training runs.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        try:
            return self._client.create_experiment(self._experiment_name, artifacts, tags)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            return self._client.get_experiment_by_name(self._experiment_name).experiment_id  # another trial was first

    def _free_name_of_deleted(self, experiment_id: str) -> None:
        """A deleted experiment keeps its name from being used again, and only an active one can be renamed."""
        self._client.restore_experiment(experiment_id)
        try:
            self._client.rename_experiment(experiment_id, f"{self._experiment_name[:400]} (deleted {experiment_id})")
        finally:
            self._client.delete_experiment(experiment_id)

    def _describe(self, held_params: dict[str, str]) -> None:
        from mlflow.entities import Param, RunTag

        info = self._run.info()
        params = {_accepted_key(key): _as_text(value) for key, value in settings_of(self._run).items()}
        tags = {f"version.{library}": version for library, version in info.get("versions", {}).items()}
        tags |= {"raytrain.run": str(self._run), "raytrain.path": redact(str(self._run.location))}
        tags |= {"mlflow.source.git.commit": info["git_commit"]} if info.get("git_commit") else {}
        tags |= self._lineage(info.get("trial", {}).get("lineage", []))
        # A param can never change, so what a resumed run does differently goes in tags.
        tags |= {f"resumed.{key}": value for key, value in params.items() if held_params.get(key, value) != value}
        self._client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in params.items() if key not in held_params],
            tags=[RunTag(key, value) for key, value in tags.items()],
        )

    def _lineage(self, donors: list[dict[str, int]]) -> dict[str, str]:
        """For a population's member: whose weights it has had."""
        if not donors or not (sweep := self._run.sweep):
            return {}
        return {
            "raytrain.lineage": _as_text(", ".join(f"trial {one['trial']} up to step {one['step']}" for one in donors)),
            "raytrain.parent_trial": str(donors[-1]["trial"]),
            "raytrain.parent_run_id": sweep.trial(donors[-1]["trial"]).info().get("mlflow_run_id") or "",
        }


def _accepted_key(name: str) -> str:
    """MLflow refuses names such as `acc@1`. The digest keeps those that had to change apart."""
    if re.fullmatch(r"[\w-][\w. -]*(/[\w-][\w. -]*)*", name) and len(name) <= 200:
        return name
    return f"{re.sub(r'[^a-zA-Z0-9_-]', '_', name)[:190]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
