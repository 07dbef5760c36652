"""Two Ray nodes that share nothing but a network. `make test-machines` runs this, as root.

S3_SERVER may name SeaweedFS's `weed` program, to stand in place of moto. MLFLOW_DATABASE may name a PostgreSQL database
that is reached through a socket file.
"""

import json
import os
import secrets
import sys
from functools import partial
from pathlib import Path

import pytest

from raytrain.core.quiet import environment
from tests.support.command import COMMAND, wait_until
from tests.support.experiments import experiment, write
from tests.support.labelled import VIT, classifying, on_images
from tests.support.namespaces import ADDRESSES, network
from tests.support.post_training import post_training
from tests.support.pretrained import train_here
from tests.support.ranks import train_on_ranks
from tests.support.services import mlflow_command, s3_environment

pytestmark = [pytest.mark.machines, pytest.mark.timeout(1200)]

HUB, HEAD, NODE = ADDRESSES.values()
ADDRESS, STORE, MLFLOW = f"http://{HEAD}:8265", f"http://{HUB}:8333", f"http://{HUB}:5000"
TEXT = {"model": {"layers": 2, "hidden": 32}, "data": {"path": "corpus.txt", "tokenizer": "char", "seq_len": 16}}
THERE = {"storage": "s3://bucket/runs", "tracking": {"mlflow": {"tracking_uri": MLFLOW}}}
PAUSE = "import time\nclass Pause:\n    def on_step_start(self, training):\n        time.sleep(0.2)\n"
MAKE_BUCKET = (
    "import pyarrow.fs as fs; fs.FileSystem.from_uri('s3://bucket?allow_bucket_creation=true')[0].create_dir('bucket')"
)
RAY = ["env", "-u", "GLOO_SOCKET_IFNAME"]  # the workers choose it
RAY += [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1", "--object-store-memory=100000000"]


def start_node(net, folder):
    net.start("node", "node", *RAY, f"--address={HEAD}:6379", f"--node-ip-address={NODE}")
    wait_until(lambda: "Ray runtime started" in (folder / "node.log").read_text())


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    folder, token = (
        tmp_path_factory.mktemp("machines"),
        {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()},
    )
    # This lets Ray leave loopback. These machines have no route to anywhere but one another.
    direct = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "no_proxy": "*"}
    variables = (
        s3_environment(STORE) | token | direct | {"XDG_CACHE_HOME": "", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    )
    with environment(variables), network(folder) as net:

        def succeeds(*command):
            return net.run(*command, status=None).returncode == 0

        store = [sys.executable, "-m", "moto.server", "-H", HUB, "-p", 8333]
        if weed := os.environ.get("S3_SERVER"):
            store = [weed, "server", "-s3", f"-ip={HUB}", f"-dir={folder}", "-master.telemetry=false", "-volume.max=50"]
        net.start("hub", "s3", *store)
        database = os.environ.get("MLFLOW_DATABASE", f"sqlite:///{folder}/mlflow.db")
        net.start("hub", "mlflow", *mlflow_command(HUB, 5000, database, folder / "artifacts"))
        net.start("head", "head", *RAY, "--head", f"--node-ip-address={HEAD}", f"--dashboard-host={HEAD}")
        wait_until(lambda: "Ray runtime started" in (folder / "head.log").read_text())
        net.start_node = partial(start_node, net, folder)
        net.start_node()
        wait_until(lambda: succeeds(sys.executable, "-c", MAKE_BUCKET), pause_s=2)
        yield net


@pytest.fixture(autouse=True)
def _project():
    Path("corpus.txt").write_text("".join(f"{number} is {number % 7} in sevens. " for number in range(300)))
    Path("pause.py").write_text(PAUSE)


def command(machines, *arguments):
    return json.loads(machines.run(*COMMAND, *arguments, "--json").stdout)


def losses_in_mlflow(machines, result):
    history = f"MlflowClient({MLFLOW!r}).get_metric_history({result['mlflow_run_id']!r}, 'train/loss')"
    script = f"from mlflow import MlflowClient; print([p.value for p in sorted({history}, key=lambda p: p.step)])"
    return json.loads(machines.run(sys.executable, "-c", script).stdout.splitlines()[-1])


def test_the_doctor_finds_both_nodes_well(machines):
    report = command(machines, "doctor", write(**TEXT, **THERE), "parallel.data=2", "--address", ADDRESS)
    assert "2 workers on 2 nodes" in report["findings"][-1]["text"]


@pytest.mark.parametrize("axis", ["pipeline", "data"])
def test_a_job_across_them_matches_the_local_result(machines, axis):
    file = write(name=f"{axis}.yaml", callbacks=[{"type": "pause.py:Pause"}], **TEXT, **THERE)
    result = command(machines, "submit", file, f"parallel.{axis}=2", "--address", ADDRESS)
    local = train_on_ranks(experiment(**TEXT))
    assert losses_in_mlflow(machines, result) == pytest.approx(local.series("train/loss"), rel=1e-5)
    evaluated = command(machines, "eval", result["path"])["metrics"]
    assert evaluated["val/loss"] == pytest.approx(local.series("val/loss")[-1], rel=1e-5)


TASKS = {
    "dpo": lambda: post_training("dpo", lora={}),
    "distill": lambda: post_training("distill"),
    "contrastive": lambda: post_training("contrastive"),
    "classification": lambda: classifying("single"),
    "images": lambda: on_images(VIT),
}


def send(machines, task, name, *arguments):
    file = write(f"{name}.yaml", task.public() | THERE | {"name": name})
    return command(machines, "submit", file, *arguments, "--address", ADDRESS)


@pytest.mark.parametrize("name", TASKS)
def test_each_task_trains_across_them_and_is_registered(machines, name):
    task = TASKS[name]()
    result = send(machines, task, name, f"parallel.{'pipeline' if name == 'dpo' else 'data'}=2")
    assert losses_in_mlflow(machines, result) == pytest.approx(train_here(task).series("train/loss"), rel=1e-5)
    assert command(machines, "export", name, "out", "--register", name)["registered"]


def test_a_corpus_is_streamed_from_the_store(machines):
    upload = "import boto3; boto3.client('s3').upload_file('corpus.txt', 'bucket', 'corpus.txt')"
    machines.run(sys.executable, "-c", upload)
    task = experiment("data.stream=true", "data.tokenizer=byte", **TEXT)
    result = send(machines, task, "stream", "data.path=s3://bucket/corpus.txt", "parallel.data=2")
    assert losses_in_mlflow(machines, result) == pytest.approx(train_here(task).series("train/loss"), rel=1e-5)


def test_grpo_loses_nothing_with_a_node_that_is_killed(machines):
    task = post_training("grpo", "train.max_steps=60", "optimizer.lr=0.002", "checkpoint.every=5")
    send(machines, task, "killed", "callbacks=[{type: 'pause.py:Pause'}]", "scaling.num_workers=[1,2]", "--detach")
    wait_until(lambda: "step 8/60" in machines.run(*COMMAND, "logs", "killed").stdout, pause_s=4)
    machines.kill("node")
    output = machines.run(*COMMAND, "logs", "killed", "-f").stdout
    machines.start_node()
    assert "Going on with 1 worker" in output, output
    result, unbroken = command(machines, "status", "killed"), train_here(task)
    assert (result["status"], result["restarts"]) == ("finished", 1), output
    assert losses_in_mlflow(machines, result) == pytest.approx(unbroken.series("train/loss"), rel=1e-4, abs=1e-6)
    assert result["metrics"]["val/reward"] == pytest.approx(unbroken.series("val/reward")[-1])


def test_a_folder_of_the_senders_is_no_storage(machines):
    done = machines.run(*COMMAND, "submit", write(**TEXT), "--address", ADDRESS, status=2)
    assert "the cluster does not see" in done.stderr


def test_cutting_a_node_off_ends_in_a_resume(machines):
    settings = ["train.max_steps=100", "optimizer.lr=0.01", "checkpoint.every=5"]
    file = write(name="cut.yaml", callbacks=[{"type": "pause.py:Pause"}], **TEXT, **THERE)
    command(machines, "submit", file, *settings, "scaling.num_workers=[1,2]", "--address", ADDRESS, "--detach")
    wait_until(lambda: "step 12/100" in machines.run(*COMMAND, "logs", "cut").stdout, pause_s=4)
    machines.ip("hub", "link set to-node down")
    output = machines.run(*COMMAND, "logs", "cut", "-f").stdout
    assert "Going on with 1 worker" in output, output

    result = command(machines, "status", "cut")
    assert (result["status"], result["restarts"]) == ("finished", 1)
    unbroken = train_on_ranks(experiment(*settings, **TEXT)).series("train/loss")
    assert losses_in_mlflow(machines, result) == pytest.approx(unbroken, rel=1e-4)
