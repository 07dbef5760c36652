"""`raytrain submit` on the private local cluster."""

import ipaddress
import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import raytrain
from tests.support.command import COMMAND, raytrain_command, started, still_running, submit
from tests.support.experiments import LANGUAGE, ROOT, USER_CODE, experiment, own, own_model, regression, write
from tests.support.faults import in_turn
from tests.support.parity import layout
from tests.support.ranks import outcome_of
from tests.support.reference import assert_matches, run_reference
from tests.support.user_models import MLP_PLAN

pytestmark = pytest.mark.ray


@pytest.mark.long
def test_two_by_two_matches_from_another_folder_with_spaces_in_every_path():
    Path("my project").mkdir()
    Path("my project/my code.py").write_bytes(USER_CODE.read_bytes())
    Path("my project/seen.txt").write_text("relative")
    Path("my project/hook.py").write_text(
        "import os\nclass Hook:\n    def on_train_start(self, training):\n"
        "        print('read', open('seen.txt').read(), os.environ['HOME'])\n"
    )
    data = LANGUAGE["data"] | {"type": "my code.py:uneven_rows"}
    file = write("my project/my run.yaml", data=data, callbacks=[{"type": "hook.py:Hook"}], tracking={})
    done = raytrain_command("submit", file, "storage=my runs", "scaling.num_workers=4", "parallel.pipeline=2", "--json")

    result = json.loads(done.stdout)
    assert (result["run"], result["status"], result["step"]) == ("my run/1", "finished", 5)
    assert result["mlflow_run_id"]
    assert_matches(outcome_of(result), run_reference(experiment()))
    lines = done.stderr.splitlines()
    expected = [
        "Model",
        "Data",
        "Train",
        "sgd,",
        "Layout",
        "stage",
        "Compute",
        "starting",
        "Run",
        "step",
        "Finished",
        "Speed",
    ]
    assert {line.split()[0] for line in lines} == {*expected, "Time", "Folder", "MLflow"}
    log = Path(result["path"], "logs/rank-3.log").read_text()
    assert all("[rank 3 data 1 pipeline 1" in line for line in log.splitlines())
    assert log.count(f"read relative {Path.home()}") == 1
    assert submit(Path(result["path"], "experiment.yaml"), cwd="/") == result


@pytest.mark.long
def test_eight_workers_on_every_axis_match():
    everything = layout("data=2 shard=true tensor=2 sequence=true pipeline=2 schedule=interleaved")
    assert_matches(outcome_of(submit(write(), *everything)), run_reference(experiment()))


@pytest.mark.long
def test_verify_names_what_a_wrong_plan_breaks_and_writes_no_run():
    file = write(model=own_model("FusedAttentionStack"), parallel={"tensor": 2, "tensor_plan": MLP_PLAN})
    done = raytrain_command("verify", file, "--json", status=1)
    assert "gradients: embed.weight, blocks.0.up.weight" in done.stderr
    assert json.loads(done.stdout)["matches"] is False
    assert [path.name for path in Path().iterdir()] == [file]


@pytest.mark.long
def test_verify_passes_a_traced_hugging_face_pipeline():
    files = [ROOT / "experiments" / folder / "gpt2-pipeline.yaml" for folder in (".", "small")]
    assert "The layout matches one plain process over 3 steps" in raytrain_command("verify", *files).stdout


def test_an_error_in_a_worker_shows_once_with_its_rank_and_no_secret(monkeypatch):
    monkeypatch.setenv("DUMMY_TOKEN", "dummy-secret")
    hook = {"type": own("FailOnce"), "args": {"step": 0, "marker": "${env:DUMMY_TOKEN}"}}
    regression(model={"type": own("FailsOnRankOne")}, callbacks=[hook], tracking={})
    done = raytrain_command("submit", "experiment.yaml", "scaling.num_workers=2", "--json", status=1)

    assert "Rank 1 failed:" in done.stderr
    assert done.stderr.count("Traceback") == done.stderr.count("ValueError: [bold]no luck[/bold]") == 1
    assert done.stderr.count('File "') == done.stderr.count('user_code.py", line') == 1
    assert json.loads(done.stdout)["status"] == "failed"
    told = json.loads(raytrain_command("status", "experiment", "--json").stdout)
    assert (told["restarts"], [failure["rank"] for failure in told["failures"]]) == (0, [1])
    files = [path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()]
    assert not any(b"dummy-secret" in content for content in [*files, done.stdout.encode(), done.stderr.encode()])
    assert Path("runs/experiment/1/logs/rank-1.log").read_text().count("the token is ${env:DUMMY_TOKEN}") == 1


