"""Streams: the prepared corpus's samples, on any layout, and on from any place."""

import gzip
import json
import random
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch

import raytrain
from raytrain.data import text_stream
from raytrain.data.batches import Batches
from raytrain.data.prepare import prepare_data
from raytrain.data.reading.streams import Stream
from raytrain.data.sources import open_source
from raytrain.data.text import encoding
from raytrain.storage.location import Location
from tests.support.chats import tiny_pretrained
from tests.support.command import submit
from tests.support.experiments import experiment, regression, write
from tests.support.parity import assert_same_result, layout
from tests.support.pretrained import train_here
from tests.support.ranks import RankError, train_on_ranks


def documents(count=300, seed=0):
    chance, words = random.Random(seed), ["naïve", "the", "模型", "step", "a\n", "data,", "of"]
    return [f"{number} " + " ".join(chance.choices(words, k=chance.randint(1, 40))) for number in range(count)]


def write_corpus(name, texts):
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\r\n" for text in texts)
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), name, row_group_size=17)
    elif name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(lines.encode()))
    else:
        text = "\r\n".join(texts) if name.endswith(".txt") else lines
        Path(name).write_bytes(text.encode("utf-16" if "wide" in name else "utf-8-sig"))
    return name


def on_text(*overrides, **data):
    settings = {"type": "text", "seq_len": 16, "shuffle": False, "val_fraction": 0, "stream": True} | data
    return experiment(*overrides, model={"type": "gpt", "layers": 2, "hidden": 32}, data=settings)


def batches_of(task):
    return Batches(open_source(task, prepare_data(task)), task)


def samples(batches, steps):
    return [tuple(row) for step in steps for row in batches.train(step).target.tolist()]


@pytest.fixture
def small_spans(monkeypatch):
    monkeypatch.setattr(text_stream, "_SPAN_BYTES", {"text": 997, "jsonl": 997, "parquet": 2000})
    monkeypatch.setattr(text_stream, "_FIRST_BUFFER_TOKENS", 500)
    monkeypatch.setattr(text_stream, "_MOST_BUFFER_TOKENS", 2000)
    monkeypatch.setattr(encoding, "_CHUNK_CHARACTERS", 3000)


