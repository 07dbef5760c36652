"""What a job takes along, and the files that describe clusters."""

import json
import os
import re
import subprocess
import zipfile
from importlib.resources import files
from io import BytesIO
from pathlib import Path

import jsonschema
import pytest
import yaml

import raytrain
from raytrain.api.clusters import ray_job
from raytrain.config.sweep.variants import each_option
from raytrain.launch.remote.bundle import bundle_of, zipped
from raytrain.launch.remote.sending import MOST_BYTES
from tests.support.command import raytrain_command
from tests.support.experiments import LANGUAGE, ROOT, experiment, write
from tests.support.ranks import train_on_ranks

CLUSTER = ROOT / "cluster"
SECRET = "dummy-secret-value"
HELPER = """from torch import nn
def model(width):
    return nn.Sequential(nn.Embedding(256, width), nn.Linear(width, 256))
"""


def project(*overrides, **sections):
    for name, text in {
        "my project/nets/__init__.py": "",
        "my project/nets/tiny.py": "import helper\ndef make(notes):\n    return helper.model(int(open(notes).read()))",
        "my project/helper.py": HELPER,
        "my project/width.txt": "8",
        "my project/unrelated.py": "",
        "my project/.env": SECRET,
        "texts/a.txt": "some words " * 100,
        "texts/b.txt": "other words " * 100,
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    own = {
        "model": {"type": "nets.tiny:make", "args": {"notes": "width.txt"}},
        "data": {"path": "../texts/a*", "seq_len": 8},
    }
    return raytrain.load(write("my project/run.yaml", **(own | sections)), *overrides)


def sent(task):
    return sorted(os.path.relpath(file) for file in bundle_of(task, MOST_BYTES).files)


def unpacked(task):
    """The experiment as a node reads it, with the sender's files gone."""
    zipfile.ZipFile(BytesIO(zipped(bundle_of(task, MOST_BYTES).contents()))).extractall("node")
    Path("my project").rename("gone")
    Path("texts").rename("gone too")
    return raytrain.load("node/shipped.yaml")


def test_only_what_is_named_or_imported_is_sent_and_it_trains_the_same():
    task = project()
    code = [f"my project/{name}" for name in ("helper.py", "nets/__init__.py", "nets/tiny.py", "width.txt")]
    assert sent(task) == [*code, "texts/a.txt"]
    here = train_on_ranks(task)
    there = train_on_ranks(arrived := unpacked(task))
    assert there.series("train/loss") == here.series("train/loss")
    assert there.run.info()["identity"] == here.run.info()["identity"]
    assert arrived.public() == task.public()


def test_a_sweeps_options_are_sent_too():
    task = project(sweep={"parameters": {"data.path": {"grid": ["../texts/a.txt", "../texts/b.txt"]}}})
    assert sent(task)[-2:] == ["texts/a.txt", "texts/b.txt"]
    assert [Path(one.data.path).read_text()[:5] for one in each_option(unpacked(task))] == ["some ", "other"]


def test_an_edit_of_the_same_size_and_time_makes_another_bundle():
    task, helper = project(), Path("my project/width.txt")
    first, before = zipped(bundle_of(task, MOST_BYTES).contents()), helper.stat()
    assert zipped(bundle_of(task, MOST_BYTES).contents()) == first
    helper.write_text("9")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert zipped(bundle_of(task, MOST_BYTES).contents()) != first


@pytest.mark.parametrize("name", [".gitignore", ".rayignore"])
def test_an_ignored_file_is_refused_until_it_is_named(name):
    task = project()
    Path("my project", name).write_bytes(b"\xef\xbb\xbf*.txt\r\n")
    with pytest.raises(
        raytrain.ExperimentError, match=rf"model\.args\.notes: .*\{name} keeps .*width\.txt.*remote\.files"
    ):
        sent(task)
    assert "my project/width.txt" in sent(project(remote={"files": ["width.txt"]}))


def test_a_large_or_missing_file_is_refused_unless_the_nodes_have_it():
    with Path("large.txt").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    with pytest.raises(
        raytrain.ExperimentError, match=r"data\.path: .*large\.txt has 100 MiB\. Put it in an object store"
    ):
        sent(project("data.path=large.txt"))
    with pytest.raises(raytrain.ExperimentError, match=r"data\.path: no file matches /mnt/corpus.*remote\.shared"):
        sent(project("data.path=/mnt/corpus"))
    assert unpacked(project("data.path=/mnt/corpus", "remote.shared=[/mnt]")).data.path == "/mnt/corpus"


def test_variables_travel_by_name_and_requirements_by_line(monkeypatch):
    monkeypatch.setenv("DUMMY_TOKEN", SECRET)
    Path("needs.txt").write_text("# a comment\r\neinops==0.8\r\n\r\n")
    remote = ["remote.env=[HF_TOKEN]", "remote.pip=[timm]", "remote.requirements=needs.txt"]
    bundle = bundle_of(project("name=${env:DUMMY_TOKEN}", *remote), MOST_BYTES)
    assert (bundle.variables, bundle.requirements) == (["DUMMY_TOKEN", "HF_TOKEN"], ["einops==0.8", "timm"])
    assert not any(SECRET.encode() in content for content in bundle.contents().values())


def manifest(task, **options):
    defaults = {"secret": "raytrain", "claim": None, "fresh": False, "gpu": None, "gpus_per_node": 8}
    return ray_job(task, "raytrain:test", **(defaults | options))


def test_a_ray_job_is_sized_from_the_experiment_and_holds_no_secret(monkeypatch):
    monkeypatch.setenv("DUMMY_TOKEN", SECRET)
    arguments = [ROOT / "experiments/gpt3-overfit.yaml", CLUSTER / "overlays/gpu.yaml", "scaling.num_workers=64"]
    tracker = "tracking.mlflow.tracking_uri=https://me:${env:DUMMY_TOKEN}@mlflow.example"
    done = raytrain_command("kuberay", *arguments, tracker, "remote.env=[AWS_SECRET_ACCESS_KEY]")
    assert SECRET not in done.stdout + done.stderr
    job = yaml.safe_load(done.stdout)
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    (container,) = pod["containers"]
    assert (job["kind"], job["spec"]["backoffLimit"], group["replicas"]) == ("RayJob", 3, 8)
    assert (container["resources"]["limits"]["nvidia.com/gpu"], container["resources"]["limits"]["cpu"]) == ("8", "32")
    assert pod["volumes"][1]["emptyDir"] == {"medium": "Memory", "sizeLimit": "16Gi"}
    assert pod["terminationGracePeriodSeconds"] > 120  # 30 GiB to save
    references = [one["valueFrom"]["secretKeyRef"]["key"] for one in container["env"] if "valueFrom" in one]
    assert references == ["AWS_SECRET_ACCESS_KEY", "DUMMY_TOKEN"]


def test_a_ray_jobs_mounted_files_are_the_experiment():
    task = project("storage=s3://bucket/runs", "name=7 Dwarfs!", "parallel.data=2")
    job = manifest(task)
    template = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]
    for item in template["spec"]["volumes"][0]["downwardAPI"]["items"]:
        (file := Path("pod", item["path"])).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(template["metadata"]["annotations"][item["fieldRef"]["fieldPath"].split("'")[1]])
    arrived = raytrain.load(job["spec"]["entrypoint"].split()[-1].replace("/raytrain-job", "pod"))
    assert arrived.public() == task.public() | {"scaling": task.public()["scaling"] | {"num_workers": 2}}
    assert Path(arrived.working_dir, "width.txt").read_text() == "8"
    assert job["metadata"]["name"] == "raytrain-7-dwarfs"
    assert job == manifest(task) != manifest(task, fresh=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [("storage=runs", "pods share no folder"), ("storage=s3://key:secret@bucket/runs", "holds no credentials")],
)
def test_what_a_manifest_cannot_hold_is_refused(override, message):
    with pytest.raises(raytrain.ExperimentError, match=message) as refusal:
        manifest(experiment(override))
    assert "key:secret" not in str(refusal.value)


