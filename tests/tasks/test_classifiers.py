"""Labelled text and images against plain transformers, and their metrics against scikit-learn."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from mlflow import MlflowClient
from PIL import Image
from sklearn import metrics
from torch.nn import functional as F

import raytrain
from raytrain.data.prepare import prepare_data
from raytrain.data.sources import open_source
from tests.support.labelled import NAMES, RESNET, VIT, classifying, on_images, reviews, write_csv
from tests.support.parity import assert_same_result, layout
from tests.support.pretrained import train_here
from tests.support.ranks import train_on_ranks, verify_on_ranks
from tests.support.reference import Reference, assert_matches

ALL = "eval.metrics={f1: {type: f1}, p: {type: precision}, r: {type: recall, average: weighted}, auroc: {type: auroc}}"


def plain_loop(model, loss_of, after_step=lambda: None):
    optimizer, reference = torch.optim.SGD(model.train().parameters(), 0.1), Reference()
    for step in range(3):
        optimizer.zero_grad()
        (loss := loss_of(slice(4 * step, 4 * step + 4))).backward()
        reference.losses.append(loss.item())
        reference.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf).item())
        optimizer.step()
        after_step()
    reference.weights = model.eval().state_dict()
    return reference


def encoded(problem, rows):
    texts = [[row[key] for row in rows] for key in rows[0] if key != "LABEL"]
    labels = [row["LABEL"] for row in rows]
    targets = {
        "multi": lambda: [[float(name in label.split(";")) for name in NAMES] for label in labels],
        "regression": lambda: list(map(float, labels)),
    }.get(problem, lambda: list(map(NAMES.index, labels)))
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
    return {**tokenizer(*texts, padding=True, return_tensors="pt"), "labels": torch.tensor(targets())}


def bert():
    return transformers.AutoModelForSequenceClassification.from_pretrained("bert")


@pytest.mark.parametrize(
    ("problem", "text"),
    [
        ("single", "data=2 micro_batch_size=1"),
        ("pairs", "data=1"),
        ("multi", "data=2 shard=true"),
        ("regression", "data=1 micro_batch_size=2"),
        pytest.param("single", "pipeline=2", marks=pytest.mark.long),
        pytest.param("pairs", "tensor=2", marks=pytest.mark.long),
    ],
)
def test_text_matches_transformers_and_its_metrics_scikit_learn(problem, text):
    outcome = train_on_ranks(classifying(problem, *layout(text), *[ALL] * (problem != "regression")))
    model, rows = bert(), reviews(problem, 12)
    assert_matches(outcome, plain_loop(model, lambda some: model(**encoded(problem, rows[some])).loss))
    output = model(**(val := encoded(problem, reviews(problem, 15, seed=1))))
    logits, true, expected = output.logits.detach(), val["labels"], {"loss": output.loss.item()}
    if problem == "regression":
        expected["rmse"] = metrics.root_mean_squared_error(true, logits)
    else:
        chances, found = (logits.sigmoid(), logits > 0) if problem == "multi" else (logits.softmax(1), logits.argmax(1))
        expected["f1"] = metrics.f1_score(true, found, average="macro")
        expected["p"] = metrics.precision_score(true, found, average="macro", zero_division=0)
        expected["r"] = metrics.recall_score(true, found, average="weighted")
        expected["auroc"] = metrics.roc_auc_score(true, chances, multi_class="ovr")
    assert {name: outcome.series(f"val/{name}")[-1] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_class_weights():
    outcome = train_on_ranks(classifying("single", "loss.class_weights=balanced", *layout("data=2 micro_batch_size=1")))
    model, rows = bert(), reviews("single", 12)
    weights = torch.tensor([12 / 3 / sum(row["LABEL"] == name for row in rows) for name in NAMES])

    def loss_of(some):
        return F.cross_entropy(model(**(batch := encoded("single", rows[some]))).logits, batch["labels"], weights)

    assert_matches(outcome, plain_loop(model, loss_of))


def test_the_average_is_evaluated_and_exported():
    result = raytrain.submit(classifying("single", "train.ema=0.6"), debug=True, quiet=True)
    model, rows = bert(), reviews("single", 12)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.6))
    average.update_parameters(model)
    plain_loop(
        model, lambda some: model(**encoded("single", rows[some])).loss, lambda: average.update_parameters(model)
    )
    expected = average.eval()(**encoded("single", reviews("single", 15, seed=1))).loss.item()
    assert [result.metrics["val/loss"], raytrain.evaluate(result)["metrics"]["val/loss"]] == pytest.approx(
        [expected] * 2
    )
    raytrain.export(result, "out")
    exported = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    torch.testing.assert_close(exported.state_dict(), average.module.state_dict())
    assert list(exported.config.id2label.values()) == NAMES


def test_the_held_out_part_is_stratified():
    task = classifying("single", val_path=None, val_fraction=0.25)
    write_csv(
        "train.csv",
        [{"text": "good", "label": name} for name, count in zip(NAMES, (40, 8, 4), strict=True) for _ in range(count)],
    )
    source = open_source(task, prepare_data(task))
    assert Counter(source.val[row].note["label"] for row in range(len(source.val))) == {"007": 10, "None": 2, "=1+1": 1}


def test_the_monitor_decides_the_best_checkpoint_and_early_stopping():
    Path("own.py").write_text(
        "import torch, torchmetrics\n"
        "class Rising(torchmetrics.Metric):\n"
        "    values = iter([1.0, 3.0, 2.0, 2.5, 9.0])\n"
        "    def update(self, predictions, targets): pass\n"
        "    def compute(self): return torch.tensor(next(self.values))\n"
    )
    watching = "eval={every: 1, metrics: {own: {type: own.py:Rising}}, monitor: val/own, mode: max}"
    task = classifying("single", watching, "train={max_steps: 9, early_stopping: {patience: 2}}", "tracking.mlflow={}")
    outcome = train_here(task)
    assert (outcome.series("val/own"), outcome.run.best_checkpoint()) == ([1, 3, 2, 2.5], 2)
    client, run_id = MlflowClient(f"sqlite:///{Path.cwd()}/runs/mlflow.db"), outcome.run.result().mlflow_run_id
    assert Image.open(client.download_artifacts(run_id, "tables/confusion-matrix-step-4.png")).width > 100
    matrix = json.loads(outcome.run.table_file("confusion-matrix", 4).read())
    assert (matrix["columns"], list(map(sum, matrix["data"]))) == (NAMES, [6, 6, 3])
    inputs = client.get_run(run_id).inputs.dataset_inputs
    assert {(one.dataset.name, one.tags[0].value) for one in inputs} == {
        ("train.csv", "training"),
        ("val.csv", "validation"),
    }


@pytest.mark.parametrize(
    ("config", "text"), [(VIT, "data=2 micro_batch_size=1"), (RESNET, "data=2")], ids=["vit", "resnet"]
)
def test_images_match_transformers(config, text):
    outcome = train_on_ranks(on_images(config, *layout(text)))
    model = transformers.AutoModelForImageClassification.from_pretrained("vision")
    files = sorted(Path("photos").glob("*/?.*"))
    processor = transformers.ViTImageProcessorPil.from_pretrained("vision")
    pixels = processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt").pixel_values
    labels = torch.tensor([NAMES.index(file.parent.name) for file in files])
    assert_matches(outcome, plain_loop(model, lambda some: model(pixels[some], labels=labels[some]).loss))


def test_augmentation_follows_the_sample_and_the_epoch():
    def trained(*overrides):
        augment = ["random_resized_crop", "horizontal_flip", "vertical_flip", "color_jitter"]
        return train_on_ranks(on_images(VIT, "train.max_steps=4", "optimizer.lr=0", *overrides, augment=augment))

    alone = trained()
    assert_same_result(trained("parallel.data=2", "data.workers=1").result(), alone.result())
    assert alone.series("train/loss")[0] != alone.series("train/loss")[3]  # the same images


def test_a_table_names_images_and_a_broken_one_is_named():
    task = on_images(VIT)
    rows = [
        {"file": str(file.relative_to("photos")), "label": file.parent.name}
        for file in sorted(Path("photos").glob("*/?.*"))
    ]
    listed = raytrain.load("experiment.yaml", f"data.path={write_csv('photos/all.csv', rows)}")
    assert prepare_data(listed).fingerprint == prepare_data(task).fingerprint
    (broken := Path("photos/None/0.jpg")).write_bytes(broken.read_bytes()[:-60])
    for one, place in ((task, r"None/0\.jpg"), (listed, r"all\.csv:8")):
        with pytest.raises(raytrain.InputError, match=f"{place}: this image cannot be read"):
            prepare_data(one)


@pytest.mark.long
@pytest.mark.hub
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_published_models_pass_verify(name, from_the_hub):
    task = on_images(VIT, f"model.pretrained={from_the_hub(name)}", "parallel.data=2", "optimizer.lr=0.001")
    assert verify_on_ranks(task, steps=2).matches
