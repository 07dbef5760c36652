"""From the labels of all rows to a classifier's head, its targets, its class weights and a stratified split."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary
from raytrain.config.schema.data import Labelled
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import InputError
from raytrain.core.text import brief, did_you_mean
from raytrain.data.corpus import Corpus, corpora_of
from raytrain.data.model_settings import model_setting
from raytrain.data.samples import held_out_rows

Label = str | list[str]
SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
_NUMBER, _WHOLE_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"), re.compile(r"-?\d{1,18}")
_MOST_CLASSES_ALL_RARE = 100


def labels_in(corpus: Corpus) -> list[Label]:
    return [note["label"] for note in corpus.notes()]


def with_labels(experiment: Experiment, config: Labelled, data: DataSummary) -> DataSummary:
    """With the head that the labels ask for, and the weight of each class."""
    labels = [label for corpus in corpora_of(data.parts) for label in labels_in(corpus)]
    with blaming(experiment, "data.problem_type" if config.problem_type != "auto" else "data.path"):
        problem_type = _problem_type(labels, config.problem_type)
        head = data.head | {"problem_type": problem_type} | _names(experiment, labels, problem_type)
    if not (wanted := getattr(experiment.loss, "class_weights", None)):
        return replace(data, head=head)
    trained: list[Label] = []
    for part in data.parts:
        own = labels_in(Corpus(part.train))
        is_held = held_out(own, head, 0 if part.val else config.val_fraction)
        trained += [label for label, is_out in zip(own, is_held, strict=True) if not is_out]
    with blaming(experiment, "loss.class_weights"):
        return replace(data, head=head, class_weights=_class_weights(wanted, trained, head))


class Targets:
    def __init__(self, head: Mapping[str, Any]) -> None:
        self._head, self._numbers = head, {name: number for number, name in enumerate(head["labels"])}

    def __call__(self, label: Label) -> Tensor:
        if self._head["problem_type"] == REGRESSION:
            return torch.tensor(_number(label))
        if self._head["problem_type"] == SINGLE:
            return torch.tensor(self._number_of(str(label)))
        target = torch.zeros(len(self._numbers))
        target[[self._number_of(name) for name in _among(label, self._head)]] = 1
        return target

    def _number_of(self, name: str) -> int:
        if name not in self._numbers:
            raise InputError(f"The model knows no label {brief(name)}.{did_you_mean(name, self._numbers)}")
        return self._numbers[name]


def in_words(target: Tensor, head: Mapping[str, Any]) -> str:
    if head["problem_type"] == MULTI:
        return ", ".join(name for name, is_set in zip(head["labels"], target, strict=True) if is_set)
    return f"{float(target):g}" if head["problem_type"] == REGRESSION else head["labels"][int(target)]


def held_out(labels: Sequence[Label], head: Mapping[str, Any], fraction: float) -> NDArray[np.bool_]:
    """That share of each class, evenly spread. Rare sets of labels are pooled, and a class keeps its only row."""
    if head["problem_type"] != SINGLE:
        keys = [str(sorted(label)) if isinstance(label, list) else "" for label in labels]
        counts = Counter(keys)
        labels = [key if counts[key] * fraction >= 1 else "" for key in keys]
    rows, found = defaultdict(list), np.zeros(len(labels), np.bool_)
    for row, label in enumerate(labels):
        rows[label].append(row)
    for own in rows.values():
        found[own] = held_out_rows(len(own), fraction)
    return found


def _problem_type(labels: Sequence[Label], stated: str) -> str:
    has_lists = any(isinstance(label, list) for label in labels)
    if stated == "multi_label" or (stated == "auto" and has_lists):
        return MULTI
    if has_lists:
        raise InputError("some rows have a list of labels. Set this to multi_label, or give each row one.")
    distinct = set(map(str, labels))
    numbers = {label for label in distinct if _NUMBER.fullmatch(label)}
    has_fractions = any(not _WHOLE_NUMBER.fullmatch(label) for label in numbers)
    if stated == "regression" or (stated == "auto" and has_fractions and 2 * len(numbers) > len(distinct)):
        for label in distinct:
            _number(label)
        return REGRESSION
    if stated == "auto" and len(distinct) > max(_MOST_CLASSES_ALL_RARE, len(labels) / 2):
        raise InputError(
            f"{len(labels):,} rows have {len(distinct):,} different labels. Check data.columns.label, or set "
            "data.problem_type to regression or single_label."
        )
    return SINGLE


def _number(label: Label) -> float:
    if not isinstance(label, str) or not _NUMBER.fullmatch(label) or not abs(number := float(label)) < 1e30:
        raise InputError(
            f"the label {brief(label)} is no number, as regression needs. Fix it, or set data.problem_type."
        )
    return number


def _names(experiment: Experiment, labels: Sequence[Label], problem_type: str) -> dict[str, Any]:
    """A pretrained classifier with the same labels keeps their order, and so what its head has learned."""
    if problem_type == REGRESSION:
        return {"labels": ["value"]}
    lists = [label if isinstance(label, list) else [label] for label in labels]
    names = {name for label in lists for name in label}
    if problem_type == MULTI and names <= {"0", "1", "0.0", "1.0"} and len(lengths := set(map(len, lists))) == 1:
        return {"labels": list(map(str, range(lengths.pop()))), "is_multi_hot": True}
    if len(names) < 2:
        raise InputError(f"every row has the label {brief(min(names, default=''))}. Give at least two.")
    known = model_setting(experiment, "id2label") or {}
    if sorted(map(str, known.values())) == sorted(names):
        return {"labels": [str(known[number]) for number in sorted(known, key=int)]}
    are_whole = all(map(_WHOLE_NUMBER.fullmatch, names))
    return {"labels": sorted(names, key=lambda name: (int(name) if are_whole else 0, name))}


def _among(label: Label, head: Mapping[str, Any]) -> list[str]:
    if head.get("is_multi_hot"):
        return [str(place) for place, flag in enumerate(label) if float(flag)]
    return list(dict.fromkeys(label)) if isinstance(label, list) else [label]


def _class_weights(wanted: Any, trained: Sequence[Label], head: Mapping[str, Any]) -> tuple[float, ...]:
    """With several labels to a sample, a weight is that of having the label against not having it."""
    names = head["labels"]
    if head["problem_type"] == REGRESSION:
        raise InputError("the labels are numbers, which have no classes. Remove this.")
    if wanted != "balanced":
        for name in wanted.keys() - set(names):
            raise InputError(f"no row has the label {brief(name)}.{did_you_mean(name, names)}")
        return tuple(wanted.get(name, 1.0) for name in names)
    counts, total = Counter(name for label in trained for name in _among(label, head)), len(trained)
    if head["problem_type"] == MULTI:
        return tuple(max(total - counts[name], 1) / max(counts[name], 1) for name in names)
    return tuple(total / (len(counts) * counts[name]) if counts[name] else 1.0 for name in names)
