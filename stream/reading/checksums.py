"""The checksums by which an input's records are known again. They are part of the stored format."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from stream.model.positions import ColumnCrcs
from stream.reading.objects import RestoredRow
from stream.reading.raw_records import Raw

# Files that only share a header differ within so many records.
HEAD_RECORDS = 16
# How many to read for `opening_checksums`, since a table's titles are no part of its head.
OPENING_RECORDS = 2 * HEAD_RECORDS


def checksum(records: list[Raw], crc: int = 0) -> int:
    if RestoredRow in map(type, records):
        records = [getattr(record, "stored", record) for record in records]
    try:
        data = b"".join(records)  # type: ignore[arg-type]
    except TypeError:
        data = b"".join(record for record in records if isinstance(record, bytes))
    return _crc(data, crc)


def column_checksums(records: list[Raw], before: ColumnCrcs) -> ColumnCrcs:
    """One for each column of a table that is read, and that `checksum` leaves out."""
    if RestoredRow not in map(type, records):
        return before
    crcs = defaultdict(int, before)
    for record in records:
        for column, cell in getattr(record, "other_cells", {}).items():
            crcs[column] = zlib.crc32(cell, crcs[column])
    return tuple(sorted(crcs.items()))


def columns_agree(one: ColumnCrcs, other: ColumnCrcs) -> bool:
    """A run may go on with a flag such as `--ignore-fields`, so only the columns that both have read count."""
    crcs = dict(one)
    return all(crcs.get(column, crc) == crc for column, crc in other)


class Head:
    """The first records of an input. `crcs` are the checksums of the first one, the first two, and so on."""

    def __init__(self, records: Iterable[Raw] = ()) -> None:
        self.crcs: list[int] = []
        self.extend(records)

    def extend(self, records: Iterable[Raw]) -> None:
        readable: Iterator[bytes] = (record for record in records if isinstance(record, bytes))
        for record in islice(readable, HEAD_RECORDS - len(self.crcs)):
            self.crcs.append(_crc(record, self.crcs[-1] if self.crcs else 0))

    @property
    def telling(self) -> list[int]:
        """One record alone may be a header that all files begin with."""
        return self.crcs[1:]

    @property
    def crc(self) -> int | None:
        return self.telling[-1] if self.telling else None


def opening_checksums(records: list[Raw]) -> tuple[int | None, Head]:
    """Of an input that begins with these: the checksum of its first record, and its head."""
    return checksum(records[:1]) if records else None, Head(records)


def _crc(data: bytes, crc: int) -> int:
    # A followed line may have been taken before its CRLF came.
    return zlib.crc32(data.replace(b"\r", b"") if b"\r" in data else data, crc)
