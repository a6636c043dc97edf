"""TRL rows in Parquet."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stream.errors import import_extra
from stream.formats.rows import Column, bin_of, refuse_late_mask, trl_columns
from stream.model.bins import Bin, Bins, gather
from stream.model.layout import RowLayout

arrow: Any = import_extra("pyarrow", "parquet")
parquet: Any = import_extra("pyarrow.parquet", "parquet")

# Trainers read a whole row group for each shuffled row, so groups are small.
_GROUP_ROWS = 500
_GROUP_TOKENS = 1 << 20
_SOURCE = [("file", arrow.string()), ("line", arrow.int64()), ("first_token", arrow.int64())]


class Writer:
    def __init__(self, path: Path, layout: RowLayout) -> None:
        self._layout = layout
        self._group_rows = max(1, min(_GROUP_ROWS, _GROUP_TOKENS // layout.pack_size))
        self._held = self._table(gather([], layout, sources=True))
        self._file = parquet.ParquetWriter(
            str(path),
            self._held.schema,
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,
        )

    def columns(self, bins: Bins) -> dict[str, Column]:
        refuse_late_mask(bins, self._layout)
        return trl_columns(bins, self._layout)

    def _table(self, bins: Bins) -> Any:
        arrays, source = {}, arrow.struct(_SOURCE + [("kept", arrow.string())] * self._layout.keeps)
        for name, column in self.columns(bins).items():
            values = arrow.array(column.values, source if name == "sources" else None)
            arrays[name] = arrow.ListArray.from_arrays(np.asarray(column.bounds, np.int32), values)
        return arrow.table(arrays)

    def write(self, bins: Bins) -> None:
        self._held = arrow.concat_tables([self._held, self._table(bins)])
        while len(self._held) >= self._group_rows:
            self._write_group()

    def _write_group(self) -> None:
        self._file.write_table(self._held.slice(0, self._group_rows).combine_chunks())
        self._held = self._held.slice(self._group_rows)

    def finish(self) -> None:
        if len(self._held):
            self._write_group()
        self.close()

    def close(self) -> None:
        self._file.close()


def read(path: Path) -> Iterator[Bin]:
    """Reads the rows of either Parquet format."""
    with path.open("rb") as file:
        table = parquet.ParquetFile(file, pre_buffer=False)
        for group in range(table.num_row_groups):
            rows = table.read_row_group(group, use_threads=False)
            for cells in zip(*rows.columns, strict=True):
                yield bin_of(
                    {
                        name: cell.as_py() if name == "sources" else cell.values.to_numpy(zero_copy_only=False)
                        for name, cell in zip(rows.column_names, cells, strict=True)
                    }
                )


def count(path: Path) -> int:
    return int(parquet.read_metadata(str(path)).num_rows)
