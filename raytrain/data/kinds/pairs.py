"""`pairs` data. A sample's rows are its anchor, its positive and its negatives."""

from typing import Any

import torch

from raytrain.config.plan import DataSummary
from raytrain.config.schema.data import PairData
from raytrain.data.kinds.records import RecordKind
from raytrain.data.reading.examples import TextRow, pair_of
from raytrain.data.reading.fields import Columns
from raytrain.data.samples import masked_inputs
from raytrain.data.text.records import PairEncoder, Record
from raytrain.data.text.tokenizers import TokenizerFiles
from raytrain.tensors.batch import Batch


class PairKind(RecordKind[PairData]):
    def meaning(self, row: Any, columns: Columns) -> TextRow:
        return pair_of(row, columns)

    def encoder(self, files: TokenizerFiles) -> PairEncoder:
        return PairEncoder(files, self.config.seq_len)

    def collate(self, prepared: DataSummary, records: list[Record]) -> Batch:
        """A sample with fewer negatives than others gets fillers, which are marked as not `present`."""
        each, pad = max(len(record.sequences) for record in records), prepared.head["pad_token_id"]
        rows = [row for record in records for row in [*record.sequences, *[[pad]] * each][:each]]
        present = torch.tensor([place < len(record.sequences) for record in records for place in range(each)])
        inputs = masked_inputs(rows, pad, self.config.seq_len)
        return Batch(len(records), (), inputs, None, rows_per_sample=each, extras={"present": present})

    def _title(self, sample: Batch, row: int) -> str:
        return ["anchor: ", "positive: ", "negative: "][min(row, 2)] if sample.extras["present"][row] else "filler: "
