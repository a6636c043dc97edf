"""A folder's part or a single file, opened for reading in any order.

One that was written with an index is read by it. Any other is read through once, to index it where it lies or, if that
cannot help, to make an indexed copy. `cache_key` names what it then keeps in the cache, if anything. `checksum`
stands for all of its bins, where that is known without reading them.
"""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO

import msgspec

from stream.dataset.cache import CachedFile, DiskCache
from stream.dataset.outputs import BinFile, FolderPart, SingleFile
from stream.errors import DataError, io_errors
from stream.formats import FORMATS
from stream.formats.index import Index, decode_index, encode_index
from stream.formats.jsonl import lines_of
from stream.formats.reading import Blocks, open_blocks, read_errors, read_file, scan_file
from stream.formats.zstd_frames import FrameWriter
from stream.model.bins import masked_ids
from stream.settings import FormatName
from stream.storage.ranges import Ranges, ranges_of
from stream.storage.store import open_store
from stream.stored.parts import checked_files


class IndexedPart:
    """Its manifest says whether it has an index, so nothing is read before `open`."""

    # A large dataset has hundreds of thousands.
    __slots__ = ("cache_key", "file", "format", "needs_copy")

    def __init__(self, file: FolderPart) -> None:
        self.file, self.format = file, file.format
        has_index = file.part.index_crc is not None
        self.cache_key = None if has_index else self.checksum
        self.needs_copy = not has_index and FORMATS[file.format].can_stream

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def checksum(self) -> str | None:
        return _key([each.sha256 for each in self.file.part.files])

    def open(self, cache: DiskCache) -> Blocks:
        part = self.file.part
        files = [ranges_of(f"{self.file.location}/{each.name}", each.bytes) for each in part.files]
        if self.cache_key is None:
            blocks = open_blocks(self.format, files)
            if blocks is None or blocks.index is None or blocks.index.seal != part.index_crc:
                raise DataError("its checksum is not the one recorded", self.name)
        elif self.needs_copy:
            blocks = _opened("jsonl", [CachedFile(cache, self.cache_key, self._prepare)])
        else:
            stored = CachedFile(cache, self.cache_key, self._prepare)
            blocks = _opened(self.format, files, decode_index(stored.read(0, stored.size)))
        self.file.require_count(blocks.bins)
        return blocks

    def _prepare(self, entry: IO[bytes]) -> None:
        with checked_files(open_store(self.file.location), self.file.location, self.file.part.files) as paths:
            if self.needs_copy:
                _write_copy(self.file, paths[0], entry)
            elif index := scan_file(self.format, paths[0]):
                entry.write(encode_index(index))


class IndexedFile:
    """It has no manifest, so it is held to being the file that it was when this was made."""

    def __init__(self, file: SingleFile) -> None:
        self.file, self.name, self.format = file, file.name, file.format
        self.cache_key: str | None = None
        self._index: Index | None = None
        with read_errors(file.format, file.name):
            self._ranges = file.pinned()
            if (blocks := open_blocks(file.format, self._ranges)) is None:
                with file.on_disk() as path:
                    self._index = scan_file(file.format, path)
                self.cache_key = None if self._index else _key(self._ranges)
        index = self._index if blocks is None else blocks.index
        self.checksum = _key(index.crcs) if index else None

    def open(self, cache: DiskCache) -> Blocks:
        if self.cache_key is None:
            return _opened(self.format, self._ranges, self._index)
        return _opened("jsonl", [CachedFile(cache, self.cache_key, self._copy)])

    def _copy(self, entry: IO[bytes]) -> None:
        with self.file.on_disk() as path:
            _write_copy(self.file, path, entry)
        with io_errors(self.name, "read it"):
            self._ranges[0].read(0, min(self._ranges[0].size, 1))  # This fails if another file was copied.


Piece = IndexedPart | IndexedFile


def checksum_of(pieces: list[Piece]) -> str | None:
    checksums = [piece.checksum for piece in pieces]
    return None if None in checksums else _key(checksums)


def _key(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _opened(format: FormatName, files: list[Ranges], index: Index | None = None) -> Blocks:
    if (blocks := open_blocks(format, files, index)) is None:
        raise ValueError("its index is damaged")
    return blocks


def _write_copy(file: BinFile, path: Path, entry: IO[bytes]) -> None:
    """A copy is a `.jsonl.zst`, whatever the format of the file at `path`."""
    frames = FrameWriter(entry, None)
    for row in _json_rows(file.format, path, file.name):
        frames.write(row.replace(b"\n", b" ").rstrip() + b"\n")
    frames.finish()


def _json_rows(format: FormatName, path: Path, name: str) -> Iterator[bytes]:
    if format == "jsonl":
        with read_errors(format, name), closing(lines_of(path)) as lines:
            yield from lines
    else:
        for packed in read_file(format, path, name):
            # The copy must have the same mask, and a row's own labels hide each first token.
            exact = (
                {} if packed.loss_mask is None else {"labels": masked_ids(packed.input_ids, packed.loss_mask).tolist()}
            )
            yield msgspec.json.encode(packed.to_dict() | exact)
