"""Every objective against plain transformers, on every kind of layout."""

from pathlib import Path

import pytest
import torch

from tests.support.chats import tiny_pretrained
from tests.support.parity import assert_same_result, layout
from tests.support.post_training import LOSSES, PlainLoop, post_training, rows_for, written
from tests.support.ranks import train_on_ranks, verify_on_ranks
from tests.support.reference import TOLERANCE

LAYOUTS = [
    "data=2 micro_batch_size=1",
    "data=2 shard=true",
    "tensor=2 sequence=true",
    "pipeline=2 micro_batch_size=1",
]
FUSED = "performance.fused_loss=true"


def assert_is_plain(task):
    outcome = train_on_ranks(task)
    plain = PlainLoop(task).run()
    assert outcome.series("train/loss") == pytest.approx(plain.losses, rel=TOLERANCE, abs=1e-6)
    assert outcome.series("train/grad_norm") == pytest.approx(plain.norms, rel=TOLERANCE)
    torch.testing.assert_close(outcome.weights(), plain.weights, rtol=TOLERANCE, atol=TOLERANCE)
    assert plain.val_loss is None or outcome.series("val/loss") == pytest.approx([plain.val_loss], rel=TOLERANCE)
    for name in task.loss.logs:
        assert len(outcome.series(f"train/{name}")) == 3 and len(outcome.series(f"val/{name}")) == 1
    return outcome


def cases():
    """Each objective is quick on one layout, and `long` on the others."""
    for row, loss in enumerate(LOSSES):
        for column, text in enumerate(LAYOUTS):
            yield pytest.param(loss, text, marks=[pytest.mark.long] * ((row + 3) % len(LAYOUTS) != column))


@pytest.mark.parametrize(("loss", "text"), list(cases()))
def test_loss_and_gradients_are_those_of_a_plain_loop(loss, text):
    assert_is_plain(post_training(loss, *layout(text)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("text", ["data=1", "data=2 shard=true", "pipeline=2 schedule=gpipe", "tensor=2"])
@pytest.mark.parametrize("loss", ["dpo", "distill", "grpo"])
def test_so_they_are_under_a_fused_head(loss, text):
    assert assert_is_plain(post_training(loss, FUSED, *layout(text))).plan.fused_head


@pytest.mark.sampled(1)
@pytest.mark.parametrize("text", ["data=1", "data=2 tensor=2 pipeline=2 shard=true", "pipeline=2"])
@pytest.mark.parametrize("loss", ["kto", "grpo", "dpo"])
def test_another_model_may_be_the_reference(loss, text):
    tiny_pretrained("qwen2", "other", hidden_size=48)
    assert_is_plain(post_training(loss, *layout(text), reference="./other"))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("loss", ["contrastive", "distill", "grpo", "dpo"])
def test_gpt2_needs_no_other_care(loss):
    assert_is_plain(post_training(loss, *layout("data=2 micro_batch_size=1"), family="gpt2"))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("loss", [*reversed(LOSSES)])
def test_lora_learns_the_same_under_tensor_parallelism(loss):
    alone, split = (train_on_ranks(post_training(loss, *layout(text), lora={})) for text in ("data=1", "tensor=2"))
    assert_same_result(split.result(), alone.result())
    assert min(alone.series("train/grad_norm")) > 0
    if loss == "dpo":  # the reference is the model without its adapters, and takes no room of its own
        assert alone.series("train/loss")[0] == pytest.approx(0.693147) != alone.series("train/loss")[-1]
        assert all("lora_" in name for name in split.tensors("reference."))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("text", ["data=2 shard=true", "tensor=2", "pipeline=2"])
@pytest.mark.parametrize("loss", list(LOSSES))
def test_verify_proves_it(loss, text):
    assert verify_on_ranks(post_training(loss, *layout(text)), steps=2).matches


@pytest.mark.sampled(1)
@pytest.mark.parametrize("text", LAYOUTS)
def test_every_layout_draws_the_same_completions(text):
    train_on_ranks(post_training("grpo"))
    alone = written()
    Path("written.jsonl").unlink()
    train_on_ranks(post_training("grpo", *layout(text)))
    assert written() == alone and len({str(group) for group in alone.values()}) == 19


def test_a_sample_may_lack_a_hard_negative():
    rows = [row if place % 3 else row | {"negative": None} for place, row in enumerate(rows_for("contrastive"))]
    rows = [{key: value for key, value in row.items() if value} for row in rows]
    assert_is_plain(post_training("contrastive", *layout("data=2 micro_batch_size=1"), rows=rows))


def test_a_users_own_loss_compares_the_whole_global_batch():
    Path("own.py").write_text(
        "import torch, torch.nn.functional as F\n"
        "def info_nce(embeddings, present):\n"
        "    anchors, *others = F.normalize(embeddings, dim=-1).unbind(1)\n"
        "    scores = anchors @ torch.cat(others).T / 0.2\n"
        "    return F.cross_entropy(scores, torch.arange(len(scores)), reduction='none')\n"
    )
    own = train_on_ranks(post_training("contrastive", "loss={type: own.py:info_nce}", *layout(LAYOUTS[0])))
    assert own.series("train/loss") == pytest.approx(
        PlainLoop(post_training("contrastive")).run().losses, rel=TOLERANCE
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("loss", [*reversed(LOSSES)])
def test_a_resumed_run_equals_an_unbroken_one(loss):
    task = post_training(loss, *layout("data=2"), "train.max_steps=5", "data.shuffle=true", "train.ema=0.5")
    whole = train_on_ranks(task)
    train_on_ranks(task, stop_at=2)
    resumed = train_on_ranks(task, fresh=False)
    assert resumed.series("train/loss") == whole.series("train/loss")
    assert resumed.series("val/loss") == whole.series("val/loss")
    for prefix in ("model.", "ema."):
        torch.testing.assert_close(resumed.tensors(prefix), whole.tensors(prefix), rtol=0, atol=0)


def test_the_reference_outlasts_a_change_of_layout():
    train_on_ranks(post_training("dpo", *layout("pipeline=2")), stop_at=1)
    task = post_training("dpo", *layout("tensor=2"))
    assert train_on_ranks(task, fresh=False).series("train/loss") == pytest.approx(
        PlainLoop(task).run().losses, rel=1e-5
    )


@pytest.mark.gpu
@pytest.mark.parametrize("loss", list(LOSSES))
def test_on_a_gpu(loss):
    assert verify_on_ranks(post_training(loss, "scaling.use_gpu=true", "scaling.num_workers=1"), steps=2).matches
