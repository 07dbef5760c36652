"""TRL's `DPOTrainer` or `GRPOTrainer`, on the same model and batches. It prints samples a second and peak bytes.

MODE is `defaults`, or `no-checkpointing`, which turns off the gradient checkpointing that it has by default.
"""

import json
import tempfile
from pathlib import Path

import datasets

from benchmarks.peers.common import Setup
from benchmarks.peers.trl_timing import samples_per_s, shared_settings
from benchmarks.workloads.rewards import brevity
from raytrain.core.hub import import_extra
from raytrain.tensors import devices


def main() -> None:
    trl, setup = import_extra("trl", "This benchmark"), Setup.from_command_line()
    model, data, loss = setup.experiment.model, setup.experiment.data, setup.experiment.loss
    rows = datasets.Dataset.from_list([json.loads(line) for line in Path(data.path).read_text().splitlines()])
    with tempfile.TemporaryDirectory() as folder:
        settings = shared_settings(setup, folder)
        if loss.type == "dpo":
            trainer = trl.DPOTrainer(model.pretrained, args=trl.DPOConfig(**settings), train_dataset=rows)
        else:
            settings["per_device_train_batch_size"] *= loss.num_generations
            settings |= {"num_generations": loss.num_generations, "max_completion_length": loss.max_new_tokens}
            arguments = trl.GRPOConfig(**settings, shuffle_dataset=False)
            trainer = trl.GRPOTrainer(model.pretrained, brevity, args=arguments, train_dataset=rows)
        print(json.dumps([samples_per_s(trainer, setup), devices.peak_memory_bytes(setup.device)]))


if __name__ == "__main__":
    main()
