"""Tune's searchers and schedulers as a sweep uses them, on made-up results."""

import math
import statistics
from types import SimpleNamespace

import pytest

from raytrain.config.sweep.variants import trial_count
from raytrain.launch.sweep.judging import Judge
from raytrain.launch.sweep.searching import Searcher
from raytrain.planner.resources import Resources, share_of, this_machine
from tests.config.test_sweeps import LR, sweep
from tests.support.experiments import experiment
from tests.support.ranks import plan_of


def searched(swept, loss=lambda point: 0.0):
    """A new searcher for each trial, as if the driver were killed after each."""
    trials, points = {}, {}
    for number in range(1, trial_count(swept) + 1):
        points[number] = Searcher(swept).point(number, trials, points)
        value = loss(points[number])
        trials[number] = SimpleNamespace(number=number, value=value, step=100, is_settled=True, stopped_early=False)
    return list(points.values())


@pytest.mark.parametrize("search", ["random", "optuna"])
@pytest.mark.parametrize(
    ("space", "expected"),
    [
        ("{randint: [1, 4]}", [1, 2, 3]),
        ("{lograndint: [1, 4]}", [1, 2, 3]),
        ("{qrandint: [2, 6, 2]}", [2, 4, 6]),
        ("{qlograndint: [2, 6, 2]}", [2, 4, 6]),
        ("{quniform: [0.1, 0.3, 0.1]}", [0.1, 0.2, 0.3]),
        ("{qloguniform: [0.1, 0.3, 0.1]}", [0.1, 0.2, 0.3]),
        ("{choice: [5, 6, 7]}", [0, 1, 2]),
    ],
)
def test_a_space_gives_all_its_values_and_no_other(search, space, expected):
    swept = sweep(f"optimizer.lr: {space}", "sweep.num_samples=30", f"sweep.search={{type: {search}}}")
    drawn = sorted({point["optimizer.lr"] for point in searched(swept)})
    assert (drawn, list(map(type, drawn))) == (expected, list(map(type, expected)))


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_a_seed_repeats_and_more_samples_add_to_those_there_are(search):
    def points(*overrides):
        swept = sweep(LR + ", seed: {grid: [7, 8]}", f"sweep.search.type={search}", *overrides)
        return searched(swept, lambda point: point["optimizer.lr"])

    six = points("sweep.num_samples=6")
    assert [point["seed"] for point in six] == [0, 1] * 6
    assert points("sweep.num_samples=8")[:12] == six
    assert not {p["optimizer.lr"] for p in points("sweep.search.seed=1")} & {p["optimizer.lr"] for p in six}


def test_starting_points_come_first_in_their_cells():
    starts = "search: {points_to_evaluate: [{optimizer.lr: 1e-3}, {optimizer.lr: 1e-2, seed: 8}]}"
    rates = [
        p["optimizer.lr"] for p in searched(sweep(LR + ", seed: {grid: [7, 8]}", "sweep.num_samples=2", more=starts))
    ]
    assert (rates[0], rates[1], rates[3]) == (1e-3, 1e-3, 1e-2)
    assert rates[2] not in (1e-3, 1e-2)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_optuna_closes_in_on_the_best_and_keeps_off_what_diverges(mode, sign):
    def distance(point):
        return abs(math.log10(point["optimizer.lr"]) + 4)

    def late_distance(search):
        swept = sweep(
            "optimizer.lr: {loguniform: [1e-6, 1]}", "sweep.num_samples=40", f"sweep.mode={mode}", more=search
        )
        points = searched(swept, lambda point: None if point["optimizer.lr"] > 1e-2 else sign * distance(point))
        return statistics.median(map(distance, points[20:]))

    assert late_distance("search: {type: optuna}") < late_distance("") / 2


def last_steps(scheduler, losses, recalled=0):
    judge, ends = Judge(sweep(LR, more=f"scheduler: {scheduler}").sweep), []
    for number, loss in enumerate(losses, start=1):
        lines = [{"step": step, "val/loss": loss} for step in range(10, 101, 10)]
        if number <= recalled:
            judge.recall(number, lines)
        else:
            ends.append(
                next((line["step"] for line in lines if not judge.lets_go_on(number, line["step"], line)), None)
            )
    return ends


def test_asha_judges_at_rungs_that_are_counted_in_steps():
    asha = "{type: asha, grace_period: 25, reduction_factor: 2}"
    assert last_steps(asha, [2.0, 5.0, 3.0, 1.0, math.nan]) == [None, 30, 50, None, 10]
    assert last_steps(asha, [2.0, 5.0], recalled=1) == [30]


def test_the_median_rule_waits_for_enough_trials():
    median = "{type: median, grace_period: 20, min_samples_required: 2}"
    assert last_steps(median, [1.0, 3.0, 2.5, 1.5]) == [None, None, 20, None]
    assert last_steps("{type: none}", [1.0, 3.0, math.nan]) == [None] * 3


def test_trials_divide_the_cores_among_as_many_as_can_run():
    machine = Resources([{"CPU": 16, "GPU": 0}], private=True, hardware=this_machine().hardware)
    cores = [
        share_of(machine, experiment(f"parallel.data={n}", "train.global_batch_size=32"), 4).total("CPU")
        for n in (1, 8, 32)
    ]
    assert cores == [4, 8, 16]


def test_what_running_trials_leave_is_counted_node_by_node():
    plan = plan_of(experiment("parallel.data=2", "scaling.resources_per_worker.CPU=1"))
    cluster = Resources([{"CPU": 3}, {"CPU": 2}], private=False, hardware=None)
    assert cluster.without([plan, plan]).nodes == [{"CPU": 0}, {"CPU": 1}]
    assert cluster.without([plan] * 3).total("CPU") == 0
