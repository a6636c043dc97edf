"""TRL rows as JSON lines, plain or compressed."""

import bz2
import gzip
import lzma
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import zstandard

from stream.formats.json_ints import IntLists
from stream.formats.rows import bin_of, trl_columns
from stream.packing.bins import Bin, Bins
from stream.packing.layout import Layout
from stream.reading.chunks import local_chunks
from stream.reading.decompress import decompressed
from stream.reading.framing import framed

_LARGEST_ROW = 1 << 31


class RowEncoder:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._ints = IntLists()

    def encode(self, bins: Bins) -> bytes:
        layout = self._layout
        if not layout.masked and bins.loss_mask is not None:
            # The first record had no mask, so only the rows that need labels get them.
            masked = msgspec.structs.replace(layout, masked=True)
            return b"".join(
                self._rows(Bins.join([each]), layout if each.loss_mask is None else masked) for each in bins
            )
        return self._rows(bins, layout)

    def _rows(self, bins: Bins, layout: Layout) -> bytes:
        columns = trl_columns(bins, layout)
        width = 2 * len(columns) + 1
        pieces: list[Any] = [b"]}\n"] * (width * len(bins))
        for place, (name, column) in enumerate(columns.items()):
            values, bounds = column.values, column.bounds
            pieces[2 * place :: width] = [(b'],"%s":[' if place else b'{"%s":[') % name.encode()] * len(bins)
            if isinstance(values, list):
                texts = [msgspec.json.encode(values[start:end])[1:-1] for start, end in pairwise(bounds)]
            else:
                texts = self._ints.encode(values, bounds)
            pieces[2 * place + 1 :: width] = texts
        return b"".join(pieces)


class Writer:
    def __init__(self, path: Path, layout: Layout) -> None:
        self._encoder = RowEncoder(layout)
        self._files = ExitStack()
        self._sink: Any = self._files.enter_context(path.open("wb"))
        # Token ids compress little better at higher levels, and much more slowly.
        match path.suffix.lower():
            case ".zst" | ".zstd":
                compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
                self._sink = self._files.enter_context(compressor.stream_writer(self._sink, closefd=False))
            case ".gz":
                self._sink = self._files.enter_context(gzip.GzipFile("", "wb", 1, self._sink, mtime=0))
            case ".bz2":
                self._sink = self._files.enter_context(bz2.BZ2File(self._sink, "wb"))
            case ".xz":
                self._sink = self._files.enter_context(lzma.LZMAFile(self._sink, "wb", preset=1))

    def write(self, bins: Bins) -> None:
        self._sink.write(self._encoder.encode(bins))

    def close(self) -> None:
        self._files.close()

    finish = close


def read(path: Path) -> Iterator[Bin]:
    with closing(local_chunks(str(path))) as chunks:
        for frames in framed(decompressed(chunks, str(path)), str(path), _LARGEST_ROW):
            for line in frames.records:
                yield bin_of(msgspec.json.decode(line, type=dict[str, Any]))  # type: ignore[arg-type]
