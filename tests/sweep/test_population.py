"""Population-based training, and conditional spaces."""

import json
from pathlib import Path

import pytest
from mlflow import MlflowClient

import raytrain
from raytrain.config.sweep.variants import space_of, varied
from tests.support.command import submit, submitting
from tests.support.experiments import experiment, regression

PBT = {
    "num_samples": 4,
    "scheduler": {"type": "pbt", "perturbation_interval": 4, "quantile_fraction": 0.5},
    "parameters": {"optimizer.lr": {"loguniform": [1e-4, 5e-2]}, "optimizer.momentum": {"choice": [0.0, 0.5]}},
}


def population(*overrides, **sweep):
    return regression("train.max_steps=12", "eval.every=2", "tracking.mlflow={}", *overrides, sweep=PBT | sweep)


def test_a_key_is_left_out_where_its_section_is_off_or_lacks_it():
    parameters = {"model.lora": {"grid": [None, {}]}, "model.lora.rank": {"grid": [2, 4]}}
    parameters |= {
        "optimizer": {"grid": [{"type": "adamw"}, {"type": "sgd"}]},
        "optimizer.momentum": {"grid": [0.1, 0.2]},
    }
    space = space_of(task := experiment(sweep={"parameters": parameters}))
    trials = [varied(task, space.values_at(cell)) for cell in space.cells()]
    found = [(one.model.lora and one.model.lora.rank, getattr(one.optimizer, "momentum", None)) for one in trials]
    assert found == [(rank, momentum) for rank in (None, 2, 4) for momentum in (None, 0.1, 0.2)]
    assert space.cell_count == 9


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"scheduler": {"type": "pbt", "perturbation_interval": 3}}, "multiple of eval.every"),
        ({"scheduler": {"type": "pbt", "perturbation_interval": 12}}, "before their first comparison"),
        ({"num_samples": 1}, "two trials or more"),
        ({"parameters": {"seed": {"choice": [1, 2]}}}, "none can be perturbed"),
    ],
)
def test_a_population_that_cannot_evolve_is_refused(changes, fault):
    with pytest.raises(raytrain.ExperimentError, match=fault):
        population(**changes)


@pytest.mark.long
@pytest.mark.ray
@pytest.mark.timeout(900)
def test_a_population_outlives_its_driver_and_its_winner_can_be_replayed():
    task = population("scaling.num_workers=1", max_concurrent_trials=2)
    Path("pbt.yaml").write_text(json.dumps(task.public()))
    with submitting("pbt.yaml") as driver:
        driver.wait_for("goes on from trial")
        driver.wait_for("step 6/12")
    result = submit("pbt.yaml")
    assert [trial["step"] for trial in result["trials"]] == [12] * 4

    client, moves = MlflowClient(f"sqlite:///{Path.cwd()}/runs/mlflow.db"), []
    for trial in result["trials"]:
        own = json.loads(Path(trial["path"], "run.json").read_text())["trial"]
        if lineage := own.get("lineage"):
            assert client.get_run(trial["mlflow_run_id"]).data.tags["raytrain.parent_trial"] == str(
                lineage[-1]["trial"]
            )
            replayed = raytrain.submit(
                raytrain.load(f"{trial['path']}/experiment.yaml", "name=again"), debug=True, quiet=True
            )
            assert replayed.metrics["val/loss"] == pytest.approx(trial["value"], rel=1e-6)
            assert replayed.metrics["train/lr"] == pytest.approx(trial["parameters"]["optimizer.lr"])
            moves += [one["step"] for one in lineage]
    assert moves.count(8) == 2
    best = raytrain.submit(raytrain.load(f"{result['path']}/best.yaml"), debug=True, quiet=True)
    assert best.metrics["val/loss"] == pytest.approx(result["best"]["value"], rel=1e-6)
