"""eval, generate and export, from checkpoints of any layout."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

import raytrain
from raytrain.core.errors import InputError, RaytrainError
from raytrain.inference import restoring
from raytrain.inference.export import hugging_face
from raytrain.inference.generation import Prompt, prompt_tokens
from raytrain.inference.trained import TrainedModel
from raytrain.models.generation import Sampling, generate
from raytrain.tensors import devices
from tests.data.test_chat import first_batch
from tests.support.chats import CHATML, PAIRS, on_chats, tiny_pretrained
from tests.support.command import TIMEOUT_S, raytrain_command
from tests.support.experiments import HF_LLAMA, HF_T5, LLAMA, ROOT, experiment, random_model, regression
from tests.support.pretrained import train_here
from tests.support.ranks import train_on_ranks
from tests.support.reference import initial_model
from tests.support.user_code import Regressor

OVERFIT = ["optimizer={type: adamw, lr: 1e-2}", "train={max_steps: 80, global_batch_size: 4}"]


def without_raytrain(prompt, *folders):
    subprocess.run(
        [sys.executable, ROOT / "tests/support/without_raytrain.py", prompt, *folders], check=True, timeout=TIMEOUT_S
    )
    return torch.load("loaded.pt")


def greedy(run, prompt, **options):
    return "".join(raytrain.generate(run, prompt, temperature=0, max_tokens=20, **options))


def on_text(*overrides, model):
    Path("a.txt").write_text("the café opens at nine. " * 40)
    return experiment(
        *overrides, model=model, data={"type": "text", "path": "a.txt", "tokenizer": "char", "seq_len": 32}
    )


@pytest.mark.long
def test_every_kind_of_export_is_the_trained_model():
    gpt2, llama = ({"pretrained": tiny_pretrained(kind, kind)} for kind in ("gpt2", "llama"))
    tasks = {
        "sharded": on_text("parallel={data: 2, shard: true}", model={"type": "gpt", "hidden": 32, "bias": False}),
        "compiled": on_text("parallel.tensor=2", "performance.compile=true", model={"type": "llama", "hidden": 32}),
        "pipelined": on_chats("parallel.pipeline=2", model={"type": "hf", "config": HF_LLAMA | {"vocab_size": 257}}),
        "fused": on_chats("parallel.pipeline=2", model=gpt2 | {"lora": {"targets": ["query", "value", "up"]}}),
        "adapted": on_chats(model=llama | {"lora": {"alpha": 5}}),
        "theirs": on_chats(model=gpt2 | {"type": "hf", "lora": {}}),
    }
    tasks = {name: task.model_copy(update={"name": name}) for name, task in tasks.items()}
    outcomes = {name: train_on_ranks(task) for name, task in tasks.items()}
    adapters = [
        raytrain.export(name, f"{name}-adapter", adapter=True)["path"] for name in ("fused", "adapted", "theirs")
    ]
    loaded = without_raytrain("the café", *(raytrain.export(name, name)["path"] for name in tasks), *adapters)

    for folder, found in loaded.items():
        name = Path(folder).name.removesuffix("-adapter")
        model = initial_model(tasks[name], outcomes[name].plan.data.vocab_size).eval()
        model.load_state_dict(outcomes[name].weights(), strict=False)
        output = model(found["prompt"])
        torch.testing.assert_close(found["logits"], getattr(output, "logits", output), rtol=1e-4, atol=1e-4)
        assert found["prompt"][0].tolist() == prompt_tokens(
            TrainedModel.of(outcomes[name].run, "latest"), Prompt("the café")
        )
        assert found["text"] == greedy(name, "the café")


@pytest.mark.long
def test_with_the_end_token_as_padding_an_answer_ends_and_prompts_have_the_ids_of_training():
    model = {"type": "llama", "pretrained": tiny_pretrained("llama")}
    task = on_chats(*OVERFIT, model=model, chat_template="{{ bos_token }}" + CHATML)
    outcome, row = train_on_ranks(task), first_batch(task).kwargs["input_ids"][0].tolist()
    for gone in ("pretrained", "runs/.cache"):
        shutil.rmtree(gone)
    Path("chats.jsonl").unlink()

    assert [greedy("experiment", prompt) for prompt, _ in PAIRS] == [answer for _, answer in PAIRS]
    prompt = prompt_tokens(TrainedModel.of(outcome.run, "latest"), Prompt("red?"))
    assert (prompt, prompt.count(257)) == (row[: len(prompt)], 1)
    assert raytrain_command("generate", "experiment", "--prompt", "green", "--temperature", "0").stdout == "grass\n"
    assert "its logits differ" in raytrain_command("export", "experiment", "out", "--dtype", "bf16").stdout
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    found = without_raytrain("red?", "out")["out"]
    assert (found["text"], found["tokens"]) == ("fire", 5)


def test_an_encoder_decoder_model_learns_to_answer():
    tokenizer = Path(tiny_pretrained("llama"), "tokenizer.json")
    import tokenizers

    ending = tokenizers.Tokenizer.from_file(str(tokenizer))
    ending.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 256)]
    )
    ending.save(str(tokenizer))
    model = {"type": "hf", "config": HF_T5 | {"vocab_size": 258, "d_model": 32}}
    train_on_ranks(on_chats(*OVERFIT, "parallel.data=2", model=model, tokenizer="pretrained"))
    assert [greedy("experiment", prompt) for prompt, _ in PAIRS] == [answer for _, answer in PAIRS]
    assert raytrain.export("experiment", "out")["largest_difference"] < 1e-5


@pytest.mark.parametrize(
    "overrides", [[], LLAMA, ["model.type=hf", f"model.config={json.dumps(HF_LLAMA)}"]], ids=["gpt", "llama", "hf"]
)
def test_the_cache_reads_each_token_once_and_changes_nothing(overrides):
    cached, plain = (initial_model(experiment(*overrides)).eval() for _ in range(2))
    for one, other in zip(cached.parameters(), plain.parameters(), strict=True):
        one.data = other.data = one.data + 0.3 * torch.randn_like(one)
    lengths, tokens = [], [5, 6, 7]
    next(layer for layer in cached.modules() if isinstance(layer, torch.nn.Embedding)).register_forward_pre_hook(
        lambda _, args: lengths.append(args[0].size(1))
    )
    written = list(islice(generate(cached, tokens, Sampling(), vocab_size=101, max_length=17), 18))
    for _ in range(15):
        output = plain(torch.tensor([tokens]))
        tokens = [*tokens, int(getattr(output, "logits", output)[0, -1].argmax())]
    assert (written[:15], lengths) == (tokens[3:], [3, *[1] * 14, 12, 1, 1])


def test_sampling_follows_its_settings_and_its_seed():
    def drawn(**settings):
        sampling, generator = Sampling(**settings), torch.Generator().manual_seed(0)
        return Counter(sampling.pick(torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), generator) for _ in range(2000))

    assert drawn(temperature=1)[1] == pytest.approx(1000, abs=70)
    assert drawn(temperature=0.5)[1] == pytest.approx(2000 * 0.25 / 0.345, abs=70)
    assert (set(drawn(temperature=1, top_k=3)), set(drawn(temperature=1, top_p=0.7))) == ({1, 2, 3}, {1, 3})
    train_on_ranks(on_text(model={"type": "gpt", "hidden": 32}))
    texts = ["".join(raytrain.generate("experiment", "the", seed=seed, max_tokens=50)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert len(texts[0]) == 50
    with pytest.raises(InputError, match="no character 'Z'"):
        greedy("experiment", "Z")


def test_eval_gives_the_recorded_metrics_of_any_checkpoint_and_reads_other_data():
    task = on_text(
        "parallel={tensor: 2}",
        "eval.every=2",
        "checkpoint.every=2",
        "working_dir=..",
        model={"type": "gpt", "hidden": 32},
    )
    outcome = train_on_ranks(task)
    for which, place in [("2", 0), ("latest", -1), ("best", -1)]:
        recorded = {name: outcome.series(name)[place] for name in ("val/loss", "val/perplexity", "val/accuracy")}
        assert raytrain.evaluate("experiment", checkpoint=which)["metrics"] == pytest.approx(recorded, rel=1e-5)
    Path("a.txt").unlink()
    Path("b.csv").write_text("id,body\n1,nine at the café\n")
    result = json.loads(
        raytrain_command("eval", "experiment@4", "--data", "b.csv", "data.columns.text=body", "--json").stdout
    )
    assert (result["step"], result["samples"]) == (4, 1)
    assert "Use latest, best, 2, 4 or 5" in raytrain_command("eval", "experiment", "--checkpoint", "3", status=2).stderr


def test_eval_rounds_as_a_bf16_run_did():
    task = on_text(*OVERFIT, "performance.precision=bf16", "working_dir=..", model={"type": "gpt", "hidden": 32})
    outcome = train_on_ranks(task)
    measured = raytrain.evaluate("experiment")["metrics"]["val/loss"]
    assert measured == pytest.approx(outcome.series("val/loss")[-1], rel=1e-6)
    assert torch.backends.cuda.flash_sdp_enabled()  # the caller's process is left as it was


def test_a_users_model_is_exported_as_its_state_without_the_optimizers_and_can_be_registered(monkeypatch):
    outcome, asked, read = (
        train_on_ranks(regression("parallel={data: 2, shard: true}", tracking={})),
        [],
        restoring.read_tensors,
    )
    monkeypatch.setattr(restoring, "read_tensors", lambda *given: asked.extend(given[1]) or read(*given))
    result = raytrain.export("experiment", "out", register="regressor")
    (model := Regressor()).load_state_dict(load_file("out/model.safetensors"))
    torch.testing.assert_close(dict(model.named_parameters()), outcome.weights(), rtol=0, atol=0)
    assert {name.partition(".")[0] for name in asked} == {"model"}
    assert result["registered"] == "models:/regressor/1"
    version = MlflowClient(f"sqlite:///{Path.cwd()}/runs/mlflow.db").get_model_version("regressor", "1")
    assert (
        Path(version.source.removeprefix("file://"), "model.safetensors").read_bytes()
        == Path("out/model.safetensors").read_bytes()
    )


def test_an_export_overwrites_only_when_told_and_only_if_it_is_right(monkeypatch):
    train_on_ranks(on_text(model={"type": "gpt", "hidden": 32}))
    Path("out").mkdir()
    for name in ("notes.txt", "model.safetensors.index.json"):
        Path("out", name).write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        raytrain.export("experiment", "out")
    with monkeypatch.context() as patch:
        converted = hugging_face.their_tensors
        patch.setattr(
            hugging_face, "their_tensors", lambda *given: {k: v.flip(0) for k, v in converted(*given).items()}
        )
        with pytest.raises(RaytrainError, match="Nothing was exported"):
            raytrain.export("experiment", "out", overwrite=True)
    assert {file.name for file in Path("out").iterdir()} == {"notes.txt", "model.safetensors.index.json"}
    files = raytrain.export("experiment", "out", overwrite=True)["files"]
    assert {file.name for file in Path("out").iterdir()} == {"notes.txt", *files}


def test_eval_takes_the_attention_kernel_of_its_run_although_its_own_samples_are_shorter():
    rows = [{"prompt": prompt * (80 if prompt == "red?" else 5), "completion": answer} for prompt, answer in PAIRS]
    task = on_chats("performance.precision=bf16", "optimizer.lr=1", rows=rows, seq_len=512, val_fraction=0.25)
    recorded = train_here(task).series("val/loss")[-1]
    assert raytrain.evaluate("experiment")["metrics"]["val/loss"] == pytest.approx(recorded, rel=1e-7)


@pytest.mark.parametrize(
    "overrides", [["parallel={data: 2, micro_batch_size: 2}"], ["scaling.num_workers=1", "train.exact_dropout=false"]]
)
def test_eval_draws_the_random_numbers_that_the_runs_evaluation_drew(overrides):
    task = experiment("train.max_steps=1", *overrides, model=random_model("Variational"))
    recorded = train_on_ranks(task).series("val/loss")[-1]
    assert raytrain.evaluate("experiment")["metrics"]["val/loss"] == pytest.approx(recorded, rel=1e-6)


def test_eval_takes_the_runs_tf32(monkeypatch):
    train_here(regression("train.max_steps=1", "performance.tf32=true"))
    asked = []
    monkeypatch.setattr(devices, "allow_tf32", lambda _device, allowed: asked.append(allowed))
    raytrain.evaluate("experiment")
    raytrain.evaluate("experiment", "performance.tf32=false")
    assert asked == [True, False]
