"""`raytrain predict`, the registered pyfunc and lm-evaluation-harness, against transformers on the export."""

import base64
import csv
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import mlflow
import pandas
import pytest
import requests
import torch
import transformers
from PIL import Image

import raytrain
from raytrain.core.quiet import environment
from tests.support.chats import on_chats
from tests.support.command import kill_with_descendants, raytrain_command, started, wait_until
from tests.support.experiments import experiment, regression, write
from tests.support.labelled import NAMES, VIT, classifying, on_images, reviews, write_csv
from tests.support.post_training import post_training
from tests.support.user_code import Regressor

TRACKED = "tracking.mlflow={}"


def trained(task):
    return raytrain.submit(task, debug=True, quiet=True)


def predictions(result, data, *overrides, **options):
    raytrain.predict(result, data, "out.jsonl", *overrides, **options)
    return [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()]


def registered(result, **options):
    uri = raytrain.export(result, "out", register="model", overwrite=True, **options)["registered"]
    client = mlflow.MlflowClient(f"sqlite:///{Path.cwd()}/runs/mlflow.db")
    return client.get_model_version("model", uri.rpartition("/")[2]).source


def served(result, rows, params=None, **options):
    model = mlflow.pyfunc.load_model(registered(result, **options))
    assert len(model.predict(model.input_example)) == 1
    return model.predict(pandas.DataFrame(rows), params)["prediction"].tolist()


def test_labels_keep_their_names_and_rows_their_order():
    result, rows = trained(classifying("pairs", TRACKED, "optimizer.lr=0.001")), reviews("pairs", 300, seed=2)
    texts = [{"text": row["Text"], "text_pair": row["text_pair"]} for row in rows]
    found = served(result, texts)
    expected = [one["label"] for one in transformers.pipeline("text-classification", "out")(texts)]
    assert found == predictions(result, write_csv("new.csv", rows), batch_size=7) == expected
    assert len(set(expected)) > 1 and set(expected) <= set(NAMES)
    assert "raytrain" not in Path(registered(result).removeprefix("file://"), "requirements.txt").read_text()


def test_every_format_has_the_rows_and_no_formula():
    result = trained(classifying("regression"))
    rows = [{"=id": "-1", "text": "=cmd()"}, {"=id": "007", "text": " @good\nfilm"}, {"=id": "+a", "text": "-bad"}]
    expected = predictions(result, write_csv("new.csv", rows))
    for name, read in (
        ("a.parquet", pandas.read_parquet),
        ("a.json", lambda file: pandas.read_json(file, dtype=False)),
    ):
        raytrain.predict(result, "new.csv", name)
        assert read(name).drop(columns="prediction").to_dict("records") == rows
        assert read(name)["prediction"].tolist() == pytest.approx(expected)
    raytrain.predict(result, "new.csv", "a.csv")
    with Path("a.csv").open(newline="") as file:
        cells = [row[:2] for row in csv.reader(file)]
    assert cells == [["'=id", "text"], ["-1", "'=cmd()"], ["007", "' @good\nfilm"], ["'+a", "'-bad"]]

    before = Path("a.csv").read_bytes()
    write_csv("new.csv", [*rows, {"=id": "4", "text": ""}])
    for output, fault in (
        ("a.csv", r"new\.csv:6: its `text` is empty"),
        ("new.csv", "among the data"),
        ("a.xlsx", "no table"),
    ):
        with pytest.raises(raytrain.InputError, match=fault):
            raytrain.predict(result, "new.csv", output)
    assert Path("a.csv").read_bytes() == before
    assert predictions(result, "new.csv", "data.on_bad_row=skip") == pytest.approx([*expected, None])


