"""The values of TRL and of sentence-transformers, on the same weights and batches."""

import warnings

import datasets
import pytest
import torch
import transformers

import raytrain
from raytrain.core.hub import import_extra
from tests.support.post_training import BATCH, RATE, STEPS, post_training, rows_for, written
from tests.support.pretrained import train_here
from tests.support.rewards import in_trl


def trl_class(name):
    trl = import_extra("trl", "The tests")
    if name.startswith(("CPO", "ORPO")):
        with warnings.catch_warnings(action="ignore"):
            return getattr(import_extra(f"trl.experimental.{name.partition('O')[0].lower() or 'orp'}o", "-"), name)
    return getattr(trl, name)


def losses_in_trl(method, rows, amend=lambda _trainer: None, arguments=None, batch=BATCH, **settings):
    config = trl_class(f"{method}Config")(
        "trl",
        max_steps=STEPS,
        per_device_train_batch_size=batch,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    trainer = trl_class(f"{method}Trainer")(
        "pretrained",
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained("pretrained"),
        **arguments or {},
    )
    amend(trainer)
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


@pytest.mark.parametrize(
    ("loss", "method", "settings"),
    [
        ("dpo", "DPO", {}),
        ("ipo", "DPO", {"loss_type": "ipo", "beta": 0.5}),
        ("simpo", "CPO", {"loss_type": "simpo", "beta": 2.0, "cpo_alpha": 0.0}),
        ("orpo", "ORPO", {}),
        ("kto", "KTO", {"undesirable_weight": 1.5}),
        ("reward", "Reward", {}),
    ],
)
def test_preferences(loss, method, settings, monkeypatch):
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda rows, **_: rows)  # KTO has no switch for it
    ours, theirs = train_here(post_training(loss)), losses_in_trl(method, rows_for(loss), **settings)
    for name in ("loss", "grad_norm", *(["rewards/chosen", "rewards/margins"] if method == "DPO" else [])):
        assert ours.series(f"train/{name}") == pytest.approx([line[name] for line in theirs], rel=1e-4, abs=1e-6)


def test_grpo():
    def write_as_ours(trainer):
        def completions(prompt_ids, *_, **__):
            prompts = trainer.processing_class.batch_decode(prompt_ids[::3], skip_special_tokens=True)
            return [tokens for prompt in prompts for tokens in written()[prompt]], None, None

        trainer._generate_single_turn = completions

    ours = train_here(post_training("grpo"))
    settings = {"num_generations": 3, "beta": 0.3, "temperature": 0.9, "shuffle_dataset": False}
    theirs = losses_in_trl("GRPO", rows_for("grpo"), write_as_ours, {"reward_funcs": in_trl}, 3 * BATCH, **settings)
    for name in ("loss", "grad_norm", "reward", "reward_std", "kl", "completions/mean_length"):
        assert ours.series(f"train/{name}") == pytest.approx([line[name] for line in theirs], rel=1e-4, abs=1e-6)


def test_embeddings_and_their_export():
    library = import_extra("sentence_transformers", "The tests")
    task, rows = post_training("contrastive"), rows_for("contrastive")
    ours = train_here(task)
    pooling = library.sentence_transformer.modules.Pooling(32, "mean")
    model = library.SentenceTransformer(modules=[library.base.modules.Transformer("pretrained"), pooling], device="cpu")
    loss = library.sentence_transformer.losses.MultipleNegativesRankingLoss(model, scale=5)
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for start in range(0, len(rows), BATCH):
        optimizer.zero_grad()
        losses.append(loss([model.preprocess([row[key] for row in rows[start:][:BATCH]]) for key in rows[0]], None))
        losses[-1].backward()
        optimizer.step()
    assert ours.series("train/loss") == pytest.approx([one.item() for one in losses], rel=1e-5)
    for _ in range(2):
        raytrain.export(str(ours.run), "out", overwrite=True)
    exported, texts = library.SentenceTransformer("out", device="cpu"), ["short", "and one that is longer"]
    assert exported.encode(texts) == pytest.approx(model.encode(texts), abs=1e-5)
