"""A resumed run is the run that would have been."""

import pytest
import torch

from raytrain.core.events import CheckpointWritten, Started
from tests.support.experiments import experiment, own, regression
from tests.support.parity import layout
from tests.support.ranks import RankError, train_on_ranks
from tests.support.reference import assert_matches, run_reference

FAILING = {"type": own("FailOnce"), "args": {"step": 5, "marker": "failed"}}


def interrupt(task):
    with pytest.raises(RankError, match="failing once"):
        train_on_ranks(task)


def assert_identical(resumed, unbroken):
    assert Started(3) in resumed.events
    torch.testing.assert_close(resumed.tensors(), unbroken.tensors(), rtol=0, atol=0)
    for name in ("step", "train/loss", "train/grad_norm", "train/lr", "val/loss", "own/steps", "train/loss_scale"):
        assert resumed.series(name) == unbroken.series(name)


@pytest.mark.parametrize(
    "settings",
    [
        layout("data=4"),
        layout("data=2 pipeline=2"),
        [*layout("data=2 shard=true tensor=2 sequence=true"), "performance.offload=true"],
        [*layout("pipeline=2 schedule=zbv"), "performance.precision=fp16"],
    ],
    ids=["ddp", "2x2", "sharded-tensor-offload", "zbv-fp16"],
)
def test_on_one_layout_it_is_equal_bit_for_bit(settings):
    task = experiment(
        *settings,
        "model.dropout=0.2",
        "data.shuffle=true",
        "data.args.train=20",
        train={"epochs": 3, "global_batch_size": 8, "max_grad_norm": 1},
        optimizer={"type": "adamw", "lr": 1e-2, "weight_decay": 0.1},
        lr_scheduler={"type": "cosine", "warmup": 2},
        checkpoint={"every": 3},
        callbacks=[{"type": own("Counter")}, FAILING],
    )
    interrupt(task)
    assert_identical(train_on_ranks(task, fresh=False), train_on_ranks(task))


def test_users_optimizer_schedule_and_buffers_come_back():
    task = regression(
        "parallel.data=2",
        "train.max_steps=7",
        model={"type": own("Regressor"), "args": {"batch_norm": True}},
        optimizer={"type": "torch.optim:NAdam", "args": {"lr": 1e-2}},
        lr_scheduler={"type": "torch.optim.lr_scheduler:OneCycleLR", "args": {"max_lr": 0.1, "total_steps": 8}},
        checkpoint={"every": 3},
        callbacks=[FAILING],
    )
    interrupt(task)
    assert_identical(train_on_ranks(task, fresh=False), train_on_ranks(task))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("data=2", "pipeline=2"),
        ("pipeline=4", "data=1"),
        ("tensor=2 data=2 shard=true", "data=4 shard=2"),
        ("data=1", "tensor=2 pipeline=2"),
    ],
)
def test_on_another_layout_it_matches(before, after):
    interrupt(experiment(*layout(before), checkpoint={"every": 3}, callbacks=[FAILING]))
    resumed = train_on_ranks(experiment(*layout(after)), fresh=False)
    assert Started(3) in resumed.events
    assert_matches(resumed, run_reference(experiment()))


def test_ranks_agree_on_saves_by_the_clock():
    outcome = train_on_ranks(experiment("parallel.data=2", "checkpoint.every=0.001s", "logging.every=2"))
    assert [event.step for event in outcome.events if isinstance(event, CheckpointWritten)] == [1, 2, 4, 5]
    assert outcome.run.checkpoints.steps() == [2, 4, 5]
