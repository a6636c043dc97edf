"""A folder's part or a single file, opened for reading in any order.

One that was written with an index is read by it. Any other is read through once, to index it where it lies or, if that
cannot help, to make an indexed copy.
"""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

import msgspec

from stream.dataset.cache import CachedFile, DiskCache
from stream.dataset.reader import on_disk, single_files
from stream.errors import DataError, io_errors
from stream.formats import FORMATS, open_blocks, read_errors, read_file, scan_file
from stream.formats.index import Blocks, Index, decode_index, encode_index
from stream.formats.jsonl import lines_of
from stream.formats.zstd_frames import FrameWriter
from stream.settings import FormatName
from stream.storage.ranges import Ranges, pinned_ranges, ranges_of
from stream.storage.store import open_store
from stream.stored.manifest import Part
from stream.stored.parts import checked_files


class Piece(Protocol):
    @property
    def format(self) -> FormatName: ...

    @property
    def name(self) -> str: ...

    @property
    def cache_key(self) -> str | None:
        """That of what it keeps in the cache, if anything."""

    def open(self, cache: DiskCache) -> Blocks: ...


@dataclass(frozen=True)
class FolderPart:
    location: str
    format: FormatName
    part: Part

    @property
    def name(self) -> str:
        return f"{self.location}/{self.part.files[0].name}"

    @property
    def cache_key(self) -> str | None:
        return _key([file.sha256 for file in self.part.files]) if self.part.index_crc is None else None

    @property
    def needs_copy(self) -> bool:
        return self.part.index_crc is None and (self.format == "jsonl" or FORMATS[self.format].is_sequential)

    def open(self, cache: DiskCache) -> Blocks:
        files = [ranges_of(f"{self.location}/{file.name}", file.bytes) for file in self.part.files]
        if (key := self.cache_key) is None:
            blocks = open_blocks(self.format, files)
            if blocks is None or blocks.index is None or blocks.index.seal != self.part.index_crc:
                raise DataError("its checksum is not the one recorded", self.name)
        elif self.needs_copy:
            blocks = _opened("jsonl", [CachedFile(cache, key, self._prepare)])
        else:
            stored = CachedFile(cache, key, self._prepare)
            blocks = _opened(self.format, files, decode_index(stored.read(0, stored.size)))
        if blocks.bins != self.part.bins:
            raise DataError(f"the manifest gives bins as {self.part.bins}, but it is {blocks.bins}", self.name)
        return blocks

    def _prepare(self, file: IO[bytes]) -> None:
        with checked_files(open_store(self.location), self.location, self.part.files) as paths:
            if self.needs_copy:
                _write_copy(_rows(self.format, paths[0], self.name), file)
            elif index := scan_file(self.format, paths[0]):
                file.write(encode_index(index))


class SingleFile:
    """It has no manifest, so it is held to being the file that it was when this was made."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.format, names = single_files(name)
        self.cache_key: str | None = None
        self._index: Index | None = None
        with read_errors(self.format, name):
            self._files = [pinned_ranges(each) for each in names]
            if open_blocks(self.format, self._files) is None:
                with on_disk(name) as (_, path):
                    self._index = scan_file(self.format, path)
                self.cache_key = None if self._index else _key(self._files)

    def open(self, cache: DiskCache) -> Blocks:
        if self.cache_key is None:
            return _opened(self.format, self._files, self._index)
        return _opened("jsonl", [CachedFile(cache, self.cache_key, self._copy)])

    def _copy(self, file: IO[bytes]) -> None:
        with on_disk(self.name) as (_, path):
            _write_copy(_rows(self.format, path, self.name), file)
        with io_errors(self.name, "read it"):
            self._files[0].read(0, min(self._files[0].size, 1))  # This fails if another file was copied.


def _key(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _opened(format: FormatName, files: list[Ranges], index: Index | None = None) -> Blocks:
    if (blocks := open_blocks(format, files, index)) is None:
        raise ValueError("its index is damaged")
    return blocks


def _rows(format: FormatName, path: Path, name: str) -> Iterator[bytes]:
    """As JSON."""
    if format != "jsonl":
        yield from (msgspec.json.encode(packed.to_dict()) for packed in read_file(format, path, name))
        return
    with read_errors(format, name), closing(lines_of(path)) as lines:
        yield from lines


def _write_copy(rows: Iterator[bytes], file: IO[bytes]) -> None:
    frames = FrameWriter(file, None)
    for row in rows:
        frames.write(row.replace(b"\n", b" ").rstrip() + b"\n")
    frames.finish()
