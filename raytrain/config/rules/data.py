"""Validation rules for the `data` section."""

import codecs

from raytrain.config.rules.base import Conflict, Conflicts, Rules
from raytrain.config.schema.base import Section
from raytrain.config.schema.data import DataOrigin, Files, Loading, Sources, SyntheticData, TextData, TokenData
from raytrain.config.schema.evaluation import Eval
from raytrain.config.schema.learning import Train
from raytrain.core.text import listed

rules = Rules()
SMALLEST_BPE = 257


def _given(section: Section, *keys: str) -> list[str]:
    fields = type(section).model_fields
    return [key for key in keys if getattr(section, key) != fields[key].get_default(call_default_factory=True)]


@rules.add
def each_source_is_named_once(data: Section) -> Conflicts:
    if not isinstance(data, Sources):
        return
    for key in _given(data, *DataOrigin.model_fields) if data.mix else ():
        yield Conflict((f"data.{key}", "data.mix"), "with data.mix, each part has its own. Move it there.")
    for index, part in enumerate(data.parts):
        within = f"data.mix.{index}" if data.mix else "data"
        if not part.path and not part.dataset:
            yield Conflict((f"{within}.path",), "this key is required. Set it to files, or set `dataset` or `mix`.")
        if part.path and part.dataset:
            yield Conflict((f"{within}.dataset", f"{within}.path"), "`path` names the data already. Keep one.")
        for key in () if part.dataset else _given(part, "subset", "split", "val_split"):
            yield Conflict((f"{within}.{key}",), "this belongs to a `dataset`. Remove it; `val_path` names files.")
        if part.val_path and part.val_split:
            yield Conflict((f"{within}.val_split",), "`val_path` names the validation data already. Keep one.")
        yield from _reading_conflicts(data, part, within)


def _reading_conflicts(data: Sources, part: DataOrigin, within: str) -> Conflicts:
    if isinstance(data, TokenData):
        for key in _given(part, "dataset", "format", "encoding", "columns"):
            yield Conflict((f"{within}.{key}",), "ready tokens are read from .npy and .bin files alone. Remove this.")
        return
    if part.encoding != "auto" and not _is_text_encoding(part.encoding):
        yield Conflict((f"{within}.encoding",), f"`{part.encoding}` is no known encoding. Use one such as cp1252.")
    if not any(set(part.columns) <= roles for roles in data.column_sets):
        roles = listed(listed(sorted(roles, reverse=True), "and") for roles in data.column_sets)
        yield Conflict((f"{within}.columns",), f"`{data.type}` data has {roles}. Name only those.")


def _is_text_encoding(name: str) -> bool:
    try:
        return isinstance("".encode(name), bytes) and bool(codecs.getincrementaldecoder(name))
    except (LookupError, ValueError):
        return False


@rules.add
def only_a_new_tokenizer_has_a_size(data: Section) -> Conflicts:
    if isinstance(data, TokenData):
        if data.tokenizer in ("char", "bpe"):
            yield Conflict(("data.tokenizer",), "there is no text to fit it to. Name the one that made the tokens.")
        for key in _given(data, "on_bad_row", "prepare_on", "special_tokens"):
            yield Conflict((f"data.{key}",), "ready tokens have no rows, and need no tokenizing. Remove this.")
    elif isinstance(data, Files) and data.vocab_size:
        if data.tokenizer != "bpe":
            yield Conflict(("data.vocab_size", "data.tokenizer"), "needs `tokenizer: bpe`. Set that, or remove this.")
        elif data.vocab_size < SMALLEST_BPE:
            yield Conflict(("data.vocab_size",), f"the bytes and the end token take {SMALLEST_BPE}. Raise it.")


@rules.add
def lengths_form_a_range(data: Section) -> Conflicts:
    if isinstance(data, SyntheticData) and data.min_seq_len and data.min_seq_len > data.seq_len:
        yield Conflict(("data.min_seq_len", "data.seq_len"), f"is more than data.seq_len ({data.seq_len}). Lower it.")


@rules.add
def added_tokens_need_a_vocabulary(data: Section) -> Conflicts:
    if isinstance(data, TextData) and data.special_tokens and data.tokenizer in ("byte", "char"):
        message = f"`{data.tokenizer}` has no special tokens. Use `bpe`, or a Hugging Face tokenizer."
        yield Conflict(("data.special_tokens", "data.tokenizer"), message)


@rules.add
def a_stream_is_not_read_ahead(data: Section) -> Conflicts:
    if isinstance(data, TextData) and data.stream:
        if data.tokenizer in ("char", "bpe"):
            message = f"`{data.tokenizer}` is fitted to a corpus beforehand. Use `byte`, or a tokenizer's id or folder."
            yield Conflict(("data.tokenizer", "data.stream"), message)
        for key in _given(data, "prepare_on"):
            yield Conflict((f"data.{key}", "data.stream"), "the workers tokenize a stream. Remove this.")


@rules.add
def a_stream_has_no_epochs(data: Loading, train: Train, eval: Eval) -> Conflicts:
    if getattr(data, "stream", False) is True:
        yield from stream_conflicts(data, train, eval)


def stream_conflicts(data: Loading, train: Train, eval: Eval) -> Conflicts:
    if train.epochs:
        yield Conflict(("train.epochs",), "a stream's length is not known. Use train.max_steps or train.max_tokens.")
    if eval.every == "epoch":
        yield Conflict(("eval.every",), "a stream's length is not known. Give a number of steps.")
    if data.workers not in (0, "auto"):
        yield Conflict(("data.workers",), "a stream is read in order, by the worker itself. Remove this.")
