"""What TRL's trainers share: their settings, and the timing of their steps."""

import time
from typing import Any

import transformers

from benchmarks.peers.common import Setup


def shared_settings(setup: Setup, folder: str) -> dict[str, Any]:
    train, on_cpu = setup.experiment.train, setup.device.type == "cpu"
    return {
        "output_dir": folder,
        "max_steps": train.max_steps,
        "per_device_train_batch_size": train.global_batch_size // setup.workers,
        "train_sampling_strategy": "sequential",
        "learning_rate": setup.experiment.optimizer.lr,
        "bf16": setup.experiment.performance.precision == "bf16",
        "gradient_checkpointing": setup.mode == "defaults",
        "use_cpu": on_cpu,
        "ddp_backend": "gloo" if on_cpu and setup.workers > 1 else None,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def samples_per_s(trainer: transformers.Trainer, setup: Setup) -> float:
    ends: list[float] = []

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_) -> None:
            ends.append(time.perf_counter())

    assert trainer.args.world_size == setup.workers
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Timing())
    trainer.train()
    timed = ends[setup.warm_up_steps - 1 :]
    return (len(timed) - 1) * setup.experiment.train.global_batch_size / (timed[-1] - timed[0])
