"""TRL's `SFTTrainer` with peft, on the same model, adapters and batches. It prints the samples a second.

MODE is `defaults`, or `no-checkpointing`, which turns off the gradient checkpointing that it has by default.
"""

import json
import os
import tempfile
from pathlib import Path

import datasets

from benchmarks.peers.common import Setup
from benchmarks.peers.trl_timing import samples_per_s, shared_settings
from raytrain.core.hub import import_extra


def main() -> None:
    peft, trl = (import_extra(name, "This benchmark") for name in ("peft", "trl"))  # without kernels from the hub
    setup = Setup.from_command_line()
    model, data = setup.experiment.model, setup.experiment.data
    with tempfile.TemporaryDirectory() as folder:
        chats = [json.loads(line)["messages"] for line in Path(data.path).read_text().splitlines()]
        rows = datasets.Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
        arguments = trl.SFTConfig(**shared_settings(setup, folder), max_length=data.seq_len)
        adapters = peft.LoraConfig(r=model.lora.rank, lora_alpha=2 * model.lora.rank, target_modules="all-linear")
        rate = samples_per_s(
            trl.SFTTrainer(model.pretrained, arguments, train_dataset=rows, peft_config=adapters), setup
        )
    if int(os.environ.get("RANK", 0)) == 0:
        print(rate)


if __name__ == "__main__":
    main()