def test_images():
    result, files = trained(on_images(VIT, TRACKED)), sorted(Path("photos").glob("*/?.*"))
    found = served(result, [{"image": file.read_bytes()} for file in files])
    processor, model = transformers.ViTImageProcessorPil.from_pretrained("out"), raytrain.load_model(result)
    logits = model(**processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")).logits
    assert found == predictions(result, "photos") == [NAMES[number] for number in logits.argmax(1)]


def test_embeddings_of_an_adapter():
    result, texts = trained(post_training("contrastive", TRACKED, lora={})), [{"text": "a"}, {"text": "a longer one"}]
    found, tokenizer = served(result, texts, adapter=True), transformers.AutoTokenizer.from_pretrained("out")
    tokens = (tokenizer(one["text"], return_tensors="pt").input_ids for one in texts)
    expected = torch.cat([raytrain.load_model(result)(row).last_hidden_state.mean(1) for row in tokens])
    for vectors in (found, predictions(result, write_csv("new.csv", texts))):
        torch.testing.assert_close(torch.tensor(vectors), expected, rtol=1e-4, atol=1e-5)


def test_answers_are_those_of_generate():
    result = trained(on_chats(TRACKED, "optimizer={type: adamw, lr: 0.01}", "train.max_steps=40"))
    rows = [{"prompt": "red?"}, {"prompt": "what is white?"}, {"prompt": "and black at some length?"}]
    expected = ["".join(raytrain.generate(result, row["prompt"], temperature=0, max_tokens=6)) for row in rows]
    assert served(result, rows, {"max_new_tokens": 6}) == expected and expected[0] == "fire"
    assert predictions(result, write_csv("new.csv", rows), max_tokens=6) == expected


def test_a_type_may_be_a_class_and_a_result_stands_for_its_run():
    expected = trained(task := regression())
    named = raytrain.load("experiment.yaml", {"name": "named", "model.type": Regressor, "optimizer.lr": 0.05})
    built = raytrain.Experiment(**task.model_dump(exclude_unset=True) | {"name": "built", "model": {"type": Regressor}})
    results = [trained(named), trained(built)]
    assert [one.metrics["val/loss"] for one in results] == [expected.metrics["val/loss"]] * 2
    assert type(raytrain.load_model(results[0])).__name__ == "Regressor"
    with pytest.raises(raytrain.InputError, match="top level"):
        raytrain.load("experiment.yaml", {"model.type": lambda: None})
    with pytest.raises(raytrain.InputError, match="load_model"):
        raytrain.predict(expected, "new.csv", "out.csv")


def test_a_task_of_lm_eval_is_scored_and_recorded():
    Path("text.txt").write_text("abcd efgh " * 200)
    task = experiment(TRACKED, "checkpoint.every=3", model={"hidden": 32}, data={"path": "text.txt", "seq_len": 32})
    result, rows = trained(task), [{"start": "abc", "ends": ["d", "x"], "gold": gold} for gold in (0, 0, 0, 1)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    harness = {"task": "letters", "dataset_path": "json", "dataset_kwargs": {"data_files": "rows.jsonl"}}
    harness |= {"test_split": "train", "output_type": "multiple_choice", "target_delimiter": ""}
    harness |= {"doc_to_text": "start", "doc_to_choice": "ends", "doc_to_target": "gold"}
    write("tasks/letters.yaml", harness | {"metric_list": [{"metric": "acc"}]})
    logits = raytrain.load_model(result, checkpoint=3)(torch.tensor([list(b"abc")]))[0, -1]
    assert logits[ord("d")] > logits[ord("x")]
    assert raytrain.evaluate(result, tasks="tasks/letters.yaml", checkpoint=3)["metrics"]["lm_eval/letters/acc"] == 0.75
    lines = [json.loads(line) for line in Path(result.path, "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], "lm_eval/letters/acc" in line) for line in lines[2:5]] == [(3, False), (3, True), (4, False)]
    client = mlflow.MlflowClient(f"sqlite:///{Path.cwd()}/runs/mlflow.db")
    (point,) = client.get_metric_history(result.mlflow_run_id, "lm_eval/letters/acc")
    assert (point.step, point.value, client.get_run(result.mlflow_run_id).info.status) == (3, 0.75, "FINISHED")


@pytest.mark.long
@pytest.mark.ray
def test_ray_data_gives_the_same_predictions():
    result = trained(classifying("single", "optimizer.lr=0.001"))
    expected = predictions(result, write_csv("new.csv", reviews("single", 700, seed=2)))
    raytrain_command("predict", "experiment", "--data", "new.csv", "--output", "ray.jsonl", "--on", "cluster")
    assert Path("ray.jsonl").read_text() == Path("out.jsonl").read_text() and len(set(expected)) > 1


@pytest.mark.long
@pytest.mark.parametrize("kind", ["text", "images", "embeddings", "generation"])
def test_mlflow_serves_it_without_raytrain(kind):
    make = {
        "text": lambda: classifying("single", TRACKED),
        "images": lambda: on_images(VIT, TRACKED),
        "embeddings": lambda: post_training("contrastive", TRACKED),
        "generation": lambda: on_chats(TRACKED),
    }
    result, rows = trained(make[kind]()), [{"prompt" if kind == "generation" else "text": "very good"}]
    if kind == "images":
        rows = [{"image": base64.b64encode(Path("photos/None/1.png").read_bytes()).decode()}]
    expected = served(result, [{"image": base64.b64decode(rows[0]["image"])}] if kind == "images" else rows)
    Path("raytrain.py").write_text("raise ImportError")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", registered(result), "--env-manager", "local"]

    def answer():
        assert server.poll() is None
        with suppress(requests.ConnectionError):
            return requests.post(
                f"http://127.0.0.1:{port}/invocations", json={"dataframe_records": rows}, timeout=60
            ).json()

    variables = {"PYTHONPATH": str(Path.cwd()), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with environment(variables), started([*command, "--host", "127.0.0.1", "--port", str(port)]) as server:
        found = wait_until(answer, pause_s=1)
        kill_with_descendants(server.pid)
    assert found["predictions"][0]["prediction"] == (
        pytest.approx(expected[0], abs=1e-5) if kind == "embeddings" else expected[0]
    )
