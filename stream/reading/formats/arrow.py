"""Arrow's two formats: the file, which is also called Feather, and the stream that `datasets` saves."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from stream.errors import import_extra
from stream.reading.formats import Table
from stream.reading.tables import MOST_ROWS
from stream.storage.input_formats import ARROW_STREAM


def open_table(file: IO[bytes], batch_bytes: int) -> Table:
    file.seek(0)
    return _open_stream(file) if file.read(len(ARROW_STREAM.start)) == ARROW_STREAM.start else _open_file(file)


def _open_file(file: IO[bytes]) -> Table:
    reader = import_extra("pyarrow.ipc", "parquet").open_file(file)
    count = reader.num_record_batches
    rows = count and count * len(reader.get_batch(0))
    return Table(reader.schema, partial(_sliced, map(reader.get_batch, range(count))), rows)


def _open_stream(file: IO[bytes]) -> Table:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    reader = import_extra("pyarrow.ipc", "parquet").open_stream(file)

    def to_the_end() -> Iterator[Any]:
        """Arrow stops quietly where a stream is cut between two batches, or where a second one is joined to it."""
        end = file.tell()
        for batch in reader:
            end = file.tell()
            yield batch
        if end + len(ARROW_STREAM.end) != size:
            raise OSError("its batches do not end where it does")

    first = list(islice(batches := to_the_end(), 1))
    return Table(reader.schema, partial(_sliced, chain(first, batches)), sum(map(len, first)) * size / file.tell())


def _sliced(batches: Iterator[Any], columns: list[str]) -> Iterator[Any]:
    for batch in batches:
        chosen = batch.select(columns)
        for column in chosen.columns:  # Arrow has no checksums, and trusts the offsets that it has read.
            column.validate(full=True)
        yield from (chosen.slice(start, MOST_ROWS) for start in range(0, len(batch), MOST_ROWS))
