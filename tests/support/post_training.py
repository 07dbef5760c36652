"""Data for each objective of post-training, and its loss in plain transformers, one text at a time."""

import json
import random
from pathlib import Path

import torch
import transformers
from torch.nn import functional as F

from tests.support.chats import tiny_pretrained
from tests.support.experiments import experiment
from tests.support.reference import Reference

STEPS, BATCH, RATE = 3, 4, 0.02
REWARDS = Path(__file__).with_name("rewards.py")
GRPO = {"type": "grpo", "rewards": [{"type": f"{REWARDS}:low_tokens"}], "num_generations": 3, "max_new_tokens": 5}
LOSSES = {
    "dpo": {"type": "dpo"},
    "ipo": {"type": "ipo", "beta": 0.5},
    "simpo": {"type": "simpo", "beta": 2.0},
    "orpo": {"type": "orpo"},
    "kto": {"type": "kto", "undesirable_weight": 1.5},
    "reward": {"type": "reward"},
    "distill": {"type": "distill", "teacher": "./teacher", "temperature": 2.0},
    "contrastive": {"type": "contrastive", "temperature": 0.2},
    "grpo": GRPO | {"beta": 0.3, "temperature": 0.9},
}
_DATA = {"distill": "chat", "contrastive": "pairs", "grpo": "prompts"}


def rows_for(loss, count=STEPS * BATCH, seed=0):
    chance = random.Random(seed)

    def text(most=12):
        return "".join(chance.choices("abcdefgh", k=chance.randint(2, most)))

    def row(number):
        prompt = f"{seed}.{number} {text()}?"
        if loss == "kto":
            return {"prompt": prompt, "completion": text(), "label": number % 3 > 0}
        if loss == "distill":
            return {"prompt": prompt, "completion": text()}
        if loss == "contrastive":
            return {"anchor": prompt, "positive": text(20), "negative": text(20)}
        return {"prompt": prompt} if loss == "grpo" else {"prompt": prompt, "chosen": text(), "rejected": f"{text()}!"}

    return [row(number) for number in range(count)]


def write_rows(file, rows):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def post_training(loss, *overrides, family="llama", lora=None, rows=None, **changes):
    """Seven rows validate, so that ranks get uneven shares."""
    kinds = {"reward": "AutoModelForSequenceClassification", "contrastive": "AutoModel"}
    head = {"num_labels": 1, "pad_token_id": 256} if loss == "reward" else {}
    if not Path("pretrained").exists():
        tiny_pretrained(family, kind=kinds.get(loss, "AutoModelForCausalLM"), **head)
    if loss == "distill" and not Path("teacher").exists():
        tiny_pretrained("qwen2", "teacher", hidden_size=48)
    data = {"type": _DATA.get(loss, "preference"), "seq_len": 64, "shuffle": False}
    data |= {"path": write_rows("rows.jsonl", rows or rows_for(loss))}
    data |= {"val_path": write_rows("val.jsonl", rows_for(loss, 7, seed=1))}
    sections = {
        "model": {"type": "hf", "pretrained": "./pretrained", "lora": lora},
        "data": data,
        "loss": LOSSES[loss] | changes,
        "optimizer": {"type": "sgd", "lr": RATE},
        "train": {"max_steps": STEPS, "global_batch_size": BATCH},
        "eval": {"at_start": False, "max_new_tokens": 4},
    }
    return experiment(*overrides, **sections)


