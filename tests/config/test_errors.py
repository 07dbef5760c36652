"""What is said about files that are wrong."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import raytrain
from raytrain.config.keys import all_keys
from raytrain.config.spellings import OUR_KEY
from raytrain.config.tree import dotted
from tests.config.test_loading import BASE, load


def errors(text="", *overrides, base=BASE):
    with pytest.raises(raytrain.ExperimentError) as caught:
        load(text, *overrides, base=base)
    return [str(problem) for problem in caught.value.problems]


def test_all_errors_come_at_once_with_file_and_line():
    Path("base.yaml").write_text("optimizer:\n  learning_rate: 1\n  eps: 1\n  eps: 2\n")
    text = "extends: base.yaml\nmodel:\n  heads: 3\n  layrs: 2\ndata: {type: synthetic}\ntrain:\n  max_steps: true\n"
    assert errors(text, "logging.evry=1", base="") == [
        "base.yaml:2: optimizer.learning_rate: unknown key. Did you mean `optimizer.lr`?",
        "base.yaml:4: eps: this key is repeated (first on line 3). Keep one.",
        "command line: logging.evry: unknown key. Did you mean `logging.every`?",
        "run.yaml:3: model.heads: 3 heads do not divide model.hidden (128). Use 1, 2 or 4 heads.",
        "run.yaml:4: model.layrs: unknown key. Did you mean `model.layers`?",
        "run.yaml:7: train.max_steps: expected a whole number from 1 or `null`, not true.",
    ]


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("parallel: {pp_size: 2}", [], "run.yaml:5: parallel.pp_size: unknown key. Did you mean `parallel.pipeline`?"),
        ("tp_size: 2", [], "`parallel.tensor`"),
        ("  gradient_accumulation_steps: 4", [], "Set `train.global_batch_size`"),
        ("optimizer: {name: sgd}", [], "Did you mean `optimizer.type`?"),
        ("optimizer: {seed: 1}", [], "optimizer.seed: unknown key. It belongs at the top level."),
        ("", ["data.num_workers=2"], "Did you mean `data.workers`?"),
        ("lr: 1", [], "Did you mean `optimizer.lr`?"),
        ("optimizer.lr: 1", [], "nest it: `optimizer: {lr: ...}`"),
        ("optimizer: adamw", [], "For example: `optimizer: {type: adamw}`"),
        ("optimizer: {type: adamx}", [], "optimizer.type: 'adamx' is unknown"),
        ("optimizer: {type: sgd, betas: [0.9, 0.9]}", [], "`optimizer` of type `sgd` has"),
        ("optimizer: {betas: [0.9, 2]}", [], "optimizer.betas: expected a list of 2"),
        ("optimizer: {lr: .nan}", [], "optimizer.lr: expected a number from 0, not .nan"),
        ("loss: {type: 'torch.nn:MSELoss', reduction: none}", [], "go under `loss.args`"),
        ("loss: {type: 'nowhere.py:loss'}", [], "run.yaml:5: loss.type: there is no file"),
        ("loss: {type: loss.py}", [], "expected `file.py:name`"),
        ("callbacks: [{typ: 'a:b'}]", [], "Did you mean `callbacks.0.type`?"),
        ("performance: {compile: yes}", [], "Did you mean `true`?"),
        ("checkpoint: {every: 10 minutes}", [], "a duration such as"),
        ("tracking: {mlflow: {uri: x}}", [], "tracking.mlflow.uri: unknown key"),
        ("name: ../up", [], "no slash"),
        ("", ["seed=1", "seed=2"], "command line: seed: this key is repeated"),
        ("", ["=1"], "write an override as section.key=value"),
        ("", ["model.type=null"], "model.type: an empty value is unknown"),
        ("", ["data.type=text"], "data.path: this key is required"),
        ("", ["train.epochs=1"], "each give a length"),
        ("", ["train.max_steps=null"], "the run has no length"),
        (
            "",
            ["scaling.num_workers=3", "parallel.pipeline=2"],
            "3 workers cannot form data auto x pipeline 2 x tensor 1",
        ),
        ("", ["scaling.num_workers=[4,2]"], "the least comes first. Use [2, 4]"),
        ("", ["scaling.num_workers=[5,7]"], "no number of workers in [5, 7] can work"),
        ("", ["scaling.num_workers=3"], "8 samples cannot be divided among 3 data-parallel workers. Use 6 or 9"),
        ("", ["parallel.micro_batch_size=3"], "Use 1, 2 or 4, or auto"),
        ("", ["parallel.pipeline=2", "parallel.micro_batch_size=8"], "needs at least 2 microbatches"),
        ("", ["parallel.pipeline=4"], "4 stages need at least 4 layers"),
        ("", ["parallel.pipeline=2", "parallel.schedule=zbv"], "4 stages need at least 4 layers"),
        ("", ["parallel.pipeline=2", "parallel.chunks=2", "model.layers=4"], "`1f1b` gives each worker 1 stage"),
        ("", ["parallel.pipeline=2", "parallel.split=[a, b, c]"], "have 2 stages, and this names 3"),
        ("", ["parallel.tensor=3"], "3 workers cannot share the model's 4 heads evenly. Use 1, 2 or 4"),
        ("", ["parallel.data=4", "parallel.shard=3"], "groups of 3 do not divide 4"),
        ("", ["parallel.tensor=2", "model.type=a:b"], "your own model needs parallel.tensor_plan"),
        ("", ["parallel.tensor_plan={a: colwise}"], "parallel.tensor_plan: expected a mapping (each value `column`"),
        ("", ["model.type=hf"], "set model.pretrained"),
        ("", ["model.type=llama", "model.kv_heads=3"], "3 does not divide the 4 heads"),
        ("", ["model.vocab_size=100"], "less than the data's 256 tokens"),
        ("seed: ${train.max_step}", [], "Did you mean `train.max_steps`?"),
        ("seed: ${env:NOT_SET}", [], "the variable NOT_SET is not set"),
        ("seed: ${name}\nname: ${seed}", [], "refer to each other"),
        ("eval: {every: ${seed}}", [], "put quotes around"),
        ("eval:\n\tevery: 1", [], "run.yaml:6: not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", [], "run.yaml:5: the tag !!python/object/apply:os.getpid is not"),
        ("extends: run.yaml", [], "run.yaml:5: extends: these files extend each other"),
        ("extends: runs.yaml", [], "there is no file runs.yaml. Did you mean `run.yaml`?"),
        ("a: &a [*a]", [], "stands inside its own"),
        ("---\nseed: 1", [], "a second YAML document"),
    ],
)
def test_one_fault_gives_one_message(text, overrides, expected):
    [message] = errors(text, *overrides)
    assert expected in message


def test_a_wrong_key_causes_no_complaints_about_its_default():
    assert len(errors("", "model.hidden=30", "model.n_head=3")) == 1


def test_other_trainers_spellings_lead_to_real_keys():
    assert set(OUR_KEY.values()) <= {dotted(key.path) for key in all_keys()}


def test_a_value_from_the_environment_is_not_shown(monkeypatch):
    monkeypatch.setenv("TOKEN", "dummy-secret")
    assert "dummy-secret" not in str(errors("seed: ${env:TOKEN}\noptimizer:\n  type: ${env:TOKEN}"))


def doubling(first, step):
    return "\n".join([first, *(step.format(n=level, m=level - 1) for level in range(1, 60))])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#" * 300_000, "larger than 256 KiB"),
        ("a: " + "[" * 5000 + "]" * 5000, "more than 32 levels"),
        (doubling("a0: &a0 [x]", "a{n}: &a{n} [*a{m}, *a{m}]"), "more than 10,000 values"),
        (doubling("a0: &a0 [x]", "a{n}: &a{n} [*a{m}]"), "more than 32 levels"),
        (doubling("a0: xx", "a{n}: ${{a{m}}}${{a{m}}}"), "interpolation expands too far"),
        (doubling("a0: [x]", "a{n}: ['${{a{m}}}', '${{a{m}}}']"), "interpolation expands too far"),
    ],
    ids=["size", "depth", "aliases", "alias depth", "text", "references"],
)
def test_files_past_a_limit_are_refused(text, expected):
    assert expected in errors(text)[-1]


def test_bases_that_multiply_are_refused():
    for level in range(30):
        Path(f"{level}.yaml").write_text(f"extends: [{level + 1}.yaml, {level + 1}.yaml]")
    Path("30.yaml").touch()
    assert "more than 64 files" in errors("extends: 0.yaml")[0]


def test_text_in_another_encoding_names_its_line():
    Path("run.yaml").write_bytes((BASE + "name: café").encode("latin-1") + b"\n")
    with pytest.raises(raytrain.InputError, match=r"run\.yaml:5: this is not UTF-8"):
        raytrain.load("run.yaml")


KEYS = sorted({dotted(key.path) for key in all_keys()} | {"callbacks.0", "optimizer.betas.5", "7", "model.7.x"})
VALUES = [
    "",
    "0",
    "-1",
    "2",
    "1e400",
    "1e30",
    "0.5",
    "true",
    "auto",
    "[]",
    "[1]",
    "[[]]",
    "{}",
    "{1: 2}",
    "{type: [1]}",
]
VALUES += ["a:b", "a.py:b", "${model}", "${", "~x", "llama", "text", '"\\0"', "[{type: 1}]", "x" * 300]


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(VALUES) | st.text(max_size=6)), max_size=3))
def test_any_overrides_load_or_are_explained(pairs):
    try:
        assert load("", *(f"{key}={value}" for key, value in pairs)).public()["train"]
    except raytrain.ExperimentError as error:
        assert error.problems


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(BASE)), st.text("{}[]:,-&*!|>'\"%@?<$\\ \n\tae1", max_size=8))
def test_any_damage_to_a_file_loads_or_is_explained(position, damage):
    try:
        assert load(base=BASE[:position] + damage + BASE[position:]).public()["train"]
    except raytrain.ExperimentError as error:
        assert all(problem.origin.line for problem in error.problems)
