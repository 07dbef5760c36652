"""An exported model as a version in MLflow's registry."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from raytrain.config.loader import load_tracking
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.text import first_line
from raytrain.runs.documents import read_document
from raytrain.runs.folder import RunFolder
from raytrain.runs.trackers.mlflow import MlflowTracker, tracking_uri
from raytrain.runs.trackers.mlflow_servers import is_databricks, patiently

_TOKENS, _MASK = {"input_ids": ("int64", 2)}, {"attention_mask": ("int64", 2)}
_SIGNATURES = {
    "causal": (_TOKENS, 3),
    "seq2seq": (_TOKENS | _MASK | {"decoder_input_ids": ("int64", 2)}, 3),
    "sequence_classification": (_TOKENS | _MASK, 2),
    "token_classification": (_TOKENS | _MASK, 3),
    "embedding": (_TOKENS | _MASK, 3),
    "image_classification": ({"pixel_values": ("float32", 4)}, 2),
}
"""For a model that is no pyfunc, by task: the type and the axes of each input, and the axes of the logits."""


class Registry:
    """Made before the export, so that what is amiss shows at once."""

    def __init__(self, run: RunFolder, name: str) -> None:
        if not name.strip() or set(name) & set("/:"):
            raise InputError("A registered model needs a name, without `/` or `:`.")
        tracking = load_tracking(run.experiment_text(), str(run.experiment_file), [])
        if not tracking.mlflow:
            raise InputError(f"{run} has no MLflow run to register a model from. Export it without --register.")
        self._run, self._name, self._tracker = run, name, MlflowTracker(tracking.mlflow, run)
        self._task = read_document(run.model_file, is_chat=bool).get("task")
        self._in_catalog = _is_unity_catalog(tracking_uri(tracking.mlflow.tracking_uri, run.storage))
        if self._in_catalog and (name.count(".") != 2 or not all(name.split("."))):
            raise InputError("--register: Unity Catalog names a model in three parts. Give CATALOG.SCHEMA.NAME.")
        if self._in_catalog and self._task not in _SIGNATURES:
            raise InputError(
                "--register: Unity Catalog needs a model's signature, and that of your own model is unknown. "
                "Export it without --register, and log it with mlflow.pytorch.log_model."
            )

    def register(self, folder: Path, names: Sequence[str], step: int, write_pyfunc: Callable[[Path], bool]) -> str:
        """Upload those files of the folder to the run's artifacts, and give the new version's URI."""
        try:
            self._tracker.load()
            client, held = self._tracker.connect()  # a server that is down is not waited for
            with tempfile.TemporaryDirectory() as scratch, patiently():
                pyfunc = Path(scratch, "pyfunc")
                if not write_pyfunc(pyfunc) and self._task in _SIGNATURES:
                    pyfunc.mkdir()
                    (pyfunc / "MLmodel").write_text(_model_metadata(self._task, held.info.run_id))
                files = {name: folder / name for name in names}
                files |= {file.relative_to(pyfunc).as_posix(): file for file in pyfunc.rglob("*") if file.is_file()}
                return self._new_version(client, held.info, files, step)
        except Exception as error:
            raise RaytrainError(f"The export is whole, but MLflow has not registered it: {first_line(error)}") from None

    def _new_version(self, client: Any, held: Any, files: dict[str, Path], step: int) -> str:
        from mlflow.exceptions import MlflowException

        try:
            client.create_registered_model(self._name)  # before the upload, since it may not be allowed
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
                raise
        place = f"models/{self._name}-{len(client.list_artifacts(held.run_id, 'models')) + 1}"
        for name, file in files.items():
            client.log_artifact(held.run_id, file, f"{place}/{name}".rpartition("/")[0])
        prefix = "raytrain_" if self._in_catalog else "raytrain."  # its tags' names may hold no dot
        tags = {f"{prefix}run": str(self._run), f"{prefix}step": str(step)}
        version = client.create_model_version(self._name, f"{held.artifact_uri}/{place}", held.run_id, tags)
        return f"models:/{self._name}/{version.version}"


def _is_unity_catalog(tracking: str) -> bool:
    """It is MLflow's default for a Databricks workspace."""
    stated = os.environ.get("MLFLOW_REGISTRY_URI")
    return stated.partition(":")[0] in ("databricks-uc", "uc") if stated else is_databricks(tracking)


def _model_metadata(task: str, run_id: str) -> str:
    """An `MLmodel` file with a signature and no flavor."""
    import numpy as np
    from mlflow.models import Model, ModelSignature
    from mlflow.types import Schema, TensorSpec

    def schema(tensors: dict[str, tuple[str, int]]) -> Schema:
        return Schema([TensorSpec(np.dtype(kind), (-1,) * axes, name) for name, (kind, axes) in tensors.items()])

    inputs, axes = _SIGNATURES[task]
    signature = ModelSignature(schema(inputs), schema({"logits": ("float32", axes)}))
    return Model(run_id=run_id, signature=signature).to_yaml()
