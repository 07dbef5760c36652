"""`verify` passes right layouts, whatever amplifies their rounding, and fails wrong ones."""

import pytest

import raytrain
from tests.parallel.test_any_model import TRANSLATIONS, hf, planned
from tests.parallel.test_parity import EVERYTHING
from tests.support.experiments import HF_T5, experiment, own, own_model
from tests.support.parity import layout
from tests.support.ranks import verify_on_ranks

ADAM = {"type": "adamw", "lr": 1e-2}


def mismatches(task):
    return {comparison.quantity: comparison.mismatches for comparison in verify_on_ranks(task).comparisons}


@pytest.mark.parametrize(
    ("overrides", "sections"),
    [
        ([*layout(EVERYTHING), "model.dropout=0.3", "performance.precision=bf16"], {"optimizer": ADAM}),
        (layout("tensor=2"), {"optimizer": ADAM, "lr_scheduler": {"warmup": 4, "start_lr": 1e-9}}),
        ([*layout("data=2 pipeline=2"), "train.max_grad_norm=0.01"], {"loss": {"type": own("mixed_terms")}}),
        (layout("pipeline=2"), {"model": hf(HF_T5, dropout_rate=0.1), "data": TRANSLATIONS, "optimizer": ADAM}),
    ],
    ids=["everything", "tiny rate", "own loss", "t5"],
)
def test_right_layouts_pass(overrides, sections):
    verdict = verify_on_ranks(experiment(*overrides, **sections))
    assert verdict.matches, verdict
    assert all(comparison.worst.allowed < 1e-2 for comparison in verdict.comparisons[:2])


@pytest.mark.parametrize("optimizer", [ADAM, {"type": "sgd"}], ids=["adam", "sgd"])
def test_a_plan_that_splits_a_fused_layer_is_caught(optimizer):
    found = mismatches(experiment(*planned("tensor=2"), model=own_model("FusedAttentionStack"), optimizer=optimizer))
    assert found["loss"][0] == "step 1"
    assert found["gradients"][:2] == ["embed.weight", "blocks.0.up.weight"]


@pytest.mark.parametrize("text", ["data=2", "pipeline=2", "micro_batch_size=4"])
def test_a_model_that_mixes_samples_is_caught(text):
    assert all(mismatches(experiment(*layout(text), model=own_model("MixesSamples"), optimizer=ADAM)).values())


def test_randomness_that_cannot_be_switched_off_is_named():
    with pytest.raises(raytrain.InputError, match="draws random numbers even in evaluation mode"):
        verify_on_ranks(experiment("parallel.data=2", model=own_model("Noisy")))
