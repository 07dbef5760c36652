"""Batch norm, and whatever else looks across samples, gets the whole global batch or a refusal."""

from dataclasses import replace

import pytest
import torch

import raytrain
from raytrain.core.events import WholeBatch
from tests.support import random_models, ranks
from tests.support.experiments import experiment, random_model, regression
from tests.support.parity import assert_same_result, layout
from tests.support.pretrained import train_here
from tests.support.ranks import RankError, plan_of, train_on_ranks
from tests.support.reference import assert_matches, run_reference

NORMALISED = random_model("normalised")


def loss(name):
    return {"type": random_model(name)["type"]}


@pytest.fixture
def memory_is_short(monkeypatch):
    """As if `auto` had found room for only two samples at a time."""

    def make_plan(*arguments, real=ranks.make_plan, **options):
        plan = real(*arguments, **options)
        return replace(plan, layout=replace(plan.layout, micro_batch_size=2))

    monkeypatch.setattr(ranks, "make_plan", make_plan)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "overrides",
    [
        layout("data=2"),
        [*layout("data=4 shard=2"), "performance.activation_checkpointing=full"],
        [*layout("data=2 pipeline=2 schedule=gpipe"), "performance.compile=true"],
    ],
    ids=["ddp", "fsdp", "pipeline"],
)
def test_batch_norm_has_the_statistics_of_the_global_batch(overrides):
    task = experiment(*overrides, model=NORMALISED)
    assert_matches(train_on_ranks(task), run_reference(task))


def test_auto_does_not_split_the_batch_of_a_model_with_batch_norm():
    task = experiment("train.global_batch_size=4096", "scaling.num_workers=2", parallel="auto", model=NORMALISED)
    assert plan_of(task).microbatches == 1


@pytest.mark.parametrize("text", ["micro_batch_size=4", "data=2 micro_batch_size=2", "pipeline=2"])
def test_a_layout_that_splits_batch_norms_batch_is_refused_unless_that_is_asked_for(text):
    with pytest.raises(raytrain.InputError, match=r"(?s)batch norm `1\.1`.*train\.batch_statistics: microbatch"):
        plan_of(experiment(*layout(text), model=NORMALISED))
    assert plan_of(experiment(*layout(text), "train.batch_statistics=microbatch", model=NORMALISED)).microbatches > 1


@pytest.mark.parametrize(
    "model", [NORMALISED | {"freeze": ["*.1"]}, random_model("normalised", in_evaluation_mode=True)]
)
def test_frozen_norms_use_their_running_statistics_on_any_layout(model):
    task = experiment(*layout("data=2 pipeline=2"), model=model)
    outcome = train_on_ranks(task)
    assert_matches(outcome, run_reference(task, in_evaluation_mode=True))
    assert not outcome.weights()["1.1.running_mean"].any()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("text", ["data=2", "data=4 shard=true", "data=2 pipeline=2 schedule=gpipe micro_batch_size=4"])
def test_a_loss_that_compares_samples_gets_the_global_batch(text):
    task = regression(*layout(text), "model.args.dropout=0.0", loss=loss("contrastive_and_near"))
    reference = run_reference(
        task, lambda *pair: sum(map(torch.mean, random_models.contrastive_and_near(*pair).values()))
    )
    assert_matches(train_on_ranks(task), reference)


def test_a_loss_that_counts_the_batchs_labels_gets_the_global_batch(memory_is_short):
    task = experiment("parallel.data=2", loss=loss("balanced"))
    outcome = train_on_ranks(task)
    assert WholeBatch(micro_batch_size=4, gathers_outputs=True) in outcome.events
    assert_matches(outcome, run_reference(task, lambda out, y: random_models.balanced(out, y).sum() / (y >= 0).sum()))


def test_a_metric_that_compares_samples_gets_the_global_batch():
    def measured(*overrides):
        return train_on_ranks(regression(*overrides, eval={"metrics": {"rank": loss("contrastive")}})).series(
            "val/rank"
        )

    assert measured("parallel.data=2") == pytest.approx(measured("scaling.num_workers=1"), rel=1e-5)


