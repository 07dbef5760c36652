"""The CUDA and NCCL path."""

import pytest

from tests.parallel.test_parity import LAYOUTS
from tests.support.experiments import experiment, own
from tests.support.ranks import RankError, train_on_ranks
from tests.support.reference import assert_matches, run_reference

ON_GPUS = "scaling.use_gpu=true"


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


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(layout, id=name, marks=pytest.mark.gpu(count=4 if "-" in name else 2))
        for name, layout in LAYOUTS.items()
    ],
)
def test_layouts_match_over_nccl(layout):
    tiny = experiment(ON_GPUS, f"scaling.num_workers={4 if len(layout) == 3 else 2}", *layout)
    assert_matches(train_on_ranks(tiny), run_reference(tiny))