def test_manifests_pass_kuberays_schema():
    if not (file := os.environ.get("RAYJOB_SCHEMA")):
        pytest.skip("RAYJOB_SCHEMA names a JSON file with the openAPIV3Schema of KubeRay's RayJob")

    def closed(schema):
        inner = {key: closed(value) for key, value in schema.items()} if isinstance(schema, dict) else schema
        is_object = isinstance(schema, dict) and schema.get("type") == "object" and "properties" in schema
        return {"additionalProperties": False} | inner if is_object else inner

    schema = closed(json.loads(Path(file).read_text()))
    rich = ["storage=/mnt/runs", "remote={shared: [/mnt], pip: [timm], env: [HF_TOKEN]}", "scaling.num_workers=[2,8]"]
    jsonschema.validate(
        manifest(project(*rich, "scaling={use_gpu: true, resources_per_worker: {nic: 1}}"), gpu="L4", claim="disk"),
        schema,
    )
    standing = yaml.safe_load((CLUSTER / "kuberay/raycluster.yaml").read_text())
    jsonschema.validate(standing["spec"], schema["properties"]["spec"]["properties"]["rayClusterSpec"])
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"spec": {"entrypoint": "true", "retries": 3}}, schema)


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_launcher_files_pass_rays_schema(cloud):
    config = yaml.safe_load((CLUSTER / f"launcher/{cloud}.yaml").read_text())
    jsonschema.validate(config, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text()))
    assert config["provider"]["use_internal_ips"]
    assert "dashboard-host" not in str(config)


@pytest.mark.parametrize("overlay", sorted((CLUSTER / "overlays").iterdir()), ids=lambda file: file.stem)
def test_overlays_change_only_where_it_runs(overlay):
    plain = raytrain.load(file := write(base=LANGUAGE | {"train": {"max_steps": 1, "global_batch_size": 32}})).public()
    changed = {key for key, value in raytrain.load(file, overlay).public().items() if value != plain[key]}
    assert {"scaling"} <= changed <= {"scaling", "storage", "tracking"}


def test_compose_opens_its_ports_to_this_machine_only():
    services = yaml.safe_load((CLUSTER / "compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert len(ports) == 3
    assert all(port.startswith("127.0.0.1:") for port in ports)


def test_the_slurm_script_parses_and_the_files_name_the_tested_ray():
    subprocess.run(["bash", "-n", CLUSTER / "slurm.sbatch"], check=True)
    (tested,) = re.findall(r"^ray==(.+)", (ROOT / "constraints.txt").read_text(), re.M)
    assert f"rayVersion: {tested}\n" in (CLUSTER / "kuberay/raycluster.yaml").read_text()
