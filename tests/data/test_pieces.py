"""A corpus of several files is cached file by file, and reads as if it were one."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest

import raytrain
from raytrain.data import inputs, tokenizing
from raytrain.data.corpus import Corpus
from raytrain.data.prepare import prepare_data, renew
from raytrain.data.tokenizing import Means
from tests.support.experiments import experiment


def write_rows(name, numbers):
    rows = (
        {"text": f"row {number}", "prompt": f"q{number}", "chosen": "a" * number, "rejected": "b"} for number in numbers
    )
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def task(path, kind="text", **data):
    loss = {"type": "dpo" if kind == "preference" else "cross_entropy"}
    return experiment(model={}, loss=loss, data={"type": kind, "path": path, "seq_len": 16, "val_fraction": 0} | data)


def content(data):
    corpus = Corpus(data.parts[0].train)
    return data.fingerprint, corpus.tokens.read().tolist(), corpus.ends.tolist(), [*corpus.notes()], corpus.counts.cut


@pytest.mark.parametrize("kind", ["text", "preference"])
@pytest.mark.parametrize("apart", [256, 4])
def test_files_read_as_their_concatenation(kind, apart, monkeypatch):
    monkeypatch.setattr(inputs, "_FILES_THAT_STAY_APART", apart)
    write_rows("whole.jsonl", range(1, 61))
    for number in range(12):
        write_rows(f"parts/{number:02}.jsonl", range(1 + 5 * number, 6 + 5 * number))
    Path("parts/03-empty.jsonl").touch()
    assert content(prepare_data(task("parts", kind))) == content(prepare_data(task("whole.jsonl", kind)))


def test_only_a_new_file_is_tokenized():
    totals = []
    means = Means(lambda _task, total: totals.append(total) or nullcontext(lambda _done: None))
    write_rows("parts/a.jsonl", range(50)), write_rows("parts/c.jsonl", range(50, 99))
    prepare_data(task("parts"), means)
    write_rows("parts/b.jsonl", [7])
    prepare_data(task("parts"), means), prepare_data(task("parts"), means)
    assert totals[1:] == [Path("parts/b.jsonl").stat().st_size]


def test_a_damaged_piece_is_made_again():
    write_rows("parts/a.jsonl", range(50)), write_rows("parts/b.jsonl", range(50, 99))
    before = content(data := prepare_data(task("parts")))
    next(Path("runs/.cache/tokens").glob("*/tokens-00000.bin")).write_bytes(b"damaged")
    renew(task("parts"), data)
    assert content(data) == before


def test_a_file_that_is_split_into_tasks_keeps_its_tokens_and_its_lines(monkeypatch):
    monkeypatch.setattr(tokenizing, "_BYTES_IN_A_TASK", 301)
    means = Means(cluster_map=lambda: map)
    write_rows("a.jsonl", range(1, 61))
    whole, split = (
        prepare_data(
            task("a.jsonl", "preference", prepare_on=on).model_copy(update={"storage": str(Path(on).absolute())}), means
        )
        for on in ("driver", "cluster")
    )
    assert content(split) == content(whole) and split.warnings == whole.warnings
    with Path("a.jsonl").open("a") as file:
        file.write("{broken\n")
    with pytest.raises(raytrain.InputError, match=r"a\.jsonl:61: not valid JSON"):
        prepare_data(task("a.jsonl", prepare_on="cluster"), means)
