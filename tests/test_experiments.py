"""The reference experiments: planned at full size, and trained with their small overlays."""

import json
import math
import runpy
from pathlib import Path

import pytest
import torch

import raytrain
from raytrain.core.usercode import working_in
from raytrain.data.prepare import prepare_data
from raytrain.models.build import build_model
from raytrain.planner.planning import make_plan
from raytrain.planner.resources import Resources
from raytrain.tensors.devices import Hardware
from tests.support.experiments import ROOT
from tests.support.ranks import outcome_of, train_on_ranks, verify_on_ranks

CLUSTER = Resources([{"CPU": 96, "GPU": 8}] * 8, private=False, hardware=lambda _: Hardware("a GPU", True, True))


def small(name, *overrides):
    files = [ROOT / "experiments" / folder / f"{name}.yaml" for folder in (".", "small")]
    return raytrain.load(*files, "tracking.mlflow=false", *overrides)


@pytest.mark.parametrize(
    ("name", "parameters", "degrees", "microbatches"),
    [
        ("gpt2-pipeline", 354_823_168, (1, 1, 2), 2),
        ("mlp-tensor-sequence", 2_147_942_400, (2, 2, 2), 8),
        ("gpt3-overfit", 2_651_553_280, (16, 4, 1), 1),
    ],
)
def test_the_full_size_can_be_planned(name, parameters, degrees, microbatches):
    experiment = raytrain.load(ROOT / "experiments" / f"{name}.yaml")
    with working_in(experiment.working_dir):
        plan = make_plan(experiment, prepare_data(experiment), CLUSTER)
    assert (plan.parameters, plan.microbatches) == (parameters, microbatches)
    assert (plan.degrees.data, plan.degrees.tensor, plan.degrees.pipeline) == degrees


@pytest.mark.long
def test_gpt2_pipeline():
    outcome = train_on_ranks(small("gpt2-pipeline"))
    tokens, positions, norm, block = 500 * 64, 1024 * 64, 2 * 64, 12 * 64**2 + 13 * 64
    assert outcome.plan.parameters == tokens + positions + 4 * block + norm
    first, last = (stage.parameters for stage in outcome.plan.pipeline.stages)
    blocks, rest = divmod(first - tokens - positions, block)
    assert (rest, last) == (0, (4 - blocks) * block + norm + tokens)  # the head is tied to the embedding
    assert outcome.series("train/loss") == pytest.approx([math.log(500)] * 10, rel=0.02)  # its tokens are random
    assert verify_on_ranks(small("gpt2-pipeline")).matches
    assert outcome.run.result().mean_step_time_s == pytest.approx(sum(outcome.series("perf/step_time_s")[1:]) / 9)


@pytest.mark.long
def test_mlp_tensor_sequence():
    assert verify_on_ranks(small("mlp-tensor-sequence")).matches
    losses = train_on_ranks(small("mlp-tensor-sequence")).series("train/loss")
    assert losses[-1] < losses[0] / 2


def test_gpt3_overfit():
    outcome = train_on_ranks(small("gpt3-overfit"))
    rates = outcome.series("train/lr")
    assert (rates[0], max(rates)) == (pytest.approx(1e-7), pytest.approx(1e-2, rel=0.06))
    assert outcome.series("train/loss")[-1] < 0.01


