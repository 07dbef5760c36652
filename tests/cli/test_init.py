"""`raytrain init`: its templates, and Axolotl's files."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import raytrain
from raytrain.cli.main import app
from raytrain.config.templates import NAMES
from raytrain.core.text import first_line
from tests.support.chats import tiny_pretrained
from tests.support.experiments import HF_LLAMA, experiment
from tests.support.labelled import VIT, on_images

AXOLOTL = """
base_model: ./pretrained
model_type: LlamaForCausalLM
load_in_8bit: false
strict: false
datasets:
  - path: data/a.jsonl
    type: alpaca
dataset_prepared_path: last_run_prepared
val_set_size: 0.25
output_dir: ./outputs/lora
adapter: lora
lora_model_dir:
sequence_len: 90
sample_packing: false
lora_r: 4
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true
wandb_project:
gradient_accumulation_steps: 2
micro_batch_size: 2
num_epochs: 2
optimizer: adamw_bnb_8bit
learning_rate: 2e-4
bf16: auto
gradient_checkpointing: true
flash_attention: true
neftune_noise_alpha: 5
evals_per_epoch: 4
special_tokens:
  pad_token: "<|end_of_text|>"
"""


def init(*arguments, status=0):
    done = CliRunner().invoke(app, ["init", *arguments, "--json"])
    assert done.exit_code == status, done.output
    return json.loads(done.stdout)


def converted(text):
    Path("axolotl.yaml").write_text(text)
    notes = init("here/tune.yaml", "--from", "axolotl.yaml")["notes"]
    return raytrain.load("here/tune.yaml"), "\n".join(notes)


@pytest.mark.parametrize("name", NAMES)
def test_a_template_is_valid(name):
    init(f"new/{name}.yaml", "--template", name)
    task = raytrain.load(f"new/{name}.yaml")
    assert name in (task.loss.type, task.data.type) or task.data.stream
    assert "*" in task.data.path or Path(task.data.path).exists()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", NAMES)
def test_a_template_trains_on_its_examples(name):
    on_images(VIT), tiny_pretrained("llama", max_position_embeddings=1024)
    init("new/a.yaml", "--template", name)
    small = {"distill": ["loss.teacher=pretrained", "data.tokenizer=pretrained"], "images": ["model.pretrained=vision"]}
    own = small.get(name, [] if name in ("text", "stream") else ["model.pretrained=pretrained"])
    task = raytrain.load("new/a.yaml", *own, "train={max_steps: 1, epochs: null}", "tracking.mlflow=false")
    assert raytrain.submit(task, debug=True, quiet=True).metrics["val/loss"] is not None


def test_a_file_of_the_users_is_not_overwritten():
    Path("examples.jsonl").write_text("mine")
    assert "was there already" in init("--template", "dpo")["notes"][0]
    assert Path("examples.jsonl").read_text() == "mine"
    assert "Did you mean `grpo`" in init("b.yaml", "--template", "gpro", status=2)["error"]


def test_an_axolotl_file_becomes_an_experiment_that_trains():
    tiny_pretrained("llama"), Path("data").mkdir()
    Path("data/a.jsonl").write_text('{"instruction": "Say", "input": "a", "output": "b"}\n' * 8)
    task, notes = converted(AXOLOTL)
    assert (task.model.lora.rank, task.model.lora.alpha, task.model.lora.dropout) == (4, 16, 0.05)
    assert (task.train.global_batch_size, task.train.epochs, task.optimizer.lr, task.data.seq_len) == (4, 2, 2e-4, 90)
    assert (task.seed, task.train.max_grad_norm, task.lr_scheduler.type, task.lr_scheduler.warmup) == (
        42,
        1,
        "cosine",
        0.03,
    )
    assert all(key in notes for key in ("neftune_noise_alpha", "adamw_bnb_8bit", "special_tokens", "evals_per_epoch"))
    assert "--storage" in notes and "To fix" not in notes and "load_in_8bit" not in notes
    result = raytrain.submit(raytrain.load("here/tune.yaml", "tracking.mlflow=false"), debug=True, quiet=True)
    assert (result.step, result.path) == (3, str(Path("outputs/lora/tune/1").absolute()))
    with pytest.raises(raytrain.ExperimentError, match=r"^[^\n]*raytrain init --from axolotl\.yaml$"):
        raytrain.load("axolotl.yaml")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            "datasets: [{path: a/b, type: chatml.intel}]\nrl: dpo\nrl_beta: 0.3",
            {"loss.beta": 0.3, "data.type": "preference"},
        ),
        (
            "pretraining_dataset: [{path: a/b, name: en, type: pretrain}]\nmax_steps: 9",
            {"data.stream": True, "data.subset": "en"},
        ),
        (
            "datasets: [{path: a/b, type: completion, field: body}]\nadapter: qlora",
            {"model.quantize": "nf4", "data.type": "text"},
        ),
        (
            "datasets: [{path: a/b, type: chat_template}, {path: c.jsonl, type: chat_template}]\nchat_template: chatml",
            {"data.chat_template": "chatml", "data.val_fraction": 0, "data.seq_len": 512},
        ),
        (
            "datasets: [{path: a/b}]\nrl: grpo\nmicro_batch_size: 16\n"
            "trl: {reward_funcs: [own.good], num_generations: 4}",
            {"train.global_batch_size": 4, "loss.num_generations": 4},
        ),
    ],
)
def test_axolotls_other_jobs(lines, expected):
    task, _ = converted(f"base_model: org/model\nlearning_rate: 1e-5\n{lines}\n")
    assert {key: task.public()[key.split(".")[0]][key.split(".")[1]] for key in expected} == expected


@pytest.mark.parametrize(
    "line", ["datasets: 5", "datasets: [{type: alpaca}]", "datasets: [{path: a}]\nmax_steps: many"]
)
def test_a_broken_axolotl_file_is_named(line):
    Path("axolotl.yaml").write_text(f"base_model: org/model\n{line}\n")
    assert re.match(r"axolotl\.yaml: `(datasets|max_steps)`", init("--from", "axolotl.yaml", status=2)["error"])


@pytest.mark.parametrize(
    "override",
    ["optimizer=adamw_bnb_8bit", "optimizer=lion", "lr_scheduler=cosine_with_restarts", "loss=bce", "model=big"],
)
def test_a_suggested_type_is_one_that_is_taken(override):
    with pytest.raises(raytrain.ExperimentError) as caught:
        experiment(override)
    section, value = re.search(r"For example: `(\w+): (.*)`", str(caught.value)).groups()
    assert experiment(f"{section}={value}")


def test_an_error_of_transformers_keeps_its_reason():
    with pytest.raises(raytrain.InputError, match="not a multiple of the number of attention heads"):
        raytrain.plan(experiment(model={"type": "hf", "config": HF_LLAMA | {"hidden_size": 30}}), quiet=True)
    assert first_line(ValueError("Field 'a':\n  is wrong\nand more")) == "Field 'a': is wrong."