@pytest.mark.parametrize("name", ["a.txt", "wide.txt", "a.jsonl", "wide.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("tokenizer", ["byte", "./pretrained"])
def test_unshuffled_it_has_the_prepared_samples_through_two_epochs(name, tokenizer, small_spans):
    tiny_pretrained("gpt2") if tokenizer != "byte" else None
    paths = [write_corpus(name, documents(100)), write_corpus("b.jsonl", documents(20, seed=1))]
    prepared, streamed = (batches_of(on_text(path=paths, tokenizer=tokenizer, stream=one)) for one in (False, True))
    steps = range(1, prepared.train_samples // 4 + 3)
    assert samples(streamed, steps) == samples(prepared, steps)


def test_a_small_corpus_holds_out_what_the_prepared_one_does(small_spans):
    path = write_corpus("a.jsonl", documents())
    prepared, streamed = (batches_of(on_text(path=path, val_fraction=0.2, stream=one)) for one in (False, True))
    assert streamed.val_samples == prepared.val_samples and torch.equal(streamed.val(3).target, prepared.val(3).target)
    steps = range(1, prepared.train_samples // 8 + 9)
    assert samples(streamed, steps) == samples(prepared, steps)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_what_validates_is_never_trained_on(name, small_spans, monkeypatch):
    monkeypatch.setattr(text_stream, "_END_TOKENS", 3000)
    texts = [chr(0x100 + number) * 40 for number in range(400)]
    batches = batches_of(on_text(path=write_corpus(name, texts), val_fraction=0.3, shuffle=True))

    def letters(rows):
        return Counter(letter for row in rows for letter in bytes(t for t in row if t >= 0).decode(errors="ignore"))

    held = letters(row for number in range(batches.val_batches) for row in batches.val(number).target.tolist())
    trained = letters(samples(batches, range(1, 300)))
    assert len(held) > 5 and held.keys() & trained.keys() <= {"\n"} and len(held + trained) == 401


def test_a_validation_file_among_the_others_is_left_out():
    (
        write_corpus("all/a.jsonl", ["a" * 99]),
        write_corpus("all/b.jsonl", ["b" * 99]),
        write_corpus("val.jsonl", ["a" * 99]),
    )
    assert ord("a") not in sum(samples(batches_of(on_text(path="all", val_path="val.jsonl")), [1, 2]), ())


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_it_goes_on_from_any_cursor(name, shuffle, small_spans):
    mix = [{"path": write_corpus(name, documents()), "weight": 2}, {"path": write_corpus("b.jsonl", documents(30, 1))}]
    task = on_text(mix=mix, shuffle=shuffle)
    whole, expected, cursors = batches_of(task), {}, {}
    for step in range(1, 420):
        expected[step], cursors[step] = samples(whole, [step]), json.dumps(whole.cursors(step))
    for step in random.Random(0).sample(range(1, 400), 8):
        (resumed := batches_of(task)).seek(step, 8 * step, json.loads(cursors[step]))
        assert samples(resumed, range(step + 1, step + 15)) == [row for n in range(1, 15) for row in expected[step + n]]


def test_it_reads_neither_ahead_nor_again(small_spans, monkeypatch):
    def counting(location, spans):
        read.extend(spans)
        return read_spans(location, spans)

    task, read, read_spans = on_text(path=write_corpus("a.jsonl", documents(30_000))), [], Location.read_spans
    whole, resumed = batches_of(task), batches_of(task)
    monkeypatch.setattr(Location, "read_spans", counting)
    expected = samples(whole, range(1, 202))[-8:]
    assert max(span.start for span in read) < 50_000
    resumed.seek(200, 1600, whole.cursors(200))
    whole._source.train[0]._next and whole._source.train[0]._next.result()
    read.clear()
    assert samples(resumed, [201]) == expected and min(span.start for span in read if span.start) > 25_000


def test_a_bad_row_is_named_by_its_line_when_it_is_reached(small_spans):
    lines = Path(write_corpus("a.jsonl", documents())).read_bytes().splitlines(keepends=True)
    Path("a.jsonl").write_bytes(b"".join([*lines[:99], b"{broken\n", *lines[99:]]))
    batches = batches_of(on_text(path="a.jsonl"))
    with pytest.raises(raytrain.InputError, match=r"a\.jsonl:100: not valid JSON"):
        samples(batches, range(1, 300))
    assert samples(batches_of(on_text(path="a.jsonl", on_bad_row="skip")), range(1, 300))


def test_a_datasets_files_are_read_where_they_are(monkeypatch):
    write_corpus("set/train.parquet", documents()), write_corpus("set/test.parquet", documents(9, 1))
    opened, original = set(), Stream.opened
    monkeypatch.setattr(Stream, "opened", lambda stream: opened.add(str(stream)) or original(stream))
    streamed = batches_of(on_text(dataset="./set", val_split="test"))
    assert opened == {str(Path("set", f"{split}.parquet").absolute()) for split in ("train", "test")}
    assert samples(streamed, [1, 2]) == samples(batches_of(on_text(path="set/train.parquet", stream=False)), [1, 2])


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("train={epochs: 1, max_steps: null}", "length is not known"),
        ("data.tokenizer=bpe", "fitted"),
        ("data.workers=2", "in order"),
    ],
)
def test_what_needs_the_whole_corpus_is_refused(override, reason):
    with pytest.raises(raytrain.ExperimentError, match=reason):
        on_text(override, path="a.txt")


def test_a_run_resumes_on_another_layout_and_can_be_evaluated():
    def task(text):
        return on_text(*layout(text), "eval.max_samples=9", path="a.jsonl", shuffle=True, val_fraction=0.1)

    write_corpus("a.jsonl", documents())
    whole = train_on_ranks(task("data=1"))
    train_on_ranks(task("data=2"), stop_at=2)
    assert_same_result(train_on_ranks(task("pipeline=2"), fresh=False).result(), whole.result())
    assert raytrain.evaluate("experiment")["metrics"]["val/loss"] == pytest.approx(whole.series("val/loss")[-1])


ITERABLES = """
import random, torch

class Plain(torch.utils.data.IterableDataset):
    def __init__(self, shift=lambda: 0):
        self.done, self.shift = 0, shift

    def __iter__(self):
        first, self.first = getattr(self, "first", 0), 0
        for self.done in range(first + 1, 101):
            yield torch.tensor([self.done / 100 + self.shift(), random.random(), 0, 0, 0, 0]), torch.ones(2)

class Stateful(Plain):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.first = state["done"]

def by_rank():
    return Plain(lambda: torch.distributed.is_initialized() and torch.distributed.get_rank())

def split(kind):
    return {"train": globals()[kind](), "val": Plain()}
"""


def on_iterable(name, *overrides, **args):
    Path("own.py").write_text(ITERABLES)
    sections = {"model": {"type": "torch.nn:Linear", "args": {"in_features": 6, "out_features": 2}}}
    return regression("train.max_steps=20", *overrides, data={"type": f"own.py:{name}", "args": args}, **sections)


@pytest.mark.parametrize("kind", ["Plain", "Stateful"])
def test_an_iterable_dataset_goes_on_from_any_cursor(kind):
    task = on_iterable("split", kind=kind)
    whole, inputs, cursors = batches_of(task), {}, {}
    for step in range(1, 40):
        inputs[step], cursors[step] = whole.train(step).args[0], json.dumps(whole.cursors(step))
    assert sorted(torch.cat([*inputs.values()])[:100, 0].tolist()) == pytest.approx([n / 100 for n in range(1, 101)])
    for step in (1, 4, 5, 12, 13, 18, 30):
        (resumed := batches_of(task)).seek(step, 8 * step, json.loads(cursors[step]))
        assert all(torch.equal(resumed.train(step + n).args[0], inputs[step + n]) for n in range(1, 9))


def test_an_iterable_dataset_gives_every_layout_the_same_or_is_refused():
    whole = train_here(on_iterable("split", kind="Stateful"))
    train_on_ranks(on_iterable("split", "name=split", "parallel.data=2", kind="Stateful"), stop_at=7)
    resumed = train_on_ranks(on_iterable("split", "name=split", "parallel.data=2", kind="Stateful"), fresh=False)
    assert_same_result(resumed.result(), whole.result())
    with pytest.raises(RankError, match="gives each worker other samples"):
        train_on_ranks(on_iterable("by_rank", "parallel.data=2"))


@pytest.mark.long
@pytest.mark.ray
def test_a_ray_data_dataset_trains_as_its_rows_do():
    Path("own.py").write_text(
        "import torch\n"
        "def row(i):\n"
        "    return {'input': [i / 50] * 6, 'labels': [i % 2 * 1.0] * 2}\n"
        "def listed():\n"
        "    return [row(i) for i in range(50)]\n"
    )
    Path("on_ray.py").write_text(
        "import ray\n"
        "def rows():\n"
        "    ids = ray.data.range(50)\n"
        "    return ids.map(lambda r: {'input': [r['id'] / 50] * 6, 'labels': [r['id'] % 2 * 1.0] * 2})\n"
    )
    task = regression(
        data={"type": "own.py:listed"}, model={"type": "torch.nn:Linear", "args": {"in_features": 6, "out_features": 2}}
    )
    expected = raytrain.submit(task, debug=True, quiet=True).metrics["train/loss"]
    found = submit(write("two.yaml", task.public()), "data={type: on_ray.py:rows}", "parallel.data=2")
    assert found["metrics"]["train/loss"] == pytest.approx(expected, rel=1e-5)
