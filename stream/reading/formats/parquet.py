"""Parquet files."""

from collections.abc import Iterator
from typing import IO, Any

from stream.errors import import_extra
from stream.reading.formats import Table
from stream.reading.tables import MOST_ROWS


def open_table(file: IO[bytes], batch_bytes: int) -> Table:
    parquet = import_extra("pyarrow.parquet", "parquet")
    table = parquet.ParquetFile(file, buffer_size=batch_bytes, pre_buffer=False, page_checksum_verification=True)

    def batches(columns: list[str]) -> Iterator[Any]:
        for group in range(table.num_row_groups):
            facts = table.metadata.row_group(group)
            rows = max(1, min(MOST_ROWS, batch_bytes * facts.num_rows // max(facts.total_byte_size, 1)))
            yield from table.iter_batches(rows, [group], columns, use_threads=False)

    return Table(table.schema_arrow, batches, table.metadata.num_rows)
