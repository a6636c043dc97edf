"""TRL rows in Parquet."""

import io
import zlib
from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stream.errors import import_extra
from stream.formats.index import Index, decode_index, encode_index, seal_of, totals, words
from stream.formats.reading import Block, Blocks, open_files
from stream.formats.rows import Column, bin_of, bins_of, cells_of, refuse_late_mask, trl_columns
from stream.model.bins import Bin, Bins, gather
from stream.model.layout import RowLayout
from stream.storage.input_formats import PARQUET
from stream.storage.ranges import Ranges

arrow: Any = import_extra("pyarrow", "parquet")
parquet: Any = import_extra("pyarrow.parquet", "parquet")

# A whole row group is read for each shuffled row, so groups are small. Smaller ones would add 3% to the file.
_GROUP_ROWS = 500
_GROUP_TOKENS = 24 << 10
# Writers and readers hold the footer, which lists every group. So in a file far larger than a part, groups double in
# size after each so many, a few times.
_GROUPS_OF_A_SIZE = 4096
_DOUBLINGS = 5
# What a footer takes in memory, for each of its bytes.
_FOOTER_WEIGHT = 12
_INDEX_KEY, _SCHEMA_KEY = b"streampack.index", b"ARROW:schema"
_SOURCE = [("file", arrow.string()), ("line", arrow.int64()), ("first_token", arrow.int64())]


class Writer:
    def __init__(self, path: Path, layout: RowLayout) -> None:
        self._layout = layout
        self._crcs, self._bins, self._sizes = array("I"), array("I"), array("I")
        self._held = self._table(gather([], layout, sources=True))
        self._sink = arrow.OSFile(str(path), "wb")
        self._file = parquet.ParquetWriter(
            self._sink,
            self._held.schema,
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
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
        while len(self._held) >= (rows := self._group_rows()):
            self._write_group(rows)

    def _group_rows(self) -> int:
        tokens = _GROUP_TOKENS << min(len(self._bins) // _GROUPS_OF_A_SIZE, _DOUBLINGS)
        return max(1, min(_GROUP_ROWS, tokens // self._layout.pack_size))

    def _write_group(self, rows: int) -> None:
        group, self._held = self._held.slice(0, rows).combine_chunks(), self._held.slice(rows)
        start = self._sink.tell()
        self._file.write_table(group)
        self._sizes.append(self._sink.tell() - start)
        self._crcs.append(_Group(group).crc())
        self._bins.append(rows)

    def finish(self) -> int:
        if len(self._held):
            self._write_group(len(self._held))
        stored = encode_index(Index(self._layout, words(self._crcs), words(self._bins), words(self._sizes)))
        self._file.add_key_value_metadata({_INDEX_KEY: b64encode(stored)})
        self.close()
        return seal_of(stored)

    def close(self) -> None:
        with self._sink:
            self._file.close()


class _Group:
    """The rows of one row group, as each column's values and the offsets of its rows."""

    def __init__(self, table: Any) -> None:
        self._columns: dict[str, Column] = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            lists = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            bounds = lists.offsets.to_pylist()
            values = lists.values[bounds[0] : bounds[-1]]
            values = values.to_pylist() if name == "sources" else values.to_numpy(zero_copy_only=False)
            self._columns[name] = Column(values, [bound - bounds[0] for bound in bounds])

    def crc(self) -> int:
        """Of what is decoded, since Parquet's own checksums leave out its page headers and its footer."""
        crc = 0
        for name, column in self._columns.items():
            values = column.values
            facts = [name, column.bounds, values if name == "sources" else values.dtype.str]
            crc = zlib.crc32(b"" if name == "sources" else values, zlib.crc32(msgspec.json.encode(facts), crc))
        return crc

    def bin(self, row: int) -> Bin:
        return bin_of(cells_of(self._columns, row))

    def together(self) -> Bins | None:
        return bins_of(self._columns)


class _Window(io.RawIOBase):
    """A file for pyarrow. It reads the columns of a group one by one, which `hold` makes into a single request."""

    def __init__(self, file: Ranges) -> None:
        self._file = file
        self._position = self._start = 0
        self._held = b""

    def hold(self, start: int, end: int) -> None:
        if end <= self._file.size:  # Another program may have compressed the groups anew, and kept our index.
            self._start, self._held = start, self._file.read(start, end)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, self._position = self._position, min(self._position + size, self._file.size)
        if self._start <= start and self._position <= self._start + len(self._held):
            return self._held[start - self._start : self._position - self._start]
        return self._file.read(start, self._position)


def _open(file: Any, footer: Any = None) -> Any:
    return parquet.ParquetFile(file, metadata=footer, pre_buffer=False, page_checksum_verification=True)


def _index_in(footer: Any) -> Index | None:
    notes = footer.metadata or {}
    # A program that loads the rows and saves others takes our note along, and then it is in the Arrow schema as well.
    if not {_INDEX_KEY, _SCHEMA_KEY} <= notes.keys() or _INDEX_KEY in b64decode(notes[_SCHEMA_KEY]):
        return None
    index = decode_index(b64decode(notes[_INDEX_KEY]))
    if len(index.bins) != 4 * footer.num_row_groups or totals(index.bins)[-1] != footer.num_rows:
        raise ValueError("its footer is damaged")
    return index


def blocks(files: list[Ranges], index: Index | None) -> Blocks:
    return _RowGroups(files[0], index)


def scan(path: Path) -> Index:
    with open_files("parquet", path) as [file]:
        return Index(None, words(group.crc() for _, group in _RowGroups(file, None).groups(0)))


class _RowGroups:
    """A block is a row group, of either Parquet format."""

    def __init__(self, file: Ranges, index: Index | None) -> None:
        self._file, self._footer = file, _open(_Window(file)).metadata
        self.index = index or _index_in(self._footer)
        groups = (self._footer.row_group(number).num_rows for number in range(self._footer.num_row_groups))
        self._firsts = totals((self.index and self.index.bins) or words(groups))
        # Not from the footer: asking pyarrow about a damaged column there aborts the process.
        self._starts = len(PARQUET.start) + totals(self.index.sizes) if self.index and self.index.sizes else None
        self.bins, self.weight = int(self._firsts[-1]), _FOOTER_WEIGHT * self._footer.serialized_size
        if self.bins != self._footer.num_rows:
            raise ValueError("its footer is damaged")

    def groups(self, first: int) -> Iterator[tuple[int, _Group]]:
        """Each with its number. A walk has a window of its own, so that threads can share this object."""
        window = _Window(self._file)
        file = _open(window, self._footer)
        for number in range(first, len(self._firsts) - 1):
            if self._starts is not None:
                window.hold(*self._starts[number : number + 2].tolist())
            yield number, _Group(file.read_row_group(number, use_threads=False))

    def from_row(self, row: int, most_bytes: int) -> Iterator[Block]:
        for number, group in self.groups(int(self._firsts.searchsorted(row, "right")) - 1):
            if self.index is not None:
                self.index.require(number, group.crc())
            yield Block(range(*self._firsts[number : number + 2].tolist()), group.bin, group.together)
