"""A user's own `Tuner` over experiment.yaml, on the cluster at RAY_ADDRESS."""

import json
from pathlib import Path

import ray
from ray import tune

import raytrain
from tests.support.command import wait_until

if __name__ == "__main__":
    results = tune.Tuner(
        raytrain.trainable(raytrain.load("experiment.yaml")),
        param_space={"optimizer.lr": tune.grid_search([0.05, 1e-4])},
        tune_config=tune.TuneConfig(
            metric="val/loss",
            mode="min",
            max_concurrent_trials=1,
            scheduler=tune.schedulers.ASHAScheduler("step", grace_period=10),
        ),
        run_config=tune.RunConfig(storage_path=str(Path("tune").absolute())),
    ).fit()
    free = wait_until(lambda: ray.available_resources().get("CPU"))
    steps = [result.metrics["step"] for result in results]
    print(json.dumps({"steps": steps, "best": results.get_best_result().config, "free": free}))
