"""Looks into a followed file, to help tell which it is."""

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from typing import IO

from stream.errors import DataError, ResumeError, io_errors
from stream.model.positions import InputPosition
from stream.reading.checksums import HEAD_RECORDS, OPENING_RECORDS, Head, checksum, opening_checksums
from stream.reading.following.birth import birth_of
from stream.reading.following.tail import Tail
from stream.reading.frame_source import FrameSource
from stream.reading.raw_records import Raw
from stream.reading.tracking import Tracker

_FIRST_LOOK_BYTES = 8192


class Moved(Exception):
    """The path no longer leads to the file that was listed."""


@contextmanager
def opened_if_same(path: str, listed: InputPosition) -> Iterator[IO[bytes] | None]:
    with io_errors(path, "read it"), ExitStack() as stack:
        file = None
        with suppress(FileNotFoundError, NotADirectoryError):
            file = stack.enter_context(open(path, "rb"))
        is_same = file and (os.fstat(file.fileno()).st_ino, birth_of(file.fileno())) == (listed.inode, listed.birth)
        yield file if is_same else None


class Probe:
    """Each method gives None if too little of the file has been written to tell."""

    def __init__(self, source: FrameSource) -> None:
        self._source = copy.copy(source)  # What is read here is not progress.

    def opening(self, path: str, now: InputPosition) -> tuple[int | None, Head]:
        return opening_checksums(self._opening(path, now, OPENING_RECORDS))

    def opens_unlike(self, path: str, now: InputPosition, other: InputPosition) -> bool | None:
        """Whether the file is surely no copy of what the `other` holds now, however much of it is yet to be written."""
        own, others = self._opening(path, now, HEAD_RECORDS), []
        with suppress(Moved):
            others = self._opening(other.name, other, len(own))
        return checksum(own[: len(others)]) != checksum(others) or None

    def _opening(self, path: str, now: InputPosition, count: int) -> list[Raw]:
        tail, end, size, records = Tail(path, self._source), 0, now.size or 0, list[Raw]()
        with _opened(path, now) as file:
            while end < size and len(records) < count:
                end = min(size, max(4 * end, _FIRST_LOOK_BYTES))
                try:
                    with closing(tail.frames(file, end)) as stream:
                        found = (record for frames in stream for record in frames.records)
                        records.extend(islice(found, count - len(records)))
                except DataError:
                    if not records:
                        raise
                    break  # The records before the fault are packed first, and then it is met again.
        return records

    def begins_with(self, path: str, now: InputPosition, packed: InputPosition) -> bool | None:
        tail, tracker = Tail(path, self._source), Tracker(0, packed)
        with _opened(path, now) as file, closing(tail.frames(file, now.size or 0)) as stream:
            try:
                while not tracker.has_caught_up and (frames := next(stream, None)) is not None:
                    tracker.batch(frames)
            except ResumeError:
                return False
        return tracker.has_caught_up or (False if tail.is_whole() else None)


@contextmanager
def _opened(path: str, now: InputPosition) -> Iterator[IO[bytes]]:
    with opened_if_same(path, now) as file:
        if file is None or os.fstat(file.fileno()).st_size < (now.size or 0):
            raise Moved
        yield file
