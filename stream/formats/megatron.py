"""Megatron-core's indexed dataset. Each sequence is one of its sequences, and each bin one of its documents."""

import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from stream.errors import DataError, SettingsError
from stream.formats import files_of
from stream.formats.index import Block, Blocks, Index, decode_index, words
from stream.formats.rows import bin_of, refuse_late_mask
from stream.formats.sums import crc_of
from stream.model.bins import Bin, Bins, offsets
from stream.model.layout import RowLayout
from stream.storage.ranges import InMemory, Ranges

_MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the type code, the number of sequences, and the number of documents plus one.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES: dict[int, Any] = {4: np.int32, 8: np.uint16}
_SMALL_VOCABULARY = 65_500
# In an object store, an index of up to this size is fetched whole, which saves three requests for each bin.
_HELD_INDEX_BYTES = 8 << 20


class Writer:
    """The index's three arrays are spooled to disk, since its header needs their lengths."""

    def __init__(self, path: Path, layout: RowLayout) -> None:
        if layout.masked:
            raise SettingsError(
                "the megatron format cannot hold a loss mask; use another --format, or --train-on all for text records"
            )
        self._layout = layout
        self._code = 8 if layout.vocab_size is not None and layout.vocab_size < _SMALL_VOCABULARY else 4
        tokens, index = files_of("megatron", path)
        with ExitStack() as files:
            self._tokens, self._index = (files.enter_context(each.open("wb")) for each in (tokens, index))
            self._pointers, self._documents = (
                files.enter_context(tempfile.TemporaryFile(dir=path.parent)) for _ in "12"
            )
            self._index.seek(_HEADER.size)
            self._documents.write(bytes(8))
            self._files = files.pop_all()
        self._bytes = self._sequences = self._bins = 0

    def write(self, bins: Bins) -> None:
        refuse_late_mask(bins, self._layout)
        if self._code == 8 and (largest := bins.input_ids.max()) > np.iinfo(np.uint16).max:  # The cast would wrap it.
            raise DataError(f"id {largest} is outside the vocabulary of {self._layout.vocab_size}")
        tokens = bins.input_ids.astype(_TYPES[self._code], copy=False)
        self._tokens.write(tokens.data)
        self._index.write(bins.seq_lengths.data)
        self._pointers.write((offsets(bins.seq_lengths)[:-1] * tokens.itemsize + self._bytes).data)
        self._documents.write((np.array(bins.bounds[1:], np.int64) + self._sequences).data)
        self._bytes += tokens.nbytes
        self._sequences += len(bins.seq_lengths)
        self._bins += len(bins)

    def finish(self) -> None:
        for spool in (self._pointers, self._documents):
            spool.seek(0)
            shutil.copyfileobj(spool, self._index)
        self._index.seek(0)
        self._index.write(_HEADER.pack(_MAGIC, 1, self._code, self._sequences, self._bins + 1))
        self.close()

    def close(self) -> None:
        self._files.close()


def _read_header(header: bytes, size: int) -> tuple[int, int, int]:
    magic, _, code, sequences, bounds = _HEADER.unpack(header)
    if magic != _MAGIC or code not in _TYPES or not bounds or size != _HEADER.size + 12 * sequences + 8 * bounds:
        raise ValueError("its index is damaged, or not of a kind that streampack writes")
    return code, sequences, bounds


def read(path: Path) -> Iterator[Bin]:
    tokens_path, index_path = files_of("megatron", path)
    index = np.memmap(index_path, np.uint8, "r")
    code, sequences, bounds = _read_header(index[: _HEADER.size].tobytes(), len(index))
    lengths = np.frombuffer(index, np.int32, sequences, _HEADER.size)
    pointers = np.frombuffer(index, np.int64, sequences, _HEADER.size + 4 * sequences)
    documents = np.frombuffer(index, np.int64, bounds, _HEADER.size + 12 * sequences)
    width = np.dtype(_TYPES[code]).itemsize
    with tokens_path.open("rb") as tokens:
        for first, last in pairwise(documents):
            starts = offsets(lengths[first:last]) * width
            if not np.array_equal(pointers[first:last], starts[:-1] + tokens.tell()):
                raise ValueError("its index points to the wrong tokens")
            ids = np.frombuffer(tokens.read(starts[-1]), _TYPES[code])
            yield bin_of({"input_ids": ids, "seq_lengths": lengths[first:last]})
        if tokens.read(1):
            raise ValueError("it has more tokens than its index lists")


def count(path: Path) -> int:
    with (index_path := files_of("megatron", path)[1]).open("rb") as index:
        return _read_header(index.read(_HEADER.size), index_path.stat().st_size)[2] - 1


def blocks(files: list[Ranges], index: Index | None) -> Blocks:
    """Only a folder's part has a third file, with its sums."""
    return _Documents(files, decode_index(files[2].read(0, files[2].size)) if len(files) > 2 else index)


def scan(path: Path) -> Index:
    return Index(None, words(crc_of(each.input_ids, each.seq_lengths) for each in read(path)))


class _Documents:
    """A block is one bin."""

    def __init__(self, files: list[Ranges], index: Index | None) -> None:
        self._tokens, self._table, self.index = files[0], files[1], index
        self.weight = index.weight if index else 0
        if self._table.is_remote and self._table.size <= _HELD_INDEX_BYTES:
            self._table = InMemory(self._table.read(0, self._table.size))
            self.weight += self._table.size
        code, self._sequences, bounds = _read_header(self._table.read(0, _HEADER.size), self._table.size)
        self._type = np.dtype(_TYPES[code])
        self.bins = bounds - 1
        if self._documents(0, 1) + self._documents(self.bins, 1) != [0, self._sequences]:
            raise ValueError("its index is damaged")
        if self.bins:  # Its last bin shows whether the two files belong together.
            self._locate(self.bins - 1)

    def _entries(self, start: int, count: int, code: str) -> list[int]:
        layout, start = struct.Struct(f"<{count}{code}"), _HEADER.size + start
        return list(layout.unpack(self._table.read(start, start + layout.size)))

    def _documents(self, first: int, count: int) -> list[int]:
        return self._entries(12 * self._sequences + 8 * first, count, "q")

    def _locate(self, row: int) -> tuple[int, int, list[int]]:
        """Where its tokens start and end, and the lengths of its sequences."""
        first, last = self._documents(row, 2)
        if not 0 <= first < last <= self._sequences:
            raise ValueError("its index is damaged")
        lengths, is_last = self._entries(4 * first, last - first, "i"), last == self._sequences
        pointers = self._entries(4 * self._sequences + 8 * first, last - first + (not is_last), "q")
        pointers += [self._tokens.size] * is_last
        if [end - start for start, end in pairwise(pointers)] != [each * self._type.itemsize for each in lengths]:
            raise ValueError("its index points to the wrong tokens")
        return pointers[0], pointers[-1], lengths

    def holding(self, row: int) -> Block:
        start, end, lengths = self._locate(row)
        ids = np.frombuffer(self._tokens.read(start, end), self._type)

        def decode(_: int) -> Bin:
            packed = bin_of({"input_ids": ids, "seq_lengths": lengths})
            if self.index is not None:
                self.index.require(row, crc_of(packed.input_ids, packed.seq_lengths))
            return packed

        return Block(range(row, row + 1), decode)
