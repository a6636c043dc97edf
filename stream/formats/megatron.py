"""Megatron-core's indexed dataset. Each sequence is one of its sequences, and each bin one of its documents."""

import shutil
import struct
import tempfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from stream.errors import DataError, SettingsError
from stream.formats import files_of
from stream.formats.index import Index, decode_index, words
from stream.formats.reading import Block, Blocks, bins_in, open_files, runs_in
from stream.formats.rows import Column, bin_of, bins_of, refuse_late_mask
from stream.formats.sums import crc_of, crcs_of
from stream.model.bins import Bin, Bins, offsets
from stream.model.layout import RowLayout
from stream.model.records import ID_BYTES
from stream.storage.ranges import InMemory, Ranges

_MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the type code, the number of sequences, and the number of documents plus one.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES: dict[int, Any] = {4: np.int32, 8: np.uint16}
_SMALL_VOCABULARY = 65_500
# In an object store, an index of up to this size is fetched whole, which saves three requests for each bin.
_HELD_INDEX_BYTES = 8 << 20
# The most bins in a block.
_BLOCK_BINS = 256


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


def blocks(files: list[Ranges], index: Index | None) -> Blocks:
    """Any third file has its sums."""
    return _Documents(files, decode_index(files[2].read(0, files[2].size)) if len(files) > 2 else index)


def scan(path: Path) -> Index:
    with open_files("megatron", path) as files:
        bins = bins_in(runs_in(_Documents(files, None)))
        return Index(None, words(crc_of(each.input_ids, each.seq_lengths) for each in bins))


class _Documents:
    """A block is any run of bins, since each has a checksum of its own."""

    def __init__(self, files: list[Ranges], index: Index | None) -> None:
        self._tokens, self._table, self.index = files[0], files[1], index
        self.weight = index.weight if index else 0
        if self._table.is_remote and self._table.size <= _HELD_INDEX_BYTES:
            self._table = InMemory(self._table.read(0, self._table.size))
            self.weight += self._table.size
        magic, version, code, self._sequences, bounds = _HEADER.unpack(self._table.read(0, _HEADER.size))
        size = _HEADER.size + 12 * self._sequences + 8 * bounds
        if (magic, version) != (_MAGIC, 1) or code not in _TYPES or not bounds or self._table.size != size:
            raise ValueError("its index is damaged, or not of a kind that streampack writes")
        self._type = np.dtype(_TYPES[code])
        self.bins = bounds - 1
        if index and len(index.crcs) != 4 * self.bins:
            raise ValueError("its .sums file is that of other tokens")
        if self._bounds(0, 1) + self._bounds(self.bins, 1) != [0, self._sequences]:
            raise ValueError("its index is damaged")
        if self.bins:  # Its last bin shows whether the two files belong together.
            self._locate(self.bins - 1, 1)
        elif self._tokens.size:
            raise ValueError("it has more tokens than its index lists")

    def from_row(self, row: int, most_bytes: int) -> Iterator[Block]:
        """Blocks double in size, so one bin costs little, and so does each of many."""
        most = 1
        while row < self.bins:
            yield (block := self._block(row, min(most, self.bins - row), most_bytes))
            row, most = block.rows.stop, min(2 * len(block.rows), _BLOCK_BINS)

    def _block(self, row: int, most: int, most_bytes: int) -> Block:
        bounds, starts, lengths = self._locate(row, most)
        count = max(1, bisect_right(starts, starts[0] + most_bytes // ID_BYTES * self._type.itemsize) - 1)
        tokens = memoryview(self._tokens.read(starts[0], starts[count]))

        def decode(place: int) -> Bin:
            ids = np.frombuffer(tokens[starts[place] - starts[0] : starts[place + 1] - starts[0]], self._type)
            packed = bin_of({"input_ids": ids, "seq_lengths": lengths[bounds[place] : bounds[place + 1]]})
            if self.index is not None:
                self.index.require(row + place, crc_of(packed.input_ids, packed.seq_lengths))
            return packed

        def together() -> Bins | None:
            edges = [(start - starts[0]) // self._type.itemsize for start in starts[: count + 1]]
            ids = Column(np.frombuffer(tokens, self._type), edges)
            bins = bins_of({"input_ids": ids, "seq_lengths": Column(lengths[: bounds[count]], bounds[: count + 1])})
            if bins and self.index and not self.index.crcs.startswith(words(crcs_of(bins)), 4 * row):
                return None
            return bins

        return Block(range(row, row + count), decode, together)

    def _locate(self, row: int, count: int) -> tuple[list[int], list[int], Any]:
        """The edges of `count` bins among their sequences, their edges in the `.bin`, and the sequences' lengths."""
        bounds = self._bounds(row, count + 1)
        first, last = bounds[0], bounds[-1]
        if not 0 <= first < last <= self._sequences or bounds != sorted(bounds):
            raise ValueError("its index is damaged")
        lengths = np.frombuffer(self._entries(4 * first, 4 * (last - first)), np.int32)
        pointers = self._pointers(first, last)
        sizes = np.multiply(lengths, self._type.itemsize, dtype=np.int64)
        if (pointers[1:] - pointers[:-1]).tobytes() != sizes.tobytes() or (first == 0 and pointers[0] != 0):
            raise ValueError("its index points to the wrong tokens")
        edges = [bound - first for bound in bounds]
        return edges, [pointers.item(edge) for edge in edges], lengths

    def _bounds(self, row: int, count: int) -> list[int]:
        """The number of the first sequence of each of `count` bins."""
        return list(struct.unpack(f"<{count}q", self._entries(12 * self._sequences + 8 * row, 8 * count)))

    def _pointers(self, first: int, last: int) -> Any:
        """Where each of these sequences starts in the `.bin`, and then where the last of them ends."""
        start, size = 4 * self._sequences + 8 * first, 8 * (last - first)
        if last < self._sequences:
            return np.frombuffer(self._entries(start, size + 8), np.int64)
        return np.append(np.frombuffer(self._entries(start, size), np.int64), self._tokens.size)

    def _entries(self, start: int, size: int) -> bytes:
        return self._table.read(_HEADER.size + start, _HEADER.size + start + size)