class PlainLoop:
    """It takes from a GRPO run only what was written, which the reward function has noted."""

    def __init__(self, task):
        self.config, name = task.loss, task.loss.type
        kind = {"reward": "AutoModelForSequenceClassification", "contrastive": "AutoModel"}.get(name)
        self.model = getattr(transformers, kind or "AutoModelForCausalLM").from_pretrained("pretrained")
        if not kind:
            self.frozen = transformers.AutoModelForCausalLM.from_pretrained(task.loss.frozen_model or "pretrained")
            self.frozen.requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained("pretrained")
        self.loss = getattr(self, name if name in ("kto", "reward", "distill", "contrastive", "grpo") else "pairs")

    def run(self):
        rows, val = (
            [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()] for name in ("rows", "val")
        )
        optimizer, reference = torch.optim.SGD(self.model.parameters(), RATE), Reference()
        for step in range(STEPS):
            optimizer.zero_grad()
            (loss := self.loss(rows[step * BATCH : (step + 1) * BATCH])).backward()
            reference.losses.append(loss.item())
            reference.norms.append(torch.nn.utils.clip_grad_norm_(self.model.parameters(), torch.inf).item())
            optimizer.step()
        reference.weights = {name: weight.detach() for name, weight in self.model.named_parameters()}
        if self.config.type in ("kto", "contrastive"):  # each batch is compared within itself
            reference.val_loss = (BATCH * self.loss(val[:BATCH]) + 3 * self.loss(val[BATCH:])).item() / 7
        elif self.config.type != "grpo":
            reference.val_loss = self.loss(val).item()
        return reference

    def log_probs(self, model, prompt, answer, temperature=1.0, with_prompt=False):
        asked = self.tokenizer(prompt).input_ids
        answer = [*self.tokenizer(answer, add_special_tokens=False).input_ids, 256] if type(answer) is str else answer
        tokens = torch.tensor(asked + answer)
        logits = model(tokens[None]).logits[0, :-1] / temperature
        return logits.log_softmax(-1).gather(1, tokens[1:, None])[0 if with_prompt else len(asked) - 1 :, 0]

    def ratio(self, prompt, answer):
        return (self.log_probs(self.model, prompt, answer) - self.log_probs(self.frozen, prompt, answer)).sum()

    def pairs(self, rows):
        beta, name, losses, likelihoods = self.config.beta, self.config.type, [], []
        for row in rows:
            good, bad = (self.log_probs(self.model, row["prompt"], row[key]) for key in ("chosen", "rejected"))
            above, below = (self.ratio(row["prompt"], row[key]) for key in ("chosen", "rejected"))
            if name == "dpo":
                losses.append(F.softplus(beta * (below - above)))
            elif name == "ipo":
                losses.append((above / len(good) - below / len(bad) - 0.5 / beta) ** 2)
            elif name == "simpo":
                losses.append(F.softplus(0.5 - beta * (good.mean() - bad.mean())))
            else:
                losses.append(beta * F.softplus(bad.mean().exp().logit() - good.mean().exp().logit()))
                likelihoods.append(self.log_probs(self.model, row["prompt"], row["chosen"], with_prompt=True))
        return torch.stack(losses).mean() - (torch.cat(likelihoods).mean() if likelihoods else 0)

    def kto(self, rows):
        others = [self.ratio(row["prompt"], rows[place - 1]["completion"]) for place, row in enumerate(rows)]
        baseline = torch.stack(others).mean().clamp(min=0).detach()
        gains = [0.1 * (self.ratio(row["prompt"], row["completion"]) - baseline) for row in rows]
        pairs = zip(gains, rows, strict=True)
        return sum(1 - gain.sigmoid() if row["label"] else 1.5 * gain.sigmoid() for gain, row in pairs) / len(rows)

    def reward(self, rows):
        def score(row, key):
            return self.model(torch.tensor([[*self.tokenizer(row["prompt"] + row[key]).input_ids, 256]])).logits

        return torch.stack([F.softplus(score(row, "rejected") - score(row, "chosen")) for row in rows]).mean()

    def distill(self, rows):
        values = []
        for row in rows:
            asked = self.tokenizer(f"User:\n{row['prompt']}\nAssistant:\n").input_ids
            tokens = torch.tensor([asked + self.tokenizer(row["completion"], add_special_tokens=False).input_ids])
            ours, theirs = (one(tokens).logits[0, len(asked) - 1 :] / 2 for one in (self.model, self.frozen))
            values.append((theirs.softmax(-1) * (theirs.log_softmax(-1) - ours.log_softmax(-1))).sum(-1))
        return torch.cat(values).mean()

    def contrastive(self, rows):
        def embedded(*keys):
            inputs = (self.tokenizer(row[key], return_tensors="pt") for key in keys for row in rows if key in row)
            return F.normalize(torch.cat([self.model(one.input_ids).last_hidden_state.mean(1) for one in inputs]))

        return F.cross_entropy(embedded("anchor") @ embedded("positive", "negative").T / 0.2, torch.arange(len(rows)))

    def grpo(self, rows):
        values = []
        for prompt in (row["prompt"] for row in rows):
            group = written()[prompt]
            rewards = torch.tensor([sum(token < 128 for token in tokens) for tokens in group]).float()
            for tokens, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
                own, frozen = (self.log_probs(one, prompt, tokens, 0.9) for one in (self.model, self.frozen))
                divergence = (frozen - own).exp() - (frozen - own) - 1
                values.append((own - own.detach()).exp() * (0.3 * divergence - advantage))
        return torch.cat(values).mean()


def written():
    return dict(map(json.loads, Path("written.jsonl").read_text().splitlines()))