def test_the_cluster_is_private_and_ctrl_c_removes_it():
    command = [*COMMAND, "submit", write(), "scaling.num_workers=2", "train.max_steps=1000000", "logging.every=1000"]
    unprepared = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    with started(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=unprepared) as driver:
        try:
            assert any(line.startswith("step 1/") for line in driver.stdout)
            processes = psutil.Process(driver.pid).children(recursive=True)
            daemons = [process.environ() for process in processes if process.name() in ("gcs_server", "raylet")]
            bootstrap = Path(daemons[0]["HOME"], "ray_bootstrap_config.yaml").read_text()
            names = {process.cmdline()[0].partition(".")[0] for process in processes}
            scripts = {Path(word).name for process in processes for word in process.cmdline()[:3]}
            addresses = {address for process in processes for address in socket_addresses(process)}
        finally:
            driver.send_signal(signal.SIGINT)
        last_words = driver.stdout.read()

    assert len(daemons) == 2
    for variables in daemons:
        assert variables["HOME"] != str(Path.home())
        assert (variables["RAY_AUTH_MODE"], len(variables["RAY_AUTH_TOKEN"])) == ("token", 64)
        assert (variables["RAY_USAGE_STATS_ENABLED"], variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]) == ("0", "0")
    assert "type: local" in bootstrap
    assert "ray::TrainController" in names
    assert not names & {"ray::DatasetManager", "ray::PlacementGroupCleaner", "ray::_AutoscalingCoordinatorActor"}
    assert not scripts & {"dashboard.py", "monitor.py", "log_monitor.py"}
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)

    assert driver.returncode == 128 + signal.SIGINT
    assert last_words.splitlines()[-1].startswith("Stopped experiment/1")
    assert "Traceback" not in last_words
    assert still_running(processes) == []
    assert not Path(daemons[0]["HOME"]).parent.exists()
    assert json.loads(Path("runs/experiment/1/run.json").read_text())["status"] == "stopped"


def socket_addresses(process):
    with suppress(psutil.NoSuchProcess):
        for connection in process.net_connections():
            yield from (ipaddress.ip_address(end.ip) for end in (connection.laddr, connection.raddr) if end)


def test_from_python_a_killed_worker_and_a_gpus_fault_restart_from_the_last_checkpoint():
    import ray  # a user's program may have imported it, and with it read its authentication settings

    failing = in_turn("kill", "ecc", step=4, after="runs/experiment/1/checkpoints/step-2/manifest.json")
    before = dict(os.environ)
    result = raytrain.submit(experiment("scaling.num_workers=2", "checkpoint.every=2", callbacks=[failing]))

    outcome = outcome_of(result)
    killed, faulty, last = outcome.run.info()["attempts"]
    assert [attempt["from_step"] for attempt in (killed, faulty, last)] == [0, 2, 2]
    assert (faulty["rank"], "uncorrectable ECC error" in faulty["ended"]) == (1, True)
    assert_matches(outcome, run_reference(experiment()))
    assert not ray.is_initialized()
    assert os.environ["HOME"] == before["HOME"]
    assert "RAY_AUTH_TOKEN" not in os.environ


@pytest.mark.long
def test_ray_address_attaches_to_a_running_cluster_with_its_token_only():
    import ray

    from raytrain.launch.connection import local_cluster

    with local_cluster(cpus=2):
        attached = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        stranger = attached | {"RAY_AUTH_TOKEN": "0" * 64}
        assert "Cannot attach" in raytrain_command("submit", write(), status=1, env=stranger).stderr
        assert (
            "the cluster has 2 CPU"
            in raytrain_command("submit", write(), "parallel.data=4", status=2, env=attached).stderr
        )
        result = submit(write(), "parallel.pipeline=2", env=attached)
        assert ray.cluster_resources()["CPU"] == 2
    assert_matches(outcome_of(result), run_reference(experiment()))
    assert not Path(result["path"], ".ray").exists()


def test_ray_trains_result_shows_the_runs_own_checkpoint():
    """The pause has an earlier one reported too, which is then removed."""
    from ray.train import Result

    Path("pause.py").write_text(
        "import time\nclass Pause:\n    def on_step_start(self, training):\n        time.sleep(1.5)\n"
    )
    file = write(callbacks=[{"type": "pause.py:Pause"}], checkpoint={"every": 1, "keep": 1})
    result = submit(file, "parallel.data=2", "eval.every=null")
    found = Result.from_path(result["path"])
    assert (found.metrics["step"], found.metrics["train/loss"]) == (5, result["metrics"]["train/loss"])
    assert Path(found.checkpoint.path) == Path(result["path"], "checkpoints/step-5")
    assert [file.parent for file in Path().resolve().rglob(".metadata")] == [Path(found.checkpoint.path)]
