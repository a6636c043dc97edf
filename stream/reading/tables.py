"""The rows of a table, such as a Parquet file, as records: what they were before Arrow stored them."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

from stream.errors import BadRecord, DataError, SettingsError, import_extra
from stream.reading.formats import BlankSpace, ChooseColumns, open_table
from stream.reading.objects import restored_raw, to_raw
from stream.reading.raw_records import Raw, too_large
from stream.storage.input_formats import InputFormat

# A dictionary-encoded row can be far larger than the file says, so few are decoded at once.
MOST_ROWS = 128
# A billion empty rows take a few bytes in a file, so each counts as this much blank space.
_EMPTY_ROW_BYTES = 64
_STRINGS = ("string", "large_string", "binary", "large_binary")

Restore = Callable[[Any], Any]


def table_records(
    format: InputFormat, file: IO[bytes], name: str, choose: ChooseColumns, limit: int, batch_bytes: int
) -> Iterator[list[Raw]]:
    try:
        arrow = import_extra("pyarrow", "parquet")
    except SettingsError as error:
        raise SettingsError(str(error), f"{name}: ") from error
    try:
        table = open_table(format, file, batch_bytes)
        encoder = _RowEncoder(table.schema, choose, limit)
        records: list[Raw] = []
        size, blank = 0, BlankSpace(name)
        for batch in table.batches(encoder.columns):
            rows = _rows(batch, limit)
            blank.count(_EMPTY_ROW_BYTES * len(rows), is_blank=all(map(_is_empty, rows)))
            for row in rows:
                records.append(raw := encoder.encode(row) if isinstance(row, dict) else row)
                size += len(raw) if isinstance(raw, bytes) else _EMPTY_ROW_BYTES
                if size >= batch_bytes:
                    yield records
                    records, size = [], 0
        yield records
    except MemoryError as error:  # Arrow decodes whole pages and batches, before any cell can be measured.
        cause = "its next rows do not fit in memory, so a cell may be far larger than --max-record-bytes"
        raise DataError(f"{cause}; write the file without that cell, or in smaller batches", name) from error
    except (arrow.ArrowException, OSError) as error:
        cause = f"the {format.name} file is truncated or corrupt ({error}); fetch or write it again"
        raise DataError(cause, name) from error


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
        # What a blob holds does not show in the JSON of the main columns as they are stored.
        binary = {field.name for field in schema if _has_blobs(field.type)}
        self._others = [column for column in self.columns if column not in main or column in binary]

    def encode(self, row: dict[str, Any]) -> Raw:
        stored = to_raw({column: row[column] for column in self._main} | self._unread, self._limit)
        if not self._restorers and len(self._main) == len(self.columns):
            return stored
        try:
            row |= {column: _restored(restore, row[column]) for column, restore in self._restorers.items()}
        except (ValueError, RecursionError) as error:
            return BadRecord("bad-json", f"bad JSON in a cell of the type arrow.json: {error}")
        raw = to_raw(row | {column: None for column in self._unread if column not in row}, self._limit)
        cells = {column: to_raw([row[column]], self._limit) for column in self._others}
        return restored_raw(raw, stored, {column: cell for column, cell in cells.items() if isinstance(cell, bytes)})


def _reads_as_text(kind: Any) -> bool:
    """JSON has no dates, decimals or UUIDs, and `--keep` may name one."""
    types = import_extra("pyarrow", "parquet").types
    return types.is_temporal(kind) or types.is_decimal(kind) or getattr(kind, "extension_name", None) == "arrow.uuid"


def _is_binary(kind: Any) -> bool:
    return str(kind) in ("binary", "large_binary", "binary_view")


def _has_blobs(kind: Any) -> bool:
    inner = [kind.field(number).type for number in range(kind.num_fields)] or [getattr(kind, "value_type", None)]
    return _is_binary(kind) or any(map(_has_blobs, filter(None, inner)))


def _as_text(blob: bytes) -> str | bytes:
    """Hive, Impala and older releases of Spark store strings so. Any other blob stays one."""
    try:
        return blob.decode()
    except UnicodeDecodeError:
        return blob


def _restored(restore: Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)


def _restorer(kind: Any) -> Restore | None:
    """What undoes Arrow's storage of a value of this type. None where nothing need be done."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if _is_binary(kind):
        return _as_text
    if hasattr(kind, "item_type"):  # A map, which comes as a list of pairs.
        name, item = _restorer(kind.key_type), _restorer(kind.item_type)
        return lambda pairs: {_restored(name, key): _restored(item, value) for key, value in pairs}
    if hasattr(kind, "index_type"):  # A dictionary's values come as themselves.
        return _restorer(kind.value_type)
    if hasattr(kind, "value_type"):
        element = _restorer(kind.value_type)
        return element and (lambda values: [_restored(element, value) for value in values])
    if kind.num_fields:  # A struct has every key that any row has, and null where this row had none.
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda struct: {key: _restored(fields[key], each) for key, each in struct.items() if each is not None}
    return None


def _is_empty(row: Any) -> bool:
    return isinstance(row, dict) and not any(row.values())


def _rows(batch: Any, limit: int) -> list[Any]:
    """A batch with a fault is halved until that stands alone. A row that is too large is never copied."""
    try:
        if batch.nbytes <= limit or (len(batch) == 1 and not _is_too_large(batch, limit)):
            return list(_in_microseconds(batch).to_pylist())
        fault = too_large(limit)
    except UnicodeDecodeError as error:
        fault = BadRecord(
            "bad-utf8", f"bad UTF-8: byte 0x{error.object[error.start]:02X} at offset {error.start} of a cell"
        )
    except OverflowError:
        if len(batch) == 1:
            return [{name: _cell(column) for name, column in zip(batch.schema.names, batch.columns, strict=True)}]
    half = len(batch) // 2
    return _rows(batch.slice(0, half), limit) + _rows(batch.slice(half), limit) if half else [fault]


def _is_too_large(row: Any, limit: int) -> bool:
    """Surely so. The JSON of any other is measured once it is made."""
    compute = import_extra("pyarrow.compute", "parquet")

    def least_bytes(cells: Any) -> int:
        kind = cells.type
        if hasattr(kind, "index_type"):
            return least_bytes(cells.dictionary_decode())
        if hasattr(kind, "value_type"):
            return len(values := cells.flatten()) + least_bytes(values)
        if str(kind).startswith("struct"):
            return sum(map(least_bytes, cells.flatten()))
        return int(compute.sum(compute.binary_length(cells)).as_py() or 0) if str(kind) in _STRINGS else 0

    return sum(map(least_bytes, row.columns)) > limit


def _cell(column: Any) -> Any:
    """Python's dates end with the year 9999, and Arrow's do not."""
    try:
        return column[0].as_py()
    except OverflowError:
        return column.to_string(skip_new_lines=True).strip("[] ")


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
