"""`preference` data. A pair is one sample of two rows: the chosen answer's, and the rejected one's."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain.config.plan import DataSummary
from raytrain.config.schema.data import PreferenceData
from raytrain.config.schema.loss import Kto, Reward
from raytrain.core.seeds import derive_seed
from raytrain.data.corpus import Corpus
from raytrain.data.kinds.records import RecordKind
from raytrain.data.reading.examples import TextRow, preference_of
from raytrain.data.reading.fields import Columns
from raytrain.data.samples import answers_batch, held_out_rows, masked_inputs
from raytrain.data.text.records import PreferenceEncoder, Record
from raytrain.data.text.tokenizers import TokenizerFiles
from raytrain.data.tokenizing import Means
from raytrain.tensors.batch import Batch


class PreferenceKind(RecordKind[PreferenceData]):
    @property
    def _is_unpaired(self) -> bool:
        return isinstance(self.experiment.loss, Kto)

    def meaning(self, row: Any, columns: Columns) -> TextRow:
        return preference_of(row, columns, as_chat=bool(self.config.chat_template), takes_single=self._is_unpaired)

    def encoder(self, files: TokenizerFiles) -> PreferenceEncoder:
        return PreferenceEncoder(files, self.config.seq_len, self._is_unpaired)

    def prepare(self, means: Means) -> DataSummary:
        data, is_reward = super().prepare(means), isinstance(self.experiment.loss, Reward)
        return (
            replace(data, head=data.head | {"labels": ["reward"], "problem_type": "regression"}) if is_reward else data
        )

    def collate(self, prepared: DataSummary, records: list[Record]) -> Batch:
        rows, most = [(tokens, one.note["start"]) for one in records for tokens in one.sequences], self.config.seq_len
        if isinstance(self.experiment.loss, Reward):
            inputs = masked_inputs([tokens for tokens, _ in rows], prepared.head["pad_token_id"], most)
            return Batch(len(records), (), inputs, None, rows_per_sample=2)
        keys = [derive_seed(start, *tokens) for tokens, start in rows]
        if not self._is_unpaired:
            return answers_batch(rows, 2, most, keys=keys)
        # KTO's baseline comes from each prompt with the answer of the sample before it.
        pairs = zip(rows, [rows[-1], *rows[:-1]], strict=True)
        mismatched = answers_batch(
            [((own[:start] + other[at:])[:most], start) for (own, start), (other, at) in pairs], 1, most
        )
        desirable = torch.tensor([one.note["desirable"] for one in records])
        return answers_batch(
            rows, 1, most, keys=keys, desirable=desirable, mismatched=(mismatched.kwargs, mismatched.target)
        )

    def _held_out(self, corpus: Corpus, prepared: DataSummary) -> NDArray[np.bool_]:
        """Neighbours with one prompt, such as the halves of a pair, stay together. Files often alternate labels too."""
        if not self._is_unpaired:
            return super()._held_out(corpus, prepared)
        prompts = [hash(corpus.document(row)[: note["start"]].tobytes()) for row, note in enumerate(corpus.notes())]
        groups = np.cumsum(np.diff(prompts, prepend=prompts[0]) != 0)
        return held_out_rows(groups[-1] + 1, self.config.val_fraction)[groups]

    def _title(self, sample: Batch, row: int) -> str:
        if self._is_unpaired:
            return "desirable: " if sample.extras["desirable"][row] else "undesirable: "
        return ["chosen: ", "rejected: "][row]
