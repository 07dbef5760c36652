"""`eval` and `generate` on a layout give what they give in one process."""

import json
from pathlib import Path

import pytest

import raytrain
from raytrain.core.events import DriverLink
from raytrain.launch import inference
from raytrain.planner.resources import this_machine
from tests.support.experiments import HF_LLAMA, HF_T5, experiment
from tests.support.hub_models import MIXTRAL, saved
from tests.support.pretrained import train_here
from tests.support.ranks import on_ranks

MODELS = {
    "gpt": lambda: {"type": "gpt", "layers": 2, "hidden": 32},
    "t5": lambda: {"type": "hf", "config": HF_T5 | {"vocab_size": 257}},
    "lora": lambda: {"type": "hf", "pretrained": saved(HF_LLAMA | {"vocab_size": 257}), "lora": {}},
    "mixture": lambda: {"type": "hf", "config": MIXTRAL | {"vocab_size": 257}},
}


def trained(model):
    rows = ({"prompt": f"Q{row}", "completion": "ab" * (row % 4 + 1)} for row in range(40))
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"type": "chat", "path": "chats.jsonl", "tokenizer": "byte", "seq_len": 70, "val_fraction": 0.25}
    train_here(experiment("train.max_steps=2", model=MODELS[model](), data=data))


def results(*layout):
    metrics = raytrain.evaluate("experiment", *layout)["metrics"]
    return metrics, "".join(raytrain.generate("experiment", "Q1", *layout, max_tokens=6, seed=1))


def _work(send, work, plan):
    work(plan, None, DriverLink(send))


def on_forked_ranks(work, model, task, data, in_process=False):
    plan, events = inference.plan_for(model, task, data, this_machine()), []
    assert plan.degrees.workers == 2
    on_ranks(2, _work, work, plan, handle=events.append)
    return events


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("model", "key"),
    [
        ("gpt", "tensor=2"),
        ("gpt", "context=2"),
        ("t5", "pipeline=2"),
        ("mixture", "expert=2"),
        ("lora", "shard=true"),
        ("lora", "pipeline=2"),
    ],
)
def test_a_layout_gives_what_one_process_does(model, key, monkeypatch):
    trained(model)
    monkeypatch.setattr(inference, "_launch", on_forked_ranks)
    (metrics, text), (expected, written) = results(f"parallel.{key}", "scaling.num_workers=2"), results()
    assert metrics == pytest.approx(expected, rel=1e-5)
    assert text == written


@pytest.mark.ray
@pytest.mark.long
def test_on_ray():
    trained("lora")
    (metrics, text), (expected, written) = results("parallel.pipeline=2"), results()
    assert metrics == pytest.approx(expected, rel=1e-5)
    assert text == written
