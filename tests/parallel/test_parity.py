"""The layout changes the speed, never the result."""

import pytest
import torch

from tests.support.experiments import LLAMA, experiment, own
from tests.support.ranks import train_on_ranks
from tests.support.reference import assert_matches, initial_model, run_reference

MODELS = {"gpt": [], "llama": LLAMA}
LAYOUTS = {
    "ddp": ["parallel.data=2"],
    "gpipe": ["parallel.pipeline=2", "parallel.schedule=gpipe"],
    "1f1b": ["parallel.pipeline=2", "parallel.schedule=1f1b"],
    "ddp-gpipe": ["parallel.data=2", "parallel.pipeline=2", "parallel.schedule=gpipe"],
    "ddp-1f1b": ["parallel.data=2", "parallel.pipeline=2", "parallel.schedule=1f1b"],
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def check(*overrides, **sections):
    tiny = experiment(*overrides, **sections)
    outcome = train_on_ranks(tiny, inspect=held_state)
    assert_matches(outcome, run_reference(tiny))
    assert_copies_are_equal(outcome)
    return outcome


def held_state(training):
    return training.parallel_model.state()


def assert_copies_are_equal(outcome):
    saved = outcome.weights()
    for held in outcome.returned:
        torch.testing.assert_close(held, {name: saved[name] for name in held}, rtol=0, atol=0)


@each_layout
@each_model
@pytest.mark.parametrize("tied", ["true", "false"])
def test_layout_matches_the_reference(layout, model, tied):
    check(*layout, *model, f"model.tie_embeddings={tied}")


@pytest.mark.parametrize(("workers", "micro"), [(1, 8), (1, 1), (2, 2)])
def test_accumulation_is_no_mean_of_means(workers, micro):
    check(f"scaling.num_workers={workers}", f"parallel.micro_batch_size={micro}")


@pytest.mark.parametrize("layout", ["ddp", "ddp-1f1b"])
def test_a_rank_may_have_no_targets(layout):
    check(*LAYOUTS[layout], "data.args.empty=[0, 1, 2, 3, 12, 13, 14, 15]")


@pytest.mark.parametrize(("schedule", "micro"), [("gpipe", 8), ("gpipe", 2), ("gpipe", 1), ("1f1b", 2), ("1f1b", 1)])
def test_schedules_scale_gradients_rightly_at_any_microbatch_count(schedule, micro):
    check("parallel.pipeline=2", f"parallel.schedule={schedule}", f"parallel.micro_batch_size={micro}")


@each_layout
def test_clipping_sees_the_whole_model(layout):
    outcome = check(*layout, "train.max_grad_norm=0.01", "optimizer.lr=5")
    assert min(outcome.series("train/grad_norm")) > 0.1


def test_tied_weights_skip_the_stages_between():
    outcome = check("parallel.pipeline=4")
    assert ["embed.tokens.weight" in held for held in outcome.returned] == [True, False, False, True]


def test_shapes_need_not_divide():
    outcome = check("model.heads=3", "model.hidden=24", "model.layers=5", "parallel.pipeline=2")
    assert sorted(len(stage.modules) for stage in outcome.plan.stages) == [4, 4]


@pytest.mark.parametrize("layout", ["ddp", "1f1b"])
def test_lengths_may_change_from_step_to_step(layout):
    check(
        *LAYOUTS[layout],
        "train.max_steps=12",
        data={"type": own("ragged_rows"), "collate": own("pad"), "shuffle": False},
    )


@pytest.mark.parametrize("layout", ["ddp", "ddp-1f1b"])
@pytest.mark.parametrize("rows", [7, 1, 11])
def test_evaluation_counts_each_row_once(layout, rows):
    assert check(*LAYOUTS[layout], f"data.args.val={rows}").plan.data.val_samples == rows


@pytest.mark.parametrize("layout", ["ddp", "1f1b"])
def test_compiled_models_match(layout):
    check(*LAYOUTS[layout], "performance.compile=true")


def held_tensors(training):
    tensors = dict(training.model.named_parameters()) | dict(training.model.named_buffers())
    return {name: tensor.detach() for name, tensor in tensors.items() if not tensor.is_meta}


@each_model
def test_initial_weights_and_buffers_are_the_same_on_every_layout(model):
    whole = initial_model(experiment(*model))
    expected = dict(whole.named_parameters()) | dict(whole.named_buffers())
    unmoved = experiment(*model, *LAYOUTS["ddp-1f1b"], "optimizer.lr=0", "train.max_steps=1")
    ranks = train_on_ranks(unmoved, inspect=held_tensors).returned

    for held in ranks:
        assert len(held) < len(expected)
        torch.testing.assert_close(held, {name: expected[name] for name in held}, rtol=0, atol=0)
    assert {name for held in ranks for name in held} == set(expected)
    assert not torch.equal(whole.blocks[0].mlp.up.weight, whole.blocks[1].mlp.up.weight)
    assert not torch.equal(whole.head.weight, initial_model(experiment(*model, "seed=1")).head.weight)


def test_bf16_layouts_agree_to_its_rounding():
    exact = run_reference(experiment()).losses
    for layout in ("ddp", "1f1b"):
        losses = train_on_ranks(experiment(*LAYOUTS[layout], "performance.precision=bf16")).series("train/loss")
        assert losses == pytest.approx(exact, rel=2**-8)
        assert losses != pytest.approx(exact, rel=1e-6)
