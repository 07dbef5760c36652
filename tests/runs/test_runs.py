"""Which run an experiment belongs to, and what its folder holds."""

import json
import time
from pathlib import Path

import pytest

import raytrain
from raytrain.core.events import CheckpointWritten, Metrics, Started
from raytrain.runs.catalog import create_run, find_match
from raytrain.runs.claim import LAPSES_AFTER_S, claim
from raytrain.runs.identity import identity_of
from raytrain.runs.record import read_record
from raytrain.runs.recorder import recording
from tests.support.experiments import experiment, regression
from tests.support.ranks import plan_of


def create(task, content="same"):
    return create_run(task, identity_of(task, content))


def match(task, content="same"):
    return find_match(task, identity_of(task, content))


def test_how_it_is_run_may_change():
    run = create(experiment())
    assert match(experiment("parallel.pipeline=2", "logging.every=3", "data.workers=1")).run == run


def test_what_is_learned_starts_a_new_run_and_says_why():
    first = create(experiment())
    assert match(experiment("optimizer.lr=0.3")).notes[1:] == ["  optimizer.lr: 0.2 -> 0.3"]
    assert match(experiment("optimizer.type=adam")).notes[1:] == ["  optimizer.type: sgd -> adam"]
    assert match(experiment("data.args.val=3")).notes[1:] == ["  data.args.val: unset -> 3"]
    assert match(experiment(), content="edited").notes[1:] == ["  the data's content has changed"]
    assert create(experiment("optimizer.lr=0.3")).number == 2
    assert match(experiment()).run == first


def test_a_key_that_the_stored_run_did_not_know_counts_as_its_default():
    run = create(experiment())
    run.update(identity={key: value for key, value in run.info()["identity"].items() if key != "model.dropout"})
    assert match(experiment()).run == run
    assert match(experiment("model.dropout=0.1")).run is None


def test_values_from_the_environment_count_but_are_not_stored(monkeypatch):
    monkeypatch.setenv("RATE", "0.123456")
    run = create(experiment("optimizer.lr=${env:RATE}"))
    assert b"0.123456" not in run.info_file.read()
    assert match(experiment("optimizer.lr=0.123456")).run == run
    monkeypatch.setenv("RATE", "0.2")
    assert "the value of ${env:RATE} has changed" in match(experiment("optimizer.lr=${env:RATE}")).notes[1]


def test_edited_code_resumes_with_a_warning_or_follows_a_finished_run():
    Path("net.py").write_text("import layers")
    Path("layers.py").write_text("WIDTH = 1")
    task = regression("model.type=net.py:Net")
    run = create(task)
    Path("layers.py").write_text("WIDTH = 2")
    assert match(task).run == run
    assert "layers.py changed" in match(task).cautions[0]
    run.update(status="finished")
    assert match(task).run is None


def test_a_newer_format_is_refused_by_name():
    create(experiment()).update(format=2)
    with pytest.raises(raytrain.InputError, match=r"run\.json has format 2"):
        match(experiment())


def test_a_live_writer_keeps_others_out_and_a_dead_ones_claim_lapses():
    run = create(experiment())
    with claim(run), pytest.raises(raytrain.RaytrainError, match="is being trained by process"), claim(run):
        pass
    file = run.location / "claim.json"
    file.write(json.dumps({"machine": "elsewhere", "pid": 1, "time": time.time()}).encode())
    with pytest.raises(raytrain.RaytrainError, match="on elsewhere"):
        match(experiment())
    file.write(json.dumps({"machine": "elsewhere", "pid": 1, "time": time.time() - LAPSES_AFTER_S}).encode())
    with claim(run):
        assert b"elsewhere" not in file.read()


@pytest.mark.parametrize("storage", ["runs", "memory://runs"])
def test_a_restart_cuts_the_record_back_and_retention_keeps_the_best(storage):
    task = experiment("checkpoint.keep=1", f"storage={storage}")
    run = create(task)

    def take(recorder, losses):
        for step, loss in losses.items():
            recorder.handle(Metrics(step, {"val/loss": loss}))
            if step % 2 == 0:
                recorder.handle(CheckpointWritten(step, {}))

    with pytest.raises(KeyboardInterrupt), recording(plan_of(task), run, print) as recorder:
        recorder.handle(Started(0))
        take(recorder, {2: 1.0, 4: 3.0, 5: 9.0})
        (run.checkpoints.folder(6) / "half").write(b"written")
        raise KeyboardInterrupt
    assert (run.info()["status"], run.checkpoints.steps()) == ("stopped", [2, 4])

    with recording(plan_of(task), run, print) as recorder:
        assert not run.checkpoints.folder(6).exists()
        recorder.handle(Started(4))
        recorder.handle(Metrics(4, {"val/loss": 7.0}))
        take(recorder, {5: float("nan"), 6: 2.0})
    assert [tuple(line.values()) for line in read_record(run.record_file)] == [(2, 1), (4, 3), (5, None), (6, 2)]
    assert (run.result().status, run.result().step, run.checkpoints.steps()) == ("finished", 6, [2, 6])
