import math
import socket

import pytest
from mlflow import MlflowClient

from raytrain.core.events import Metrics, Started
from raytrain.runs.catalog import create_run
from raytrain.runs.recorder import recording
from raytrain.runs.trackers.mlflow import default_tracking_uri
from tests.support.experiments import experiment
from tests.support.ranks import plan_of


def record(task, run, lines, *, start=0, error=None):
    warnings = []
    with recording(plan_of(task), run, warnings.append) as recorder:
        recorder.handle(Started(start))
        for step, values in lines.items():
            recorder.handle(Metrics(step, values))
        if error:
            raise error
    return warnings


def test_one_mlflow_run_mirrors_all_attempts(tmp_path):
    task = experiment("storage=my 100% runs", f"tracking.mlflow.experiment_name={'n' * 20}", tracking={})
    run = create_run(task, {})

    def tracked():
        client = MlflowClient(default_tracking_uri(run.storage))
        return client, client.get_run(run.info()["mlflow_run_id"])

    with pytest.raises(ValueError, match="boom"):
        record(task, run, {1: {"train/loss": 3.0}, 2: {"train/loss": 2.0}}, error=ValueError("boom"))
    assert tracked()[1].info.status == "FAILED"
    with pytest.raises(KeyboardInterrupt):
        record(task, run, {}, start=1, error=KeyboardInterrupt())
    assert tracked()[1].info.status == "KILLED"

    callback = {"type": "builtins:dict", "args": {"long": "x" * 10_000}}
    resumed = experiment("storage=my 100% runs", "parallel.pipeline=2", tracking={}, callbacks=[callback])
    odd = {"acc@1": 0.1, "acc#1": 0.2, "nan": math.nan, "inf": math.inf}
    assert record(resumed, run, {2: {"train/loss": 2.0}, 3: {"train/loss": 1.0, **odd}}, start=1) == []

    client, held = tracked()
    assert len(client.search_runs([held.info.experiment_id])) == 1
    assert (held.info.status, held.info.run_name) == ("FINISHED", "experiment/1")
    assert [(m.step, m.value) for m in client.get_metric_history(held.info.run_id, "train/loss")] == [
        (1, 3),
        (2, 2),
        (3, 1),
    ]
    assert sorted(value for name, value in held.data.metrics.items() if name.startswith("acc")) == [0.1, 0.2]
    assert (held.data.params["optimizer.lr"], held.data.params["parallel.micro_batch_size"]) == ("0.2", "8")
    assert held.data.tags["resumed.parallel.pipeline"] == "2"
    assert [artifact.path for artifact in client.list_artifacts(held.info.run_id)] == ["experiment.yaml"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["experiment.yaml", "my 100% runs"]


def test_a_server_that_is_down_costs_a_warning_and_no_secret():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:dummy-secret@127.0.0.1:{closed.getsockname()[1]}"
        task = experiment(tracking={"mlflow": {"tracking_uri": uri}})
        run = create_run(task, {})
        warnings = record(task, run, {1: {"train/loss": 1.0}})
    assert "training goes on" in warnings[0]
    assert "dummy-secret" not in str(warnings)
    assert run.result().status == "finished"
