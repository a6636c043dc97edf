"""The rows that axolotl's collator takes under `skip_prepare_dataset`.

The positions keep the sequences apart. An `attention_mask` would take their place, so there is none. Flash attention
heeds positions only in a batch of one row, and that is what `seq_lengths` is for: the collator cannot stack a column of
uneven lengths, so a larger batch fails instead of leaking.
"""

from typing import Any

from stream.formats import arrow
from stream.formats.arrow import blocks, lists, scan
from stream.formats.rows import Column
from stream.model.bins import Bins, positions_of

__all__ = ["Writer", "blocks", "scan"]


class Writer(arrow.Writer):
    def shown(self, bins: Bins, columns: dict[str, Column]) -> dict[str, Any]:
        shown = {name: lists(columns[name]) for name in ("input_ids", "labels", "seq_lengths")}
        return shown | {"position_ids": lists(Column(positions_of(bins), columns["input_ids"].bounds))}
