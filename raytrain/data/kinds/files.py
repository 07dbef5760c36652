"""The base class of the kinds of data whose files become tokens in the cache."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TypeVar

from raytrain.config.loader import blaming, refusal
from raytrain.config.plan import DataSummary, PreparedPart
from raytrain.config.rules import Conflict
from raytrain.config.schema.data import Files, Sources
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import HuggingFace
from raytrain.core.errors import InputError
from raytrain.core.text import counted
from raytrain.data import outline
from raytrain.data.cache import local_folder
from raytrain.data.corpus import Corpus, corpora_of
from raytrain.data.inputs import Input
from raytrain.data.kinds.base import NOTHING_PREPARED, DataKind, Span
from raytrain.data.model_settings import model_setting
from raytrain.data.outline import StandIn
from raytrain.data.samples import (
    Joined,
    Samples,
    SampleSource,
)
from raytrain.data.text import making
from raytrain.data.text.template import with_template
from raytrain.data.text.tokenizers import FastTokenizer, PlainTokenizer, Tokenizer, load_tokenizer, read_tokenizer
from raytrain.data.tokenizing import Means, Texts, Tokenizing
from raytrain.storage.digests import digest_of
from raytrain.storage.location import Location
from raytrain.tensors.batch import IGNORE, Batch

Config = TypeVar("Config", bound=Files)
_PRINTABLE_ASCII = "".join(map(chr, range(32, 127)))
"""A chat template writes words of its own, which a `char` tokenizer must be able to spell."""


class FileKind(DataKind[Config]):
    blamed_key = "data.path"

    def prepare(self, means: Means) -> DataSummary:
        return self.tokenize(means, None, for_encoder_decoder=_is_encoder_decoder(self.experiment))

    def tokenize(
        self, means: Means, tokenizer: Tokenizer | None, *, for_encoder_decoder: bool, validation_only: bool = False
    ) -> DataSummary:
        if for_encoder_decoder and not self._suits_encoder_decoder():
            message = (
                "an encoder-decoder model learns from prompts and completions. "
                "Use `chat`, without packing, a template or train_on_prompts."
            )
            raise refusal(self.experiment, Conflict(("data.packing", "data.chat_template", "data.type"), message))
        work = Tokenizing(
            self.experiment,
            self.config,
            means,
            for_encoder_decoder=for_encoder_decoder,
            validation_only=validation_only,
        )
        tokenizer = tokenizer or self._tokenizer(work)
        parts = self._parts(work, tokenizer)
        corpora = corpora_of(parts)
        alphabet = tokenizer.alphabet if isinstance(tokenizer, PlainTokenizer) else None
        are_named = [bool(part.val) for part in parts]
        streams = [part.stream.fingerprint for part in parts if part.stream]
        entry = work.stored(tokenizer) if tokenizer else None
        return replace(
            NOTHING_PREPARED,
            vocab_size=self._vocab_size(tokenizer, corpora),
            fingerprint=digest_of(alphabet, [corpus.fingerprint for corpus in corpora], are_named, *streams),
            val_fingerprint=digest_of(
                alphabet, [Corpus(part.val or part.train).fingerprint for part in parts], are_named
            ),
            parts=parts,
            tokenizer=entry and str(local_folder(entry)),
            tokenizer_entry=entry,
            is_chat=self.config.has_conversations,
            for_encoder_decoder=for_encoder_decoder,
            warnings=(*work.inputs.warnings, *warnings_of(self.config, corpora)),
        )

    def open(self, prepared: DataSummary) -> SampleSource:
        splits = [self._split(part, prepared) for part in prepared.parts]
        return SampleSource(
            train=[train for train, _ in splits],
            val=Joined([val for _, val in splits]),
            weights=[part.weight for part in prepared.parts],
        )

    def check_sizes(self, prepared: DataSummary, source: SampleSource) -> None:
        config = self.config
        for index, (part, samples) in enumerate(zip(prepared.parts, source.train, strict=True)):
            if not len(samples):
                what = f"data.mix.{index}" if config.mix else "the text"
                raise InputError(
                    f"{what} has {counted(len(Corpus(part.train).tokens), 'token')}, which leaves too few for one "
                    f"sample of {config.seq_len:,}. Give more, or lower data.seq_len."
                )
        if config.val_fraction and not len(source.val):
            raise InputError("the data is too short to hold any of it out. Raise data.val_fraction, or set it to 0.")

    def stand_in(self) -> StandIn | None:
        return outline.stand_in(self.experiment, self.config)

    def spans(self, samples: Iterable[Batch], prepared: DataSummary) -> list[list[Span]]:
        tokenizer = read_tokenizer(Location(prepared.tokenizer)) if prepared.tokenizer else None
        return [list(_token_spans(sample, tokenizer, prepared)) for sample in samples]

    def _parts(self, work: Tokenizing, tokenizer: Tokenizer | None) -> tuple[PreparedPart, ...]:
        return work.parts(partial(self._corpus, work, tokenizer))

    @abstractmethod
    def _corpus(self, work: Tokenizing, tokenizer: Tokenizer | None, one: Input) -> str:
        """The cache's entry with the tokens of some files."""

    @abstractmethod
    def _split(self, part: PreparedPart, prepared: DataSummary) -> tuple[Samples, Samples]:
        """A source's training and validation samples."""

    def _tokenizer(self, work: Tokenizing) -> Tokenizer | None:
        return self._with_special_tokens(work.tokenizer(lambda reader: (one.text for one in reader.passages())))

    def _fast_tokenizer(self, work: Tokenizing, texts: Texts) -> FastTokenizer:
        """One of Hugging Face's, with an end token if it is made here."""
        tokenizer = work.tokenizer(texts, alphabet=_PRINTABLE_ASCII)
        if isinstance(tokenizer, PlainTokenizer):
            tokenizer = load_tokenizer(making.as_fast(tokenizer, with_end=True))
        tokenizer = self._with_special_tokens(tokenizer)
        assert isinstance(tokenizer, FastTokenizer)
        return tokenizer

    def _with_special_tokens(self, tokenizer: Tokenizer) -> Tokenizer:
        if not (tokens := self.config.special_tokens):
            return tokenizer
        with blaming(self.experiment, "data.special_tokens"):
            return load_tokenizer(making.with_special_tokens(tokenizer.files, tokens))

    def _vocab_size(self, tokenizer: Tokenizer | None, corpora: list[Corpus]) -> int:
        assert tokenizer
        return tokenizer.vocab_size

    def _suits_encoder_decoder(self) -> bool:
        return False


