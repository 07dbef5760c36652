"""Post-training through the commands: bad rows, failing rewards, generation, `eval`, `plan` and `preview`."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from mlflow import MlflowClient

import raytrain
from raytrain.data.prepare import prepare_data
from raytrain.data.preview import preview
from raytrain.engine.generation.sampling import Sampler
from tests.support.post_training import LOSSES, REWARDS, post_training, rows_for
from tests.support.pretrained import train_here

ASKED, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "2+2?"), *zip(["assistant"] * 2, "45", strict=True)]
)


def shown(task):
    return [(span.text, span.trained) for span in preview(task, prepare_data(task), 1).samples[0]]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "2+2?", "chosen": "4", "rejected": "5"}, "<s>2+2?"),
        ({"chosen": "2+2?4", "rejected": "2+2?5"}, "<s>2+2?"),
        ({"Prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}, "<s>User:\n2+2?\nAssistant:\n"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, "<s>User:\n2+2?\nAssistant:\n"),
        ({"prompt": "2+2?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, "<s>User:\n2+2?\nAssistant:\n"),
    ],
)
def test_a_pair_may_be_text_or_messages_with_its_prompt_given_or_implied(row, prompt):
    (before, _), (chosen, is_trained), (again, _), (rejected, _) = shown(post_training("dpo", rows=[row]))
    assert (before, again) == (f"chosen: {prompt}", f"\nrejected: {prompt}")
    assert (chosen.strip(), rejected.strip(), is_trained) == ("4<|endoftext|>", "5<|endoftext|>", True)


@pytest.mark.parametrize(
    ("loss", "row", "fault"),
    [
        ("dpo", {"prompt": "a", "chosen": "b"}, "no `rejected`"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": "b"}, "are the same"),
        ("dpo", {"prompt": "a" * 64, "chosen": "b", "rejected": "c"}, "leaves no room"),
        ("dpo", {"prompt": "a", "chosen": "b" * 70, "rejected": "b" * 71}, "the same within data.seq_len"),
        ("kto", {"prompt": "a", "completion": "b", "label": "perhaps"}, "neither true nor false"),
        ("grpo", {"prompt": "a" * 64}, "leaves no room"),
        ("contrastive", {"anchor": "a"}, "no `positive`"),
    ],
)
def test_a_bad_row_is_named(loss, row, fault):
    with pytest.raises(raytrain.InputError, match=rf"rows\.jsonl:3: .*{fault}"):
        prepare_data(post_training(loss, rows=[*rows_for(loss, 2), row]))


@pytest.mark.parametrize(
    ("loss", "override", "reason"),
    [
        ("dpo", "parallel.context=2", "each sequence on one worker"),
        ("grpo", "loss={type: dpo}", "needs another loss"),
        ("contrastive", "train.global_batch_size=1", "compares a sample with the others"),
        ("reward", "model={type: gpt}", "needs a head"),
    ],
)
def test_what_cannot_work_is_refused(loss, override, reason):
    with pytest.raises(raytrain.ExperimentError, match=reason):
        post_training(loss, override)


@pytest.mark.parametrize(
    ("loss", "lora", "rate"), [("dpo", None, 1e-6), ("grpo", {}, 1e-5), ("reward", None, 1e-4), ("distill", None, 2e-5)]
)
def test_the_default_rate_suits_the_loss(loss, lora, rate):
    assert post_training(loss, "optimizer={type: adamw}", lora=lora).optimizer.lr == rate


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("text", "a finite number"),
        ("short", "a list of 3"),
        ("nan", "nan"),
        ("hangs", "within 0.5 s"),
        ("no", "KeyError"),
    ],
)
def test_a_reward_function_that_fails_loses_nothing(fault, message):
    task = post_training("grpo", "loss.reward_timeout=0.5", rewards=[{"type": f"{REWARDS}:faulty"}])
    Path("fault").write_text(f"0.9 |{fault}")
    with pytest.raises(raytrain.RunFailed, match=rf"(?is)prompt 0\.9 .*rewards\.py:faulty.*{message}") as caught:
        train_here(task)
    assert Path(caught.value.result.path, "checkpoints/step-2/manifest.json").exists()
    Path("fault").write_text("none|")
    resumed = train_here(task)
    assert resumed.run.last_attempt()["from_step"] == 2
    assert resumed.series("train/loss") == train_here(post_training("grpo")).series("train/loss")


def test_the_built_in_rewards():
    rows = [{"prompt": f"{number}?", "answer": "" if number % 2 else "never"} for number in range(4)]
    rewards = [{"type": "exact_match", "pattern": "()$", "weight": 3}, {"type": "format", "pattern": ".*"}]
    outcome = train_here(post_training("grpo", rows=rows, rewards=rewards))
    first = [outcome.series(f"train/{name}")[0] for name in ("rewards/exact_match", "rewards/format", "reward")]
    assert first == [0.5, 1, 2.5]


def test_tokens_are_drawn_with_their_probabilities():
    logits = torch.tensor([0.0, 1, 2, -1, 0.5, -30, 1.5])
    tokens, entropy = Sampler(range(10), 400, temperature=0.8).draw(logits.expand(4000, -1))
    expected = torch.distributions.Categorical(logits=logits / 0.8)
    assert (tokens.bincount(minlength=7) / 4000).tolist() == pytest.approx(expected.probs.tolist(), abs=0.025)
    assert float(entropy[0]) == pytest.approx(float(expected.entropy()), rel=1e-5)


def test_generations_are_those_of_transformers_and_reach_the_terminal_and_mlflow(capsys):
    result = raytrain.submit(post_training("dpo", "tracking.mlflow={}"), debug=True)
    raytrain.export(result, "out")
    model, tokenizer = (
        getattr(transformers, kind).from_pretrained("out") for kind in ("AutoModelForCausalLM", "AutoTokenizer")
    )
    expected = []
    for prompt in (row["prompt"] for row in rows_for("dpo", 2, seed=1)):
        asked = tokenizer(prompt, return_tensors="pt").input_ids
        written = model.generate(asked, max_new_tokens=4, do_sample=False)[0, asked.size(1) :]
        expected.append([prompt, tokenizer.decode(written, skip_special_tokens=True)])
    table = MlflowClient(f"sqlite:///{Path.cwd()}/runs/mlflow.db").download_artifacts(result.mlflow_run_id, "tables")
    assert json.loads(Path(table, "generations-step-3.json").read_text())["data"] == expected
    assert expected[0][0] in capsys.readouterr().out


@pytest.mark.sampled(3)
@pytest.mark.parametrize("loss", list(LOSSES))
def test_plan_preview_eval_export_and_predict(loss):
    task = post_training(loss, lora={})
    assert raytrain.plan(task, quiet=True)["fits"] and shown(task)
    result = raytrain.submit(task, debug=True, quiet=True)
    measured = raytrain.evaluate(result)["metrics"]
    assert measured == pytest.approx({name: result.metrics[name] for name in measured}, rel=1e-5, abs=1e-6)
    assert all(map(math.isfinite, measured.values()))
    for options in ({}, {"adapter": True, "overwrite": True}):
        assert raytrain.export(result, "out", **options)["largest_difference"] < 1e-4
    Path("new.csv").write_text("text\nabc\n")
    assert raytrain.predict(result, "new.csv", "new.jsonl", max_tokens=3)["rows"] == 1


@pytest.mark.long
@pytest.mark.ray
def test_a_sweep_of_grpo_is_ranked_by_its_reward():
    post_training("grpo")
    task = raytrain.load("experiment.yaml", "sweep={parameters: {loss.beta: {grid: [0, 0.1]}}}")
    result = raytrain.submit(task, quiet=True)
    assert (result.metric, result.mode) == ("val/reward", "max")
    assert result.best.value == max(trial.metrics["val/reward"] for trial in result.trials)
