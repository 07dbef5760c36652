"""Runs and the token cache in an S3 store."""

import os
import shutil
import uuid
from pathlib import Path

import pytest

import raytrain
from raytrain.core import retrying
from raytrain.core.storage import Location
from raytrain.data import corpus
from raytrain.data.corpus import Corpus
from raytrain.data.prepare import prepare_data
from raytrain.data.tokenizing import Tokenizing
from tests.support.experiments import experiment
from tests.support.ranks import train_on_ranks
from tests.support.services import Gateway, s3_environment, s3_server

TEXT = {"model": {"layers": 2, "hidden": 32}, "data": {"path": "corpus.txt", "tokenizer": "char", "seq_len": 16}}


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def gateway(port, monkeypatch):
    with Gateway(port) as gateway:
        for name, value in s3_environment(f"http://127.0.0.1:{gateway.server_port}").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
        Path("corpus.txt").write_text("".join(f"{number} is {number % 7} in sevens. " for number in range(300)))
        yield gateway
        gateway.shutdown()


@pytest.fixture
def storage(gateway):
    return f"s3://bucket/{uuid.uuid4().hex}"


def test_a_run_resumes_on_another_layout_and_machine_and_is_used_from_the_store(storage, gateway):
    train_on_ranks(experiment(f"storage={storage}", "parallel.pipeline=2", **TEXT), stop_at=2)
    shutil.rmtree("cache")
    resumed = train_on_ranks(
        experiment(f"storage={storage}", "parallel.data=2", "checkpoint.keep=1", **TEXT), fresh=False
    )
    unbroken = train_on_ranks(experiment(**TEXT))
    assert resumed.series("train/loss") == pytest.approx(unbroken.series("train/loss"), rel=1e-5)
    assert resumed.run.checkpoints.steps() == [5]

    stored, local = resumed.run.location.uri, str(unbroken.run.location)
    assert raytrain.evaluate(stored)["metrics"]["val/loss"] == pytest.approx(unbroken.series("val/loss")[-1], rel=1e-5)
    assert [*raytrain.generate(stored, "1", temperature=0)] == [*raytrain.generate(local, "1", temperature=0)]
    raytrain.export(stored, "exported")
    assert Path("exported/model.safetensors").is_file()
    assert not any("x-amz-copy-source" in map(str.lower, headers) for _, _, headers in gateway.requests)


def test_a_node_fetches_only_the_shards_that_it_reads_and_those_once(storage, gateway, monkeypatch):
    monkeypatch.setattr(corpus, "SHARD_LENGTH", 1000)
    task = experiment(f"storage={storage}", **TEXT)
    (part,) = prepare_data(task).parts
    whole = Corpus(part.train).tokens.read()

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another node").absolute()))
    gateway.requests.clear()
    for _ in range(2):
        assert (Corpus(part.train).tokens.read(2500, 3500) == whole[2500:3500]).all()
    fetched = [path.rpartition("/")[2] for method, path, _ in gateway.requests if method == "GET"]
    assert fetched == ["corpus.json", "tokens-00002.bin", "tokens-00003.bin"]

    monkeypatch.setattr(Tokenizing, "_reader", lambda *_: pytest.fail("it has tokenized again"))
    assert prepare_data(task).parts == (part,)


def test_text_is_read_from_the_store(storage):
    (Location(storage) / "texts" / "corpus.txt").write(Path("corpus.txt").read_bytes())
    local = prepare_data(experiment(**TEXT))
    for path in ("texts", "texts/*.txt"):
        assert prepare_data(experiment(f"data.path={storage}/{path}", **TEXT)).fingerprint == local.fingerprint


def test_passing_errors_are_outlasted(storage, gateway):
    file, content = Location(storage) / "folder" / "file", os.urandom(100_000)

    def write_as_a_stream():
        with file.open_writer() as writer:
            writer.write(content)

    steps = [write_as_a_stream, file.exists, file.parent.children, file.read, file.remove, file.exists]
    results = []
    for step in steps:
        gateway.failures_left = 12  # more than the S3 library's own tries
        results.append(step())
        assert gateway.failures_left == 0
    assert results == [None, True, [file], content, None, False]


def test_a_write_that_fails_midway_leaves_no_file(storage):
    with pytest.raises(ZeroDivisionError), (Location(storage) / "file").open_writer() as writer:
        writer.write(b"half" * (1 // 0))
    assert not (Location(storage) / "file").exists()


def test_lasting_errors_are_not_retried(gateway, monkeypatch):
    monkeypatch.setattr(retrying.time, "sleep", lambda _: pytest.fail("it has been retried"))
    with pytest.raises(raytrain.ExperimentError, match=r"storage: .*cannot be written to.*that its bucket exists"):
        raytrain.submit(experiment("storage=s3://no-such-bucket/runs"), quiet=True)
