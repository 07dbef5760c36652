"""One family's two steps on each layout, packed and not, beside `transformers`' own loss, and then its export."""

import json
import re
import traceback
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import raytrain
from raytrain.core.errors import InputError
from raytrain.core.events import DriverLink, Metrics
from raytrain.engine.loop import train
from raytrain.models.build import build_model
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from tests.families.tiny import NOT_ON_TEXT, tiny_config
from tests.support.experiments import experiment
from tests.support.pretrained import train_here
from tests.support.ranks import RankError, on_ranks, plan_of
from tests.support.reference import TOLERANCE

LAYOUTS = {"data": "data=2", "shard": "shard=true", "tensor": "tensor=2", "pipeline": "pipeline=2"}
CASES = [(axis, packed) for packed in (False, True) for axis in LAYOUTS]
CHATS = [("ab", "cde"), ("f", "gh"), ("ijk", "l"), ("m", "nopq")]
"""Each step has them all, in four samples or in two packs."""
PASSED, REFUSED, FAILED = "passed", "refused: ", "FAILED: "
_RATE, _END = 0.05, 256


def outcomes(family):
    """By the case's name. It works in the current folder."""
    Path("chats.jsonl").write_text("".join(json.dumps({"prompt": q, "completion": a}) + "\n" for q, a in CHATS))
    if family in NOT_ON_TEXT:
        refusal = _judged(
            plan_of, _task(False, model={"type": "hf", "config": {"model_type": family}, "task": "causal"})
        )
        return dict.fromkeys(["export", *(_name(*case) for case in CASES)], refusal.replace(PASSED, f"{FAILED}planned"))
    torch.manual_seed(0)
    (made := transformers.AutoModelForCausalLM.from_config(config := tiny_config(family))).save_pretrained("base")
    if family in ("emu3", "mllama"):
        config.save_pretrained("base")
    model = _loaded("base")
    for name, weight in made.named_parameters():  # loading thaws fixed position tables
        model.get_parameter(name).requires_grad_(weight.requires_grad)
    expected = _train_in_transformers(model)

    found = {"export": _judged(_export, model, expected)}
    if found["export"].startswith(REFUSED):
        return found | {_name(*case): found["export"] for case in CASES}
    plans = {}
    for axis, packed in CASES:
        task = _task(packed, f"parallel.{LAYOUTS[axis]}", "scaling.num_workers=2")
        name = _name(axis, packed)
        found[name] = _judged(lambda name=name, task=task: plans.update({name: plan_of(task)}))
    while plans:
        try:
            on_ranks(2, _train_each, plans, expected, handle=lambda said: _note(found, plans, *said))
        except (RankError, AssertionError) as error:
            _note(found, plans, next(iter(plans)), _of_traceback(str(error)))
    return found


def _name(axis, packed):
    return axis + ", packed" * packed


def _note(found, plans, name, outcome):
    found[name] = outcome
    del plans[name]


def _task(packed, *overrides, model=None):
    data = {"type": "chat", "path": "chats.jsonl", "tokenizer": "byte", "seq_len": 48, "val_fraction": 0}
    return experiment(
        *overrides,
        model=model or {"type": "hf", "pretrained": "./base", "task": "causal"},
        data=data | {"packing": packed, "shuffle": False},
        optimizer={"type": "sgd", "lr": _RATE},
        train={"max_steps": 2, "global_batch_size": 2 if packed else 4, "max_grad_norm": 1.0},
    )


def _loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def _samples():
    for question, answer in CHATS:
        asked, answered = list(f"User:\n{question}\nAssistant:\n".encode()), [*answer.encode(), _END]
        yield torch.tensor([asked + answered]), torch.tensor([[-100] * len(asked) + answered])


def _own_loss(model, tokens, labels):
    """Most families shift the labels themselves, and some take them shifted. Their logits tell which.

    A family whose own loss is neither gets the cross-entropy of its logits, and raytrain should refuse it.
    """
    logits = model(input_ids=tokens, use_cache=False).logits
    plain = torch.nn.functional.cross_entropy(logits[0, :-1].float(), labels[0, 1:])
    for inputs, targets in [(tokens, labels), (tokens[:, :-1], labels[:, 1:].contiguous())]:
        with suppress(ValueError):  # GIT's needs an image
            if torch.isclose(loss := model(input_ids=inputs, labels=targets, use_cache=False).loss, plain, rtol=1e-5):
                return loss
    return plain


def _train_in_transformers(model):
    """Each conversation by itself, without padding."""
    optimizer, series = torch.optim.SGD(model.train().parameters(), _RATE), []
    targets = sum(len(answer) + 1 for _, answer in CHATS)
    for _ in range(2):
        optimizer.zero_grad()
        loss = sum(_own_loss(model, tokens, labels) * (labels >= 0).sum() for tokens, labels in _samples()) / targets
        loss.backward()
        series += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
    return series


def _compare(lines, expected):
    found = [line[name] for line in lines if "train/loss" in line for name in ("train/loss", "train/grad_norm")]
    assert found[::2] == pytest.approx(expected[::2], rel=TOLERANCE), f"losses {found[::2]}, not {expected[::2]}"
    assert found[1::2] == pytest.approx(expected[1::2], rel=1e-4), f"norms {found[1::2]}, not {expected[1::2]}"


def _export(model, expected):
    outcome = train_here(_task(False))
    losses, norms = outcome.series("train/loss"), outcome.series("train/grad_norm")
    _compare(
        [{"train/loss": loss, "train/grad_norm": norm} for loss, norm in zip(losses, norms, strict=True)], expected
    )
    raytrain.export("experiment", "exported")
    tokens, _ = next(_samples())
    with torch.no_grad():
        theirs, ours = (one.eval()(input_ids=tokens, use_cache=False).logits for one in (model, _loaded("exported")))
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm(), "the export gives other logits"
    new = build_model(_task(False, model={"type": "hf", "config": "./base", "task": "causal"}), None)
    assert all(weight.isfinite().all() for weight in new.whole(torch.device("cpu")).parameters())


class _UnrecordedRun(RunFolder):
    def info(self):
        return {}

    def expected_checkpoints(self):
        return []


def _train_each(send, plans, expected):
    """One pair of ranks takes them all, until one raises."""
    for name, plan in plans.items():
        events, run = [], _UnrecordedRun(Location(plan.experiment.storage), name.replace(", ", "-"), 1)
        try:
            train(plan, run, DriverLink(events.append))
        except InputError as error:
            raise RuntimeError(REFUSED + _reason(error)) from None
        if dist.get_rank() == 0:
            send((name, _judged(_compare, [one.values for one in events if isinstance(one, Metrics)], expected)))
        dist.barrier()


def _judged(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        if getattr(error, "exit_status", None) == InputError.exit_status:
            return REFUSED + _reason(error)
        return _of_traceback(traceback.format_exc())
    return PASSED


def _reason(error):
    """Without the place in the experiment's file."""
    return " ".join(
        re.sub(r"^.*?(experiment\.yaml:\d+(:\d+)?|command line|override \S+):? *", "", str(error), flags=re.S).split()
    )


def _of_traceback(text):
    lines = text.strip().splitlines()
    last = lines[-1].removeprefix("RuntimeError: ")
    return last if last.startswith(REFUSED) else FAILED + "\n".join(lines[-9:])