def templated(experiment: Experiment, tokenizer: FastTokenizer, template: str | None) -> Tokenizer:
    with blaming(experiment, "data.chat_template" if template else "data.tokenizer"):
        return load_tokenizer(with_template(tokenizer, template))


def _is_encoder_decoder(experiment: Experiment) -> bool:
    if not isinstance(model := experiment.model, HuggingFace) or experiment.task:
        return False
    if model.task != "auto":
        return model.task == "seq2seq"
    has_both = bool(model_setting(experiment, "is_encoder_decoder"))
    return model.task_for(model_setting(experiment, "architectures"), is_encoder_decoder=has_both) == "seq2seq"


def warnings_of(config: Sources, corpora: list[Corpus]) -> Iterator[str]:
    counts = [corpus.counts for corpus in corpora]
    if skipped := sum(one.skipped for one in counts):
        first = next(one.faults[0] for one in counts if one.skipped)
        more = " `raytrain prepare` lists more." * (skipped > 1)
        yield f"Skipped {counted(skipped, 'bad row')}. The first is {first}{more}"
    rows = counted(
        sum(one.documents + one.dropped + one.unlearned for one in counts),
        "conversation" if config.has_conversations else "row",
    )
    if cut := sum(one.cut for one in counts):
        places = _first_of([place for one in counts for place in one.cut_rows], cut)
        yield f"Of {rows}, data.seq_len ({config.sequence_length:,}) cuts {cut:,} short: {places}"
    if dropped := sum(one.dropped for one in counts):
        places = _first_of([place for one in counts for place in one.dropped_rows], dropped)
        yield f"Of {rows}, data.seq_len ({config.sequence_length:,}) drops {dropped:,} before any answer: {places}"
    if unlearned := sum(one.unlearned for one in counts):
        yield f"Of {rows}, {unlearned:,} marked as not to be learned {'is' if unlearned == 1 else 'are'} left out."


def _first_of(places: list[str], count: int) -> str:
    return "; ".join(places[:3]) + (f"; and {count - 3:,} more. `raytrain prepare` lists more." if count > 3 else ".")


def _token_spans(sample: Batch, tokenizer: Tokenizer | None, data: DataSummary) -> Iterator[Span]:
    for trained, group in groupby(_marked_tokens(sample, data), key=lambda marked: marked[1]):
        tokens = [token for token, _ in group]
        yield Span(tokenizer.decode(tokens) if tokenizer else " ".join(map(str, tokens)) + " ", trained)


def _marked_tokens(sample: Batch, data: DataSummary) -> Iterator[tuple[int, bool]]:
    inputs, labels = sample.input_tensors()[0][0].tolist(), sample.target[0].tolist()
    if data.for_encoder_decoder:
        yield from ((token, False) for token in inputs[: int(sample.kwargs["attention_mask"].sum())])
        yield from ((label, True) for label in labels if label != IGNORE)
        return
    labels = labels[: max(place for place, label in enumerate(labels) if label != IGNORE) + 1]  # the rest is padding
    positions = sample.kwargs["position_ids"][0].tolist() if "position_ids" in sample.kwargs else range(len(inputs))
    for place, label in enumerate(labels):
        if positions[place] == 0:
            yield inputs[place], False
        if label != IGNORE:
            yield label, True
        elif positions[place + 1]:
            yield inputs[place + 1], False
