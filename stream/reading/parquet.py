"""Parquet files as records, a few rows at a time."""

from collections.abc import Collection, Iterator
from typing import IO, Any

from stream.errors import BadRecord, DataError, import_extra
from stream.reading.chunks import CHUNK_BYTES
from stream.reading.framing import Raw
from stream.reading.objects import to_raw

MAGIC = b"PAR1"
# A dictionary-encoded row can be far larger than the file says, so few are decoded at once.
_MOST_ROWS = 128


def parquet_rows(file: IO[bytes], name: str, wanted: Collection[str], limit: int) -> Iterator[list[Raw]]:
    """Only the `wanted` columns are read."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        table = parquet.ParquetFile(file, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True)
        columns = [column for column in table.schema_arrow.names if column in wanted]
        unread = dict.fromkeys(column for column in table.schema_arrow.names if column not in wanted)
        records: list[Raw] = []
        size = 0
        for group in range(table.num_row_groups):
            facts = table.metadata.row_group(group)
            rows = max(1, min(_MOST_ROWS, CHUNK_BYTES * facts.num_rows // max(facts.total_byte_size, 1)))
            for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                for row in _rows(batch):
                    # The other columns' names stay, for the message that shows a record's keys.
                    records.append(raw := to_raw(row | unread, limit) if isinstance(row, dict) else row)
                    size += len(raw) if isinstance(raw, bytes) else 1
                    if size >= CHUNK_BYTES:
                        yield records
                        records, size = [], 0
        yield records
    except (arrow.ArrowException, OSError) as error:
        raise DataError(f"the Parquet file is truncated or corrupt ({error}); fetch or write it again", name) from error


def _rows(batch: Any) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except UnicodeDecodeError as error:
        if len(batch) == 1:
            return [BadRecord("bad-utf8", f"bad UTF-8: {error.reason}")]
        return [row for place in range(len(batch)) for row in _rows(batch.slice(place, 1))]
