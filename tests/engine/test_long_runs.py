"""Loss spikes, phases, slow workers and long records."""

import json
import random
import tracemalloc
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import raytrain
from raytrain.cli.main import app
from raytrain.runs import record
from raytrain.runs.overview import details_of
from raytrain.storage.location import Location
from tests.support.experiments import regression
from tests.support.parity import assert_same_result, layout
from tests.support.pretrained import train_here
from tests.support.ranks import train_on_ranks

CODE = """
import re, time, torch
from raytrain.engine.callbacks import stragglers

# The tests' process group waits in Python.
stragglers._MAY_BE_WAITING = re.compile(stragglers._MAY_BE_WAITING.pattern + "|checked_group")

def rows(poisoned=(), without=(), factor=1e3):
    inputs = torch.randn(40, 8, 6, generator=torch.Generator().manual_seed(0))
    targets = inputs[..., :2].clone()
    targets[[batch - 1 for batch in poisoned]] *= float(factor)
    return [pair for batch in range(40) if batch + 1 not in without for pair in zip(inputs[batch], targets[batch])]

class Slow(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0.25 * (torch.distributed.is_initialized() and torch.distributed.get_rank() == 1))
        return super().forward(inputs)
"""
ROLLBACK = "train.on_spike=rollback"


def task(*overrides, kind="torch.nn:Linear", **args):
    Path("own.py").write_text(CODE)
    model, data = {"type": kind, "args": {"in_features": 6, "out_features": 2}}, {"type": "own.py:rows", "args": args}
    return regression("train.max_steps=20", *overrides, model=model, data=data | {"shuffle": False})


@pytest.mark.parametrize(
    ("saving", "factor"), [("{every: 10m}", 1e3), ("{every: 1, keep: 1}", "nan"), ("{every: 4}", 1e3)]
)
def test_a_rollback_trains_as_if_the_batches_were_not_there(saving, factor):
    outcome = train_here(task(ROLLBACK, f"checkpoint={saving}", poisoned=[10, 11], factor=factor))
    assert outcome.series("train/loss") == train_here(task(without=[8, 9, 10, 11])).series("train/loss")
    assert outcome.series("train/skipped_batches") == [0] * 7 + [4] * 13
    first_step = {"10m": 0, "1,": 7, "4": 4}[saving.split()[1].strip("}")]
    assert [attempt["from_step"] for attempt in outcome.run.info()["attempts"]] == [0, first_step, first_step]
    assert (
        "at step 10. Rolled back, skipping 3 batches at step 8"
        in CliRunner().invoke(app, ["status", "experiment/1"]).output
    )


def test_every_layout_rolls_back_alike():
    split = task(ROLLBACK, *layout("data=2 shard=true"), "checkpoint.every=3", "name=split", poisoned=[10])
    assert train_on_ranks(split).run.info()["rollbacks"][0]["spike_step"] == 10
    assert_same_result(train_on_ranks(split, fresh=False).result(), train_here(task(ROLLBACK, poisoned=[10])).result())


def test_a_loss_that_keeps_spiking_ends_the_run():
    with pytest.raises(raytrain.RunFailed, match="keeps spiking"):
        train_here(task(ROLLBACK, poisoned=list(range(7, 41))))


def test_phases_change_settings_as_a_plain_loop_would():
    phases = "train.phases=[{after: 5, set: {optimizer.lr: 0.01}}, {after: 12, set: {optimizer.weight_decay: 0.5}}]"
    outcome, code = train_here(task(phases)), {}
    exec(CODE, code)
    model = raytrain.load_model(raytrain.submit(task("optimizer.lr=0", "name=initial"), debug=True, quiet=True))
    optimizer, rows = torch.optim.SGD([{"params": [one]} for one in model.parameters()], 0.05, 0.5), code["rows"]()
    for step in range(20):
        for group in optimizer.param_groups:
            group["lr"], group["weight_decay"] = (
                0.01 if step >= 5 else 0.05,
                0.5 * (step >= 12 and group["params"][0].ndim > 1),
            )
        inputs, targets = torch.utils.data.default_collate(rows[8 * step : 8 * step + 8])
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(outcome.weights(), model.state_dict())


@pytest.mark.parametrize(
    ("phases", "fault"),
    [
        ("{after: 5, set: {model.layers: 2}}", "cannot change in mid-run"),
        ("{after: 5, set: {optimizer.lr: high}}", "expected a number"),
    ],
)
def test_a_phase_is_checked(phases, fault):
    with pytest.raises(raytrain.ExperimentError, match=rf"train\.phases\.0\.set: .*{fault}"):
        task(f"train.phases=[{phases}]")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("text", ["data=2", "data=2 shard=true"])
def test_a_slow_worker_is_named_with_its_node(text):
    outcome = train_on_ranks(task(*layout(text), kind="own.py:Slow"))
    slow = details_of(outcome.run).slow_worker
    assert (
        slow["rank"] == 1
        and f"rank 1 on {slow['node']} keeps" in CliRunner().invoke(app, ["status", "experiment"]).output
    )


def test_status_reads_a_long_record_in_little_memory():
    run = train_here(task()).run
    with run.record_file.local.open("w") as file:
        for step in range(1, 100_001):
            rare = {"val/rare": 0.25} if step == 12_345 else {}
            file.write(
                json.dumps({"step": step, "train/loss": 1 / step, "perf/step_time_s": 0.5, "pad" * 50: 1} | rare) + "\n"
            )
    tracemalloc.start()
    details, (_, peak) = details_of(run), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (details.result.step, details.result.metrics["val/rare"], details.result.mean_step_time_s) == (
        100_000,
        0.25,
        0.5,
    )
    assert details.losses[0][0] < 1000 and peak < run.record_file.size() / 2


def test_a_record_reads_the_same_in_blocks_of_any_size(monkeypatch):
    chance = random.Random(0)
    lines = [{"step": step, "x" * chance.randint(1, 90): step} for step in range(200)]
    Path("record").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 200, "cut": ' + " " * 50)
    for size in (7, 64, 100, 10_000):
        monkeypatch.setattr(record, "_BLOCK_BYTES", size)
        assert record.read_record(Location("record")) == lines
        assert record.latest_values(Location("record"), "step", "none") == {"step": 199}
