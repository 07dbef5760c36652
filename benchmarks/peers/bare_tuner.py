"""A sweep as one would write it by hand: a `Tuner` whose trials each fit a `TorchTrainer`.

It keeps no checkpoints and feeds no tracker, and prints each trial's steps and their time.
Usage: python -m benchmarks.peers.bare_tuner WORKLOAD.yaml
"""

import glob
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import raytrain
from raytrain.core.quiet import quiet_environment


def train(config: dict) -> None:
    import ray.train.torch
    import torch

    from benchmarks.peers.ddp import WithLoss
    from raytrain.models.gpt import GptModel

    experiment, world = config["experiment"], ray.train.get_context().get_world_size()
    text = b"".join(Path(file).read_bytes() for file in sorted(glob.glob(experiment.data.path)))  # noqa: PTH207
    rows = torch.tensor(list(text)).unfold(0, experiment.data.seq_len + 1, experiment.data.seq_len)
    held_out = int(len(rows) * experiment.data.val_fraction)
    model = WithLoss(GptModel(experiment.model, 256, experiment.data.seq_len))
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        torch.nn.init.normal_(weight, std=0.02)
    replicated = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"], fused=True)

    seconds = 0.0
    for step in range(1, experiment.train.max_steps + 1):
        began = time.perf_counter()
        replicated(rows[torch.randint(len(rows) - held_out, [experiment.train.global_batch_size // world])]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), experiment.train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        seconds += time.perf_counter() - began
        if step % experiment.eval.every == 0:
            with torch.no_grad():
                ray.train.report({"step": step, "loss": model(rows[-held_out:]).item(), "seconds": seconds})


def search(experiment: raytrain.Experiment, storage: str) -> list[dict]:
    import ray
    from ray import tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback
    from ray.util.placement_group import PlacementGroup

    def trial(config: dict) -> None:
        name = tune.get_context().get_trial_id()
        TorchTrainer(
            train,
            train_loop_config=config | {"experiment": experiment},
            scaling_config=ray.train.ScalingConfig(num_workers=experiment.scaling.num_workers),
            run_config=ray.train.RunConfig(name=name, storage_path=storage, callbacks=[TuneReportCallback()]),
        ).fit()

    class FreeWorkers(tune.Callback):
        """A stopped trial leaks its workers' placement group, and the next would wait for ever."""

        def on_trial_complete(self, **_: object) -> None:
            for name, group in ray.util.placement_group_table().items():
                if group["state"] == "CREATED" and "CPU" in group["bundles"][0]:
                    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))

    asha = experiment.sweep.scheduler
    scheduler = tune.schedulers.ASHAScheduler(
        "step", max_t=experiment.train.max_steps, grace_period=asha.grace_period, reduction_factor=asha.reduction_factor
    )
    results = tune.Tuner(
        tune.with_resources(trial, {"memory": 2**20}),  # a CPU would be missed by the workers
        param_space={"lr": tune.grid_search(experiment.sweep.parameters["optimizer.lr"]["grid"])},
        tune_config=tune.TuneConfig(metric="loss", mode="min", scheduler=scheduler, max_concurrent_trials=1),
        run_config=tune.RunConfig(storage_path=storage, callbacks=[FreeWorkers()], verbose=0),
    ).fit()
    return [{name: result.metrics[name] for name in ("step", "seconds")} for result in results]


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.environ.update(quiet_environment(cluster_home=Path(scratch, "home")))
        os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.1"  # or each report would wait 2 s
        import ray

        ray.init(address="local", include_dashboard=False, log_to_driver=False, _temp_dir=scratch)
        trials = search(raytrain.load(*sys.argv[1:]), scratch)
        ray.shutdown(wait_for_processes=True)
    print(json.dumps(trials))


if __name__ == "__main__":
    main()
