"""`export --register`, against a real MLflow and against what its client for Unity Catalog checks."""

import os
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.models import Model
from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore

from raytrain.core.errors import InputError
from raytrain.runs.catalog import create_run
from raytrain.runs.trackers.mlflow import default_tracking_uri
from raytrain.runs.trackers.mlflow_registry import Registry
from tests.support.experiments import experiment, regression
from tests.support.recording import record

LIMITS = ("MLFLOW_HTTP_REQUEST_TIMEOUT", "MLFLOW_HTTP_REQUEST_MAX_RETRIES")


def finished(task):
    record(task, run := create_run(task, {}), {1: {"train/loss": 1.0}})
    return run


def test_a_version_has_a_signature_and_its_upload_is_waited_for(monkeypatch):
    def noting_limits(client, *given):
        limits.append([os.environ[name] for name in LIMITS])
        upload(client, *given)

    run, limits, upload = finished(experiment(tracking={})), [], MlflowClient.log_artifact
    monkeypatch.setattr(MlflowClient, "log_artifact", noting_limits)
    (weights := Path("model.safetensors")).write_text("weights")
    assert Registry(run, "bot").register(Path(), [weights.name], 1, lambda _folder: False) == "models:/bot/1"
    assert [os.environ[name] for name in LIMITS] == ["10", "0"]
    monkeypatch.setenv(LIMITS[0], "77")
    assert Registry(run, "bot").register(Path(), [weights.name], 1, lambda _folder: False) == "models:/bot/2"
    assert limits == [["1800", "5"]] * 2 + [["77", "5"]] * 2  # the weights and the signature

    source = MlflowClient(default_tracking_uri(run.storage)).get_model_version("bot", "2").source
    UcModelRegistryStore._validate_model_signature(None, folder := source.removeprefix("file://"))
    signature = Model.load(folder).signature
    assert (signature.inputs.input_names(), signature.outputs.input_names()) == (["input_ids"], ["logits"])


def test_what_unity_catalog_would_refuse_is_refused_before_the_export(monkeypatch):
    built_in, own = finished(experiment(tracking={"mlflow": False})), finished(regression(tracking={"mlflow": False}))
    for run in (built_in, own):
        run.write_experiment(experiment(tracking={}).public())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    with pytest.raises(InputError, match=r"Give CATALOG\.SCHEMA\.NAME"):
        Registry(built_in, "bot")
    with pytest.raises(InputError, match="needs a model's signature"):
        Registry(own, "main.models.bot")
    Registry(built_in, "main.models.bot")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks")  # the workspace's own registry
    Registry(own, "bot")