def test_eval_gives_a_loss_that_compares_samples_the_same_batches():
    outcome = train_on_ranks(regression("parallel.data=2", loss=loss("contrastive")))
    assert raytrain.evaluate("experiment")["metrics"]["val/loss"] == pytest.approx(outcome.series("val/loss")[-1])


def test_a_loss_that_compares_samples_takes_any_microbatch_size():
    whole, split = (train_in_microbatches(size, task=regression, loss=loss("contrastive")) for size in (8, 1))
    assert_same_result(split.result(), whole.result())


@pytest.mark.parametrize("model", ["Centred", "GatedFromZero", "Averaging"])
def test_a_model_that_mixes_samples_gets_the_global_batch_or_a_refusal(model, memory_is_short):
    task = experiment("scaling.num_workers=1", model=random_model(model))
    assert_matches(train_on_ranks(task), run_reference(task))
    with pytest.raises(RankError, match=r"(?s)model: it mixes samples.*parallel.data is 2"):
        train_on_ranks(experiment("parallel.data=2", model=random_model(model)))


def test_a_buffer_that_each_pass_changes_rules_out_accumulation_alone():
    task = experiment("parallel.data=2", model=random_model("spectrally_normalised"))
    assert_matches(train_on_ranks(task), run_reference(task))
    with pytest.raises(RankError, match="each forward pass changes its state"):
        train_on_ranks(experiment("parallel.micro_batch_size=2", model=random_model("spectrally_normalised")))


def train_in_microbatches(size, *overrides, task=experiment, **sections):
    return train_here(task(*overrides, f"parallel.micro_batch_size={size}", name=f"in-{size}", **sections))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("Rebinding", "mixes samples"),
        ("AveragingUnstored", "mixes samples"),
        ("InitialisedByData", "mixes samples"),
        ("WithTeacher", "each forward pass changes its state"),
        ("WarmingUp", "each forward pass changes its state"),
    ],
)
def test_what_a_forward_pass_leaves_behind_is_found_and_the_trial_leaves_none(model, reason):
    task = experiment(model=random_model(model))
    assert_matches(train_here(task), run_reference(task))
    with pytest.raises(raytrain.RaytrainError, match=reason):
        train_in_microbatches(4, model=random_model(model))


@pytest.mark.parametrize("model", ["MixingAtTimes", "OfLimitedCapacity"])
def test_mixing_that_happens_only_at_times_or_in_a_large_batch_is_found(model):
    with pytest.raises(raytrain.RaytrainError, match="mixes samples"):
        train_in_microbatches(4, "train.global_batch_size=32", model=random_model(model))


@pytest.mark.parametrize("name", ["among_equals", "hardest"])
def test_mixing_that_the_first_few_samples_do_not_show_is_found(name):
    whole, split = (
        train_in_microbatches(size, "train.global_batch_size=32", task=regression, loss=loss(name)) for size in (32, 8)
    )
    assert_same_result(split.result(), whole.result())


def test_sparse_expanded_and_undefined_tensors_are_no_obstacle():
    whole, split = (train_in_microbatches(size, model=random_model("WithOddConstants")) for size in (8, 2))
    assert split.series("train/loss") == pytest.approx(whole.series("train/loss"), rel=1e-5)


def test_code_that_takes_one_sample_at_a_time_has_exact_dropout():
    def trained(model, text):
        return train_on_ranks(experiment("train.max_steps=2", *layout(text), model=model)).result()

    single = trained(random_model("OfFixedBatchSize", samples=1), "data=2 shard=true micro_batch_size=1")
    assert_same_result(single, trained(random_model("Stack"), "micro_batch_size=8"))


def test_code_that_takes_only_the_whole_batch_trains_on_one_worker():
    task = experiment("train.max_steps=2", "data.args={val: 0}", model=random_model("OfFixedBatchSize", samples=8))
    assert len(train_here(task).series("train/loss")) == 2
