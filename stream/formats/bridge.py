"""NeMo's rows in Parquet, as Megatron-Bridge reads them."""

from stream.formats import parquet
from stream.formats.parquet import blocks, scan
from stream.formats.rows import Column, nemo_columns
from stream.model.bins import Bins

__all__ = ["Writer", "blocks", "scan"]


class Writer(parquet.Writer):
    def columns(self, bins: Bins) -> dict[str, Column]:
        return nemo_columns(bins, self._layout)
