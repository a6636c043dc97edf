"""Parquet and Arrow files as records, a few rows at a time."""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from stream.errors import BadRecord, DataError, import_extra
from stream.reading.framing import Raw
from stream.reading.objects import restored_raw, to_raw

PARQUET_MAGIC = b"PAR1"
_ARROW_MAGIC, _CONTINUATION = b"ARROW1", b"\xff" * 4
_STREAM_END = _CONTINUATION + bytes(4)
# A dictionary-encoded row can be far larger than the file says, so few are decoded at once.
_MOST_ROWS = 128

Restore = Callable[[Any], Any]
# Given a file's columns: those that may hold the text or tokens, and the others that are to be read.
ChooseColumns = Callable[[list[str]], tuple[set[str], set[str]]]


class _Opened(NamedTuple):
    """`batches` gives the rows of some columns, a few at a time. `rows` may be an estimate."""

    schema: Any
    batches: Callable[[list[str]], Iterator[Any]]
    rows: float


def _open_parquet(file: IO[bytes], batch_bytes: int) -> _Opened:
    parquet = import_extra("pyarrow.parquet", "parquet")
    table = parquet.ParquetFile(file, buffer_size=batch_bytes, pre_buffer=False, page_checksum_verification=True)

    def batches(columns: list[str]) -> Iterator[Any]:
        for group in range(table.num_row_groups):
            facts = table.metadata.row_group(group)
            rows = max(1, min(_MOST_ROWS, batch_bytes * facts.num_rows // max(facts.total_byte_size, 1)))
            yield from table.iter_batches(rows, [group], columns, use_threads=False)

    return _Opened(table.schema_arrow, batches, table.metadata.num_rows)


def _open_arrow_file(file: IO[bytes], batch_bytes: int) -> _Opened:
    reader = import_extra("pyarrow.ipc", "parquet").open_file(file)
    count = reader.num_record_batches
    rows = count and count * len(reader.get_batch(0))
    return _Opened(reader.schema, partial(_sliced, map(reader.get_batch, range(count))), rows)


def _open_arrow_stream(file: IO[bytes], batch_bytes: int) -> _Opened:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    reader = import_extra("pyarrow.ipc", "parquet").open_stream(file)

    def to_the_end() -> Iterator[Any]:
        """Arrow stops quietly where a stream is cut between two batches, or where a second one is joined to it."""
        end = file.tell()
        for batch in reader:
            end = file.tell()
            yield batch
        if end + len(_STREAM_END) != size:
            raise OSError("its batches do not end where it does")

    first = list(islice(batches := to_the_end(), 1))
    return _Opened(reader.schema, partial(_sliced, chain(first, batches)), sum(map(len, first)) * size / file.tell())


def _sliced(batches: Iterator[Any], columns: list[str]) -> Iterator[Any]:
    for batch in batches:
        chosen = batch.select(columns)
        for column in chosen.columns:  # Arrow has no checksums, and trusts the offsets that it has read.
            column.validate(full=True)
        yield from (chosen.slice(start, _MOST_ROWS) for start in range(0, len(batch), _MOST_ROWS))


class TableKind(NamedTuple):
    """A whole file begins with `start` and ends with `end`."""

    name: str
    start: bytes
    end: bytes
    open: Callable[[IO[bytes], int], _Opened]

    def is_whole(self, file: IO[bytes]) -> bool:
        file.seek(max(len(self.start), file.seek(0, os.SEEK_END) - len(self.end)))
        return file.read(len(self.end)) == self.end

    def rows(
        self, file: IO[bytes], name: str, choose: ChooseColumns, limit: int, batch_bytes: int
    ) -> Iterator[list[Raw]]:
        arrow = import_extra("pyarrow", "parquet")
        try:
            table = self.open(file, batch_bytes)
            encoder = _RowEncoder(table.schema, choose, limit)
            records: list[Raw] = []
            size = 0
            for batch in table.batches(encoder.columns):
                for row in _rows(batch):
                    records.append(raw := encoder.encode(row) if isinstance(row, dict) else row)
                    size += len(raw) if isinstance(raw, bytes) else 1
                    if size >= batch_bytes:
                        yield records
                        records, size = [], 0
            yield records
        except (arrow.ArrowException, OSError) as error:
            cause = f"the {self.name} file is truncated or corrupt ({error}); fetch or write it again"
            raise DataError(cause, name) from error


TABLE_KINDS = (
    TableKind("Parquet", PARQUET_MAGIC, PARQUET_MAGIC, _open_parquet),
    TableKind("Arrow", _ARROW_MAGIC, _ARROW_MAGIC, _open_arrow_file),
    TableKind("Arrow", _CONTINUATION, _STREAM_END, _open_arrow_stream),
)


def table_kind(start: bytes) -> TableKind | None:
    return next((kind for kind in TABLE_KINDS if start.startswith(kind.start)), None)


class _RowEncoder:
    def __init__(self, schema: Any, choose: ChooseColumns, limit: int) -> None:
        main, side = choose(schema.names)
        self._limit = limit
        self.columns = [column for column in schema.names if column in main | side]
        self._main = [column for column in self.columns if column in main]
        # The other columns' names stay, for the message that shows a record's keys.
        self._unread = dict.fromkeys(column for column in schema.names if column not in main)
        restorers = {field.name: _restorer(field.type) for field in schema if field.name in self.columns}
        restorers |= {field.name: str for field in schema if field.name in side - main and _reads_as_text(field.type)}
        self._restorers = {column: restore for column, restore in restorers.items() if restore}

    def encode(self, row: dict[str, Any]) -> Raw:
        stored = to_raw({column: row[column] for column in self._main} | self._unread, self._limit)
        if not self._restorers and len(self._main) == len(self.columns):
            return stored
        try:
            row |= {column: _restored(restore, row[column]) for column, restore in self._restorers.items()}
        except (ValueError, RecursionError) as error:
            return BadRecord("bad-json", f"bad JSON in a cell of the type arrow.json: {error}")
        raw = to_raw(row | {column: None for column in self._unread if column not in row}, self._limit)
        return restored_raw(raw, stored)


def _reads_as_text(kind: Any) -> bool:
    """JSON has no dates, decimals or UUIDs, and `--keep` may name one."""
    types = import_extra("pyarrow", "parquet").types
    return types.is_temporal(kind) or types.is_decimal(kind) or getattr(kind, "extension_name", None) == "arrow.uuid"


def _restored(restore: Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)


def _restorer(kind: Any) -> Restore | None:
    """What undoes Arrow's storage of a value of this type. None where nothing need be done."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if hasattr(kind, "item_type"):  # A map, which comes as a list of pairs.
        item = _restorer(kind.item_type)
        return lambda pairs: {key: _restored(item, value) for key, value in pairs}
    if hasattr(kind, "value_type"):
        element = _restorer(kind.value_type)
        return element and (lambda values: [_restored(element, value) for value in values])
    if kind.num_fields:  # A struct has every key that any row has, and null where this row had none.
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda struct: {key: _restored(fields[key], each) for key, each in struct.items() if each is not None}
    return None


def _rows(batch: Any) -> list[Any]:
    try:
        return list(_in_microseconds(batch).to_pylist())
    except UnicodeDecodeError as error:
        if len(batch) == 1:
            return [BadRecord("bad-utf8", f"bad UTF-8: {error.reason}")]
        return [row for place in range(len(batch)) for row in _rows(batch.slice(place, 1))]


def _in_microseconds(batch: Any) -> Any:
    """Python's times have no nanoseconds, and Arrow refuses to round them itself."""
    arrow = import_extra("pyarrow", "parquet")

    def coarser(field: Any) -> Any:
        kind = field.type
        if getattr(kind, "unit", None) == "ns":
            kind = arrow.timestamp("us", kind.tz) if hasattr(kind, "tz") else arrow.int64()
        elif arrow.types.is_struct(kind):
            kind = arrow.struct(list(map(coarser, kind)))
        elif arrow.types.is_map(kind):
            kind = arrow.map_(kind.key_field, coarser(kind.item_field))
        elif arrow.types.is_list(kind) or arrow.types.is_large_list(kind):
            kind = (arrow.list_ if arrow.types.is_list(kind) else arrow.large_list)(coarser(kind.value_field))
        return field.with_type(kind)

    schema = arrow.schema(list(map(coarser, batch.schema)))
    return batch if schema.equals(batch.schema) else batch.cast(schema, safe=False)
