"""The plain loop in a bare `TorchTrainer`. Prints the clock's time at the end of the first step."""

import os
import sys
import tempfile
import time
from pathlib import Path

from raytrain.core.quiet import quiet_environment


def first_step(arguments: list[str]) -> float:
    import ray.train.torch

    import raytrain
    from benchmarks.peers.common import Setup
    from benchmarks.peers.ddp import steps

    next(steps(Setup(raytrain.load(*arguments), "eager", ray.train.torch.get_device()))).item()
    return time.time()


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.environ.update(quiet_environment(cluster_home=Path(scratch, "home")))
        import ray
        import torch
        from ray.train.torch import TorchTrainer

        ray.init(address="local", include_dashboard=False, log_to_driver=False, _temp_dir=scratch)
        arguments = sys.argv[1:]
        result = TorchTrainer(
            lambda: first_step(arguments),
            scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=torch.cuda.is_available()),
            run_config=ray.train.RunConfig(storage_path=scratch),
        ).fit()
        ray.shutdown(wait_for_processes=True)
    print(result.return_value)


if __name__ == "__main__":
    main()
