"""The settings that users combine, each value with the overrides that stand for it."""

import json
from pathlib import Path

from tests.support.chats import PAIRS
from tests.support.experiments import HF_LLAMA, experiment, own, own_model
from tests.support.user_models import MLP_PLAN

_SIZES = {"layers": 4, "heads": 4, "hidden": 32, "vocab_size": 260, "max_seq_len": 96}
_CHAT = {"type": "chat", "path": "chats.jsonl", "seq_len": 96, "val_fraction": 0.2}
SECTIONS = {
    "model": {
        "gpt": {"type": "gpt", **_SIZES},
        "llama": {"type": "llama", "kv_heads": 2, **_SIZES},
        "hf": {"type": "hf", "config": HF_LLAMA | {"vocab_size": 260}},
        "own": own_model("Positioned"),
    },
    "data": {
        "text": {"path": "corpus.txt", "seq_len": 17},
        "chat": _CHAT,
        "packed": _CHAT | {"packing": True},
        "lengths": {"type": "synthetic", "vocab_size": 101, "seq_len": 17, "min_seq_len": 9},
        "own": {"type": own("uneven_rows")},
    },
    # A large epsilon keeps Adam from blowing up the rounding of a gradient near zero.
    "optimizer": {
        "sgd": {"type": "sgd", "lr": 0.2, "momentum": 0.5, "weight_decay": 0.0},
        "adamw": {"type": "adamw", "lr": 0.01, "eps": 1e-3, "weight_decay": 0.0},
        "muon": {"type": "muon", "lr": 0.01, "eps": 1e-3, "weight_decay": 0.0},
        "own": {"type": "torch.optim:Adamax", "args": {"lr": 0.01, "eps": 1e-3}},
    },
}
OVERRIDES = {
    "copies": {"one": [], "ddp": ["parallel.data=2"], "sharded": ["parallel.data=2", "parallel.shard=true"]},
    "tensor": {
        "none": [],
        "tensor": ["parallel.tensor=2"],
        "sequence": ["parallel.tensor=2", "parallel.sequence=true"],
    },
    "pipeline": {
        "none": [],
        **{
            schedule: ["parallel.pipeline=2", f"parallel.schedule={schedule}"]
            for schedule in ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv")
        },
    },
    "precision": {name: [f"performance.precision={name}"] for name in ("fp32", "bf16", "fp16")},
    "compile": {"eager": [], "compiled": ["performance.compile=true"]},
    "recompute": {mode: [f"performance.activation_checkpointing={mode}"] for mode in ("none", "selective", "full")},
    "offload": {"no": [], "offload": ["performance.offload=true"]},
    "lora": {"no": [], "lora": ["model.lora.rank=2"]},
}
FACTORS = {name: list(values) for name, values in (SECTIONS | OVERRIDES).items()}
FACTORS |= {"resume": ["no", "resume"], "export": ["no", "export"]}


def experiment_of(case, *more):
    """Settings that the case leaves out have their first value."""
    case = {name: values[0] for name, values in FACTORS.items()} | case
    Path("corpus.txt").write_text("".join(f"{number} is {number % 7} in sevens. " for number in range(100)))
    rows = [{"prompt": f"{number} {prompt}", "completion": answer} for number in range(15) for prompt, answer in PAIRS]
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sections = {name: values[case[name]] for name, values in SECTIONS.items()}
    if case["model"] == "own" and case["tensor"] != "none":
        sections["parallel"] = {"tensor_plan": MLP_PLAN}
    overrides = [override for name, values in OVERRIDES.items() for override in values[case[name]]]
    return experiment("train.max_steps=4", *overrides, *more, **sections)
