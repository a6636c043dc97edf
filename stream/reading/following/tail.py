"""Reads a local file that may grow, a stretch at a time. Between stretches it holds no open file and no record."""

import os
import zlib
from collections.abc import Iterator
from typing import IO

from stream.reading.frame_source import FrameSource, capped
from stream.reading.raw_records import FrameStream
from stream.storage.compression import Decompressor
from stream.storage.input_formats import TABLE_FORMATS, InputFormat, table_format
from stream.storage.local import CHUNK_BYTES, gathered

# So many bytes at each end of what has been read are looked at again, to notice a file that was written anew in place.
_EDGE_BYTES = 4096


class Tail:
    """`offset` bytes of the file have been read."""

    def __init__(self, name: str, source: FrameSource) -> None:
        self._name = name
        self._source = source
        self._decompressor = Decompressor(name)
        self._framer = source.framer(name)
        self._unpacked = source.unpacker()
        self._head_crc = self._tail_crc = 0
        self._is_table = False
        self.offset = 0

    def is_continued_by(self, file: IO[bytes]) -> bool:
        """Whether `file` seems only to have been appended to. A Parquet or Arrow file cannot be."""
        size = min(self.offset, _EDGE_BYTES)
        edges = [zlib.crc32(os.pread(file.fileno(), size, start)) for start in (0, self.offset - size)]
        return edges == [self._head_crc, self._tail_crc] and not self._is_table

    def is_whole(self) -> bool:
        """Whether the file could end where reading has."""
        return self._is_table or (self._decompressor.at_frame_boundary() and self._framer.at_record_boundary())

    def frames(self, file: IO[bytes], end: int, *, is_last: bool = False) -> FrameStream:
        """The records that are complete within `end` bytes. If the stretch `is_last`, what remains must be one too."""
        return capped(self._unpacked(self._uncapped(file, end, is_last)), self._name)

    def _uncapped(self, file: IO[bytes], end: int, is_last: bool) -> FrameStream:
        start = b"" if self.offset else os.pread(file.fileno(), 8, 0)
        if table := table_format(start):
            size = os.fstat(file.fileno()).st_size
            if is_last or _is_whole_table(table, file):
                yield from self._source.table_frames(table, file, self._name)
                self._source.bytes_read += size
                self._is_table, self.offset = True, size
        elif self.offset or is_last or not any(each.start.startswith(start) for each in TABLE_FORMATS):
            yield from self._framer.frames(gathered(self._plain(file, end, is_last)))
            yield from self._framer.finish() if is_last else self._framer.catch_up(follow=True)

    def _plain(self, file: IO[bytes], end: int, is_last: bool) -> Iterator[bytes]:
        while self.offset < end:
            overlap = min(self.offset, _EDGE_BYTES)
            data = os.pread(file.fileno(), overlap + min(CHUNK_BYTES, end - self.offset), self.offset - overlap)
            if len(data) <= overlap or zlib.crc32(data[:overlap]) != self._tail_crc:
                raise OSError("it was cut short or replaced while being read")
            if self.offset < _EDGE_BYTES:
                self._head_crc = zlib.crc32(data[:_EDGE_BYTES])
            self._tail_crc = zlib.crc32(data[-_EDGE_BYTES:])
            self.offset += len(data) - overlap
            self._source.bytes_read += len(data) - overlap
            yield from self._decompressor.feed(data[overlap:])
        if is_last:
            yield from self._decompressor.finish()


def _is_whole_table(format: InputFormat, file: IO[bytes]) -> bool:
    file.seek(max(len(format.start), file.seek(0, os.SEEK_END) - len(format.end)))
    return file.read(len(format.end)) == format.end
