"""The rows that LLaMA-Factory makes itself under `neat_packing`: `attention_mask` numbers the sequences from 1.

Its collator pads a batch to a multiple of 8, but not the positions. So all rows are filled up to one such width, with
0 in the mask. That filling is no part of a bin.
"""

from typing import Any

import numpy as np

from stream.formats import arrow
from stream.formats.arrow import blocks, lists, pyarrow, scan
from stream.formats.rows import Column
from stream.model.bins import Bins, offsets, positions_of
from stream.model.records import IGNORED_LABEL

__all__ = ["Writer", "blocks", "scan"]

_WIDTH_MULTIPLE = 8


class Writer(arrow.Writer):
    def shown(self, bins: Bins, columns: dict[str, Column]) -> dict[str, Any]:
        width = -(-self._layout.pack_size // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
        tokens, sequences = np.diff(columns["input_ids"].bounds), np.diff(bins.bounds)
        is_token = (np.arange(width) < tokens[:, None]).ravel()

        def filled(values: Any, filling: int) -> Any:
            rows = np.full(len(is_token), filling, np.int32)
            rows[is_token] = values
            return lists(Column(rows, np.arange(len(bins) + 1) * width))

        numbers = np.arange(1, len(bins.seq_lengths) + 1) - np.repeat(bins.bounds[:-1], sequences)
        return {
            "input_ids": filled(bins.input_ids, self._layout.pad_id),
            "labels": filled(columns["labels"].values, IGNORED_LABEL),
            "position_ids": filled(positions_of(bins), 0),
            "attention_mask": filled(numbers.repeat(bins.seq_lengths), 0),
            "packing_params": _packing_params(bins, width, tokens),
        }


def _packing_params(bins: Bins, width: int, tokens: Any) -> Any:
    """For a model with positions in several dimensions, such as Qwen2-VL, the collator makes them anew from these."""
    rows = []
    for first, last, used in zip(bins.bounds, bins.bounds[1:], tokens.tolist(), strict=False):
        boundaries = offsets(bins.seq_lengths[first:last]).tolist() + [width] * (used < width)
        rows.append({"sequence_boundaries": boundaries, "right_padding_length": width - used})
    number = pyarrow.int32()
    fields = {"sequence_boundaries": pyarrow.list_(number), "right_padding_length": number}
    return pyarrow.array(rows, pyarrow.struct(fields))
