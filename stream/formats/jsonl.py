"""TRL rows as JSON lines, plain or compressed."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from zstandard import ZstdDecompressor

from stream.errors import BadRecord
from stream.formats.index import Index, totals, words
from stream.formats.json_ints import int_lists
from stream.formats.json_rows import block_of, block_of_lines
from stream.formats.reading import Block, Blocks
from stream.formats.rows import refuse_late_mask, trl_columns
from stream.formats.zstd_frames import FRAME_BYTES, START_BYTES, FrameWriter, checksum_in, frames_index, text_of
from stream.model.bins import Bin, Bins
from stream.model.layout import RowLayout
from stream.reading.framing import framed
from stream.storage.compression import decompressed
from stream.storage.inputs import uncompressed_name
from stream.storage.local import local_chunks
from stream.storage.ranges import Ranges

_LARGEST_ROW = 1 << 31


class RowEncoder:
    def __init__(self, layout: RowLayout) -> None:
        self._layout = layout
        self._ints = int_lists()

    def encode(self, bins: Bins) -> bytes:
        refuse_late_mask(bins, self._layout)
        columns = trl_columns(bins, self._layout)
        width = 2 * len(columns) + 1
        pieces: list[Any] = [b"]}\n"] * (width * len(bins))
        for place, (name, column) in enumerate(columns.items()):
            values, bounds = column.values, column.bounds
            pieces[2 * place :: width] = [(b'],"%s":[' if place else b'{"%s":[') % name.encode()] * len(bins)
            if isinstance(values, list):
                texts = [msgspec.json.encode(values[start:end])[1:-1] for start, end in pairwise(bounds)]
            elif values.dtype.kind == "f":
                texts = [_floats(values[start:end]) for start, end in pairwise(bounds)]
            else:
                texts = self._ints(values, bounds)
            pieces[2 * place + 1 :: width] = texts
        return b"".join(pieces)


def _floats(values: Any) -> bytes:
    """Weights come in long runs, so each is spelled once for its run, in the fewest digits that give it back."""
    starts = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    return b"".join([f"{values[start]!s},".encode() * (end - start) for start, end in pairwise(starts)])[:-1]


def _compressing(file: IO[bytes], suffix: str) -> Any:
    """Token ids compress little better at higher levels, and much more slowly."""
    match suffix:
        case ".gz":
            return gzip.GzipFile("", "wb", 1, file, mtime=0)
        case ".bz2":
            return bz2.BZ2File(file, "wb")
        case ".xz":
            return lzma.LZMAFile(file, "wb", preset=1)
    return file


class Writer:
    def __init__(self, path: Path, layout: RowLayout) -> None:
        self._encoder = RowEncoder(layout)
        self._files = ExitStack()
        file = self._files.enter_context(path.open("wb"))
        if (suffix := path.suffix.lower()) in (".zst", ".zstd"):
            self._sink: Any = FrameWriter(file, layout)
        else:
            self._sink = self._files.enter_context(_compressing(file, suffix))

    def write(self, bins: Bins) -> None:
        self._sink.write(self._encoder.encode(bins))

    def finish(self) -> int | None:
        seal = self._sink.finish() if isinstance(self._sink, FrameWriter) else None
        self.close()
        return seal

    def close(self) -> None:
        self._files.close()


def stream(path: Path) -> Iterator[Bin | Bins]:
    with closing(_line_groups(path)) as groups:
        for lines in groups:
            yield from block_of_lines(lines).runs()


def count(path: Path) -> int:
    return sum(1 for _ in lines_of(path))


def lines_of(path: Path) -> Generator[bytes, None, None]:
    with closing(_line_groups(path)) as groups:
        for lines in groups:
            yield from lines


def _line_groups(path: Path) -> Generator[list[bytes], None, None]:
    _refuse_emptied(path)
    name = str(path)
    with closing(local_chunks(name)) as chunks:
        for frames in framed(decompressed(chunks, name), name, _LARGEST_ROW):
            lines: list[bytes] = []
            for record in frames.records:
                if isinstance(record, BadRecord):
                    yield lines
                    raise ValueError(record.detail)
                lines.append(record)
            yield lines


def _refuse_emptied(path: Path) -> None:
    """Even no rows take some bytes once they are compressed."""
    if uncompressed_name(path.name) != path.name and path.is_file() and not path.stat().st_size:
        raise ValueError("it has 0 bytes, so it is truncated; fetch or write it again")


def blocks(files: list[Ranges], index: Index | None) -> Blocks | None:
    index = index or frames_index(files[0])
    return _Stretches(files[0], index) if index else None


def scan(path: Path) -> Index | None:
    """An index of an uncompressed file, if it has one row on each line as streampack writes them."""
    _refuse_emptied(path)
    crcs, bins, sizes = [], [], []
    with path.open("rb") as file:
        if file.peek(1)[:1] not in (b"{", b""):
            return None
        while lines := file.readlines(FRAME_BYTES):
            if not all(line.startswith(b"{") and line.endswith(b"}\n") for line in lines):
                return None
            crcs.append(zlib.crc32(text := b"".join(lines)))
            bins.append(len(lines))
            sizes.append(len(text))
    return Index(None, words(crcs), words(bins), words(sizes))


class _Stretches:
    """A stretch is a zstd frame, or some lines of an uncompressed file. A block is one or more of them."""

    def __init__(self, file: Ranges, index: Index) -> None:
        self._file, self.index = file, index
        self._firsts, self._starts = totals(index.bins), totals(index.sizes)
        self._is_framed = self._starts[-1] < self._file.size
        self._starts += START_BYTES * self._is_framed
        self.bins, self.weight = int(self._firsts[-1]), index.weight

    def from_row(self, row: int, most_bytes: int) -> Iterator[Block]:
        """Blocks double in size, so one bin costs little, and so does each of many."""
        number, most = int(self._firsts.searchsorted(row, "right")) - 1, 1
        while number < len(self._firsts) - 1:
            texts, edges = self._read(number, most)
            text, first = b"".join(texts), self._firsts.item(number)
            number, most = number + len(texts), max(1, min(2 * len(texts), len(texts) * most_bytes // (len(text) or 1)))
            del texts
            yield block_of(text, edges, first)

    def _read(self, first: int, most: int) -> tuple[list[bytes], list[int]]:
        """The texts of up to `most` stretches, and the edges of their lines. They end before any that is damaged."""
        starts, firsts = (each[first : first + most + 1].tolist() for each in (self._starts, self._firsts))
        texts, edges, decompressor = [], [0], ZstdDecompressor()
        try:
            read = self._file.read(starts[0], starts[-1])
            for place, (start, end) in enumerate(pairwise(starts)):
                stored = read[start - starts[0] : end - starts[0]]
                self.index.require(first + place, checksum_in(stored) if self._is_framed else zlib.crc32(stored))
                text, ends = text_of(stored, decompressor) if self._is_framed else stored, [0]
                for _ in range(*firsts[place : place + 2]):
                    ends.append(text.index(b"\n", ends[-1]) + 1)
                texts.append(text[: ends[-1]])
                edges += [edges[-1] + each for each in ends[1:]]
        except Exception:
            if most == 1:
                raise
            return self._read(first, 1)
        return texts, edges
