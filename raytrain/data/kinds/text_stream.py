"""`text` data with `stream: true`. Only what validates is prepared."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary, PreparedPart, StreamedFiles
from raytrain.core.errors import InputError, TransientError
from raytrain.core.seeds import derive_seed
from raytrain.data.cache import Cache, local_folder
from raytrain.data.corpus import Corpus, CorpusWriter, cached_corpus
from raytrain.data.inputs import Inputs
from raytrain.data.kinds.text import TextKind
from raytrain.data.order import SampleOrder
from raytrain.data.reading.documents import Reader
from raytrain.data.reading.finding import size_of, streamed_files
from raytrain.data.samples import SampleSource, validation_start
from raytrain.data.streaming import SampleStream
from raytrain.data.tasks import Tokenize
from raytrain.data.text.encoding import DocumentEncoder, Encoded
from raytrain.data.text.tokenizers import Tokenizer, read_tokenizer
from raytrain.data.text_stream import Spans, TextBuffers
from raytrain.data.tokenizing import Tokenizing, token_type
from raytrain.storage.digests import digest_of
from raytrain.storage.location import Location

_SIZES_ASKED_AT_ONCE = 32


class TextStreamKind(TextKind):
    def open(self, prepared: DataSummary) -> SampleSource:
        source = super().open(prepared)
        train = [
            self._stream(index, part.stream, prepared) if part.stream else samples
            for index, (part, samples) in enumerate(zip(prepared.parts, source.train, strict=True))
        ]
        return replace(source, train=train)

    def _parts(self, work: Tokenizing, tokenizer: Tokenizer | None) -> tuple[PreparedPart, ...]:
        assert tokenizer
        parts = []
        for index, (origin, named) in enumerate(zip(self.config.parts, work.inputs.validation, strict=True)):
            with blaming(self.experiment, named.key if named else "data"):
                val = self._corpus(work, tokenizer, named) if named else None
            with blaming(self.experiment, self.config.key_of(index, "dataset" if origin.dataset else "path")):
                if val and work.validation_only:
                    parts.append(PreparedPart(val, val, origin.weight))
                else:
                    parts.append(self._part(index, work.inputs, tokenizer, val))
        return tuple(parts)

    def _part(self, index: int, inputs: Inputs, tokenizer: Tokenizer, val: str | None) -> PreparedPart:
        config, files = self.config, self._files(index)
        with ThreadPoolExecutor(1 if files[0].local else _SIZES_ASKED_AT_ONCE) as threads:
            sizes = dict(zip(files, threads.map(size_of, files), strict=True))
        trained = inputs.without_validation_files(sizes)
        if not any(trained.values()):
            raise InputError("its files are empty, or are validation files. Name others to train on.")
        sizes = {file: trained.get(file, 0) for file in files}
        spans = self._spans(index, sizes, tokenizer)
        end = spans.end() if config.val_fraction and not val else {}
        digest = digest_of([(one.tokens[0].tobytes().hex(), one.ends) for one in end.values()], tokenizer.vocab_size)
        entry = cached_corpus(
            Cache(Location(self.experiment.storage)), digest, token_type(tokenizer), partial(_fill, end)
        )
        left, kept = validation_start(Corpus(entry), config.val_fraction, config.val_tolerance), {}
        for key, encoded in end.items():
            kept[key], left = max(left, 0), left - len(encoded.tokens[0])
        stream = StreamedFiles(tuple(sizes.values()), digest_of(spans.fingerprint(), tokenizer.vocab_size), kept)
        return PreparedPart(entry, val, config.parts[index].weight, stream)

    def _stream(self, index: int, stream: StreamedFiles, prepared: DataSummary) -> SampleStream:
        config, files, seed = self.config, self._files(index), derive_seed(self.experiment.seed, "stream", index)
        if len(files) != len(stream.sizes):
            raise TransientError(
                f"This worker finds {len(files):,} files to stream, and the driver has found {len(stream.sizes):,}. "
                "Every node must see the same ones."
            )
        tokenizer = read_tokenizer(Location(str(local_folder(str(prepared.tokenizer_entry)))))
        assert tokenizer
        spans = self._spans(index, dict(zip(files, stream.sizes, strict=True)), tokenizer)
        buffers = TextBuffers(spans, stream.kept, config.seq_len, SampleOrder(len(spans), seed, config.shuffle))
        identity = digest_of(stream.fingerprint, config.seq_len, config.shuffle, seed)
        return SampleStream(buffers, identity, seed, shuffle=config.shuffle, reads_ahead=True)

    def _files(self, index: int) -> list[Location]:
        return streamed_files(self.config.parts[index], Location(self.experiment.storage).local)

    def _spans(self, index: int, sizes: dict[Location, int], tokenizer: Tokenizer) -> Spans:
        skips, encoder = self.config.on_bad_row == "skip", DocumentEncoder(tokenizer.files)
        filled = {file: size for file, size in sizes.items() if size}
        return Spans(filled, Tokenize(self.config.parts[index], skips, Reader.passages, encoder))


def _fill(chunks: dict[tuple[int, int], Encoded], writer: CorpusWriter) -> None:
    for encoded in chunks.values():
        writer.add(encoded.tokens[0], encoded.ends)
