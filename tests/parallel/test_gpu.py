"""The CUDA and NCCL path."""

import math
import re

import pytest
import torch

import raytrain
from tests.parallel.test_any_model import RAGGED
from tests.parallel.test_parity import LAYOUTS
from tests.support.chats import on_chats, tiny_pretrained
from tests.support.experiments import experiment, own, regression
from tests.support.parity import check, layout
from tests.support.ranks import RankError, train_on_ranks
from tests.support.reference import assert_matches, run_reference

ON_GPUS = "scaling.use_gpu=true"
REPLAYED = [ON_GPUS, "scaling.num_workers=1", "performance.cuda_graphs=true"]


def workers(text):
    return math.prod(int(size) for size in re.findall(r"(?:data|tensor|pipeline)=(\d+)", text))


@pytest.mark.gpu
def test_one_gpu_matches_the_reference():
    tiny = experiment(ON_GPUS, "scaling.num_workers=1", "parallel.micro_batch_size=2")
    assert_matches(train_on_ranks(tiny), run_reference(tiny))


@pytest.mark.gpu
def test_the_tuned_path_agrees_to_its_rounding():
    tuned = experiment(ON_GPUS, "scaling.num_workers=1", performance={"compile": True})
    outcome = train_on_ranks(tuned, compile_backend=None)
    assert outcome.series("train/loss") == pytest.approx(run_reference(tuned).losses, rel=2**-8)


@pytest.mark.gpu
def test_a_checkpoint_from_the_cpu_resumes_on_a_gpu():
    failing = f"callbacks=[{{type: '{own('FailOnce')}', args: {{step: 4, marker: failed}}}}]"
    with pytest.raises(RankError, match="failing once"):
        train_on_ranks(experiment(failing, "checkpoint.every=2"))
    resumed = train_on_ranks(experiment(ON_GPUS, "scaling.num_workers=1"), fresh=False)
    assert_matches(resumed, run_reference(experiment()))


@pytest.mark.gpu
def test_a_background_checkpoint_holds_the_weights_of_its_step():
    saving = experiment(ON_GPUS, "scaling.num_workers=1", "checkpoint.every=3")
    shorter = train_on_ranks(experiment("train.max_steps=3"))
    torch.testing.assert_close(train_on_ranks(saving).tensors(step=3), shorter.tensors(), rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
def test_packed_chats_train_adapters_on_a_gpu_and_the_model_is_used_there():
    model = {"pretrained": tiny_pretrained("llama"), "lora": {}}
    on_cpu = train_on_ranks(on_chats(model=model, packing=True, val_fraction=0.25))
    on_gpu = train_on_ranks(on_chats(ON_GPUS, "scaling.num_workers=1", model=model, packing=True, val_fraction=0.25))
    assert on_gpu.series("val/loss") == pytest.approx(on_cpu.series("val/loss"), rel=1e-4)
    assert raytrain.evaluate("experiment")["metrics"]["val/loss"] == pytest.approx(
        on_gpu.series("val/loss")[-1], rel=1e-4
    )
    texts = [
        "".join(raytrain.generate(run, "red?", temperature=0, max_tokens=5)) for run in ("experiment/1", "experiment/2")
    ]
    assert texts[0] == texts[1]


@pytest.mark.gpu
def test_a_nan_between_reports_is_named_by_its_own_step():
    data = {"type": own("points_with_nan"), "args": {"rows": [8]}, "shuffle": False}
    with pytest.raises(RankError, match="at step 2 the loss is nan"):
        train_on_ranks(regression(ON_GPUS, "scaling.num_workers=1", "logging.every=4", data=data))


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["offload=true", "activation_checkpointing=selective"])
def test_memory_savers_match_on_a_gpu(setting):
    check(ON_GPUS, "scaling.num_workers=1", f"performance.{setting}")


@pytest.mark.gpu
def test_fp16_agrees_to_its_rounding():
    half = experiment(ON_GPUS, "scaling.num_workers=1", "performance.precision=fp16")
    assert train_on_ranks(half).series("train/loss")[0] == pytest.approx(run_reference(half).losses[0], rel=2**-10)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["parallel.micro_batch_size=2", "performance.fused_loss=true"])
def test_replayed_steps_match(setting):
    assert check(*REPLAYED, setting, "train.max_grad_norm=0.1", "eval.every=2", "checkpoint.every=1").plan.cuda_graphs


@pytest.mark.gpu
@pytest.mark.parametrize("data", [{}, {"data": RAGGED}], ids=["one shape", "several"])
def test_replays_follow_the_schedule_and_draw_the_dropout_masks_of_ordinary_steps(data):
    adam = {"optimizer": {"lr": 0.01, "eps": 0.01, "weight_decay": 0.1}, "lr_scheduler": {"type": "linear"}}
    more = ["model.dropout=0.3", "train.max_steps=15", "train.max_grad_norm=0.5"]
    replayed, ordinary = (
        train_on_ranks(experiment(*settings, *more, **adam, **data)).tensors() for settings in (REPLAYED, REPLAYED[:-1])
    )
    torch.testing.assert_close(replayed, ordinary, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
def test_all_that_speeds_a_step_up_matches_together():
    task = experiment(*REPLAYED, "performance.compile=true", "performance.fused_loss=true", profile={"skip": 2})
    outcome = train_on_ranks(task, compile_backend=None)
    assert_matches(outcome, run_reference(task))
    assert b"gemm" in outcome.run.profile_file(0, range(3, 6), "txt").read()


@pytest.mark.parametrize("text", [pytest.param(text, marks=pytest.mark.gpu(count=workers(text))) for text in LAYOUTS])
def test_layouts_match_over_nccl(text):
    check(ON_GPUS, f"scaling.num_workers={workers(text)}", *layout(text))