def test_llama2_is_composed_of_a_recipe_a_size_and_overrides():
    def parameters(*more):
        task = raytrain.load(ROOT / "experiments/llama2.yaml", *more)
        return sum(weight.numel() for weight in build_model(task, task.data.vocab_size).module.parameters())

    assert parameters() == 6_738_415_616
    assert parameters(ROOT / "experiments/llama2/13b.yaml") == 13_015_864_320
    assert parameters(ROOT / "experiments/llama2/70b.yaml") == 68_976_648_192
    assert parameters("model.hidden=2048", "model.ffn_hidden=5504") < 2e9
    losses = train_on_ranks(small("llama2")).series("train/loss")
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.long
@pytest.mark.parametrize("layout", ["data", "pipeline"])
def test_the_classifier_reads_digits(layout):
    task = raytrain.load(ROOT / "experiments/classifier.yaml", f"parallel.{layout}=2", "tracking.mlflow=false")
    assert train_on_ranks(task).series("val/accuracy")[-1] > 0.95


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "mode",
    [
        "{dynamic_shapes: auto}",
        "{dynamic_shapes: sequence}",
        "{dynamic_shapes: all}",
        "{dynamic_shapes: none, length_buckets: 64}",
    ],
)
def test_ddp_compile_varlen(mode):
    eager = train_on_ranks(small("ddp-compile-varlen", "performance={compile: false, precision: fp32}"))
    compiled = train_on_ranks(small("ddp-compile-varlen", f"performance={mode}", "performance.precision=fp32"))
    assert compiled.series("perf/recompiles")[-1] <= 1
    assert compiled.series("train/grad_norm") == pytest.approx(eager.series("train/grad_norm"), rel=1e-5)
    torch.testing.assert_close(compiled.weights(), eager.weights())


QWEN3_8B = {"model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936}
QWEN2_72B = {"model_type": "qwen2", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 29568}
QWEN2_72B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 152064}


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "config", "gpu", "billions"),
    [
        ("moe-30b", None, "H100", 30.1),
        ("context-128k", None, "H100", 8.0),
        ("finetune-70b", QWEN2_72B, "H100", 72.7),
        ("qlora-8b", QWEN3_8B, "RTX 4090", 8.2),
    ],
)
def test_the_large_models_fit_their_gpus(name, config, gpu, billions):
    """A pretrained one is planned from its config.json, for samples of full length."""
    overrides = ["train.epochs=null", "train.max_tokens=null", "train.max_steps=10", "data.path=/elsewhere"]
    if config:
        Path("base").mkdir()
        Path("base/config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
        overrides += ["model.pretrained=./base"]
    found = raytrain.plan(raytrain.load(ROOT / "experiments" / f"{name}.yaml", *overrides), gpu=gpu, quiet=True)
    assert found["fits"] and round(found["parameters"] / 1e9, 1) == billions
    assert found["loading_bytes"] < 8e9 and found["host_memory_bytes"] < 32e9
    if name == "qlora-8b":
        assert (
            found["memory_bytes"][0]["weights"] < 7e9 and found["checkpoint_bytes"] == 12 * found["trained_parameters"]
        )


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["finetune-70b", "moe-30b", "context-128k", pytest.param("qlora-8b", marks=pytest.mark.hub)]
)
def test_the_large_models_overlays_learn(name, from_the_hub):
    task = small(name, "logging.every=1")
    if pretrained := getattr(task.model, "pretrained", None):
        from_the_hub(pretrained)
    losses = train_on_ranks(task).series("val/loss" if pretrained else "train/loss")
    assert losses[-1] < losses[0] - 0.01


@pytest.mark.long
@pytest.mark.hub
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "metric", "gain"),
    [
        ("dpo", "val/rewards/accuracies", 0.8),
        ("grpo", "val/reward", 0.5),
        ("distill", "val/loss", -3),
        ("embeddings", "val/accuracy", 0.4),
        ("text-classifier", "val/f1", 0.8),
        ("image-classifier", "val/f1", 0.7),
    ],
)
def test_each_task_learns_what_holds_for_unseen_rows(name, metric, gain, from_the_hub):
    overrides = ["tracking.mlflow=false", "eval.at_start=true"]
    if name == "image-classifier":
        runpy.run_path(ROOT / "experiments/digits.py")["write_images"](Path("digits"))
        overrides.append("data.path=digits")
    task = raytrain.load(ROOT / "experiments" / f"{name}.yaml", *overrides)
    for model in filter(None, (getattr(task.model, "pretrained", None), getattr(task.loss, "teacher", None))):
        from_the_hub(model)
    values = outcome_of(raytrain.submit(task, debug=True, quiet=True)).series(metric)
    assert (values[-1] - values[0]) / gain > 1
