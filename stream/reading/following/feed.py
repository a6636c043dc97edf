"""Reads a feed of files that come, grow and go. `identity` says which is which."""

import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Generator
from typing import IO, NamedTuple

from msgspec.structs import replace

from stream.errors import BadRecord, FeedError, StreamError, printable
from stream.model.batches import Batch
from stream.model.positions import BatchPosition, InputPosition
from stream.reading.checksums import checksum
from stream.reading.following.identity import Known, Roster, as_seen
from stream.reading.following.probing import Probe, opened_if_same
from stream.reading.following.tail import Tail
from stream.reading.frame_source import FrameSource
from stream.reading.raw_records import Raw
from stream.reading.tracking import Batches, Look, Tracker
from stream.storage.inputs import Input

log = logging.getLogger("stream")

# A file's turn ends after this many bytes, so that one whose writer stays ahead cannot keep the others waiting.
_TURN_BYTES = 4 << 20
# A file that is left halfway may hold a decompressor's window. Past so many, a turn goes to the file's present end.
_MOST_HALFWAY = 8


class _FeedTracker(Tracker):
    def _see_first(self, first: list[Raw]) -> None:
        if self.position.first_crc not in (None, crc := checksum(first)):
            raise self._changed()
        self.position = replace(self.position, first_crc=crc)

    def _changed(self) -> StreamError:
        cause = "it was cut short or replaced, and no longer holds the records that were read"
        advice = "put those back, or to pack it from its start, copy it to a new name and delete it"
        return FeedError(f"{cause}; {advice}", self.position.name)


class _Reading(NamedTuple):
    tail: Tail
    tracker: _FeedTracker

    def goes_on_in(self, file: IO[bytes], now: InputPosition) -> bool:
        """If not, the file is read again from its start, and the checksum of its records decides."""
        was = self.tracker.position
        has_only_grown = (now.size or 0) > (was.size or 0) or (now.size, now.stamp) == (was.size, was.stamp)
        is_same = (now.name, now.inode, now.birth) == (was.name, was.inode, was.birth)
        return is_same and has_only_grown and self.tail.is_continued_by(file)


class Feed:
    """Gives turns to the files that have something new. `files` are those of earlier runs, among `count` inputs.

    Once the feed `has_ended`, a turn takes a file to its end. A `sealed` one was finished, and may hold nothing new.
    """

    def __init__(
        self,
        files: dict[int, InputPosition],
        count: int,
        source: FrameSource,
        look: Look,
        *,
        has_ended: bool,
        sealed: bool,
    ) -> None:
        known = [Known(index, position, is_current=position.done) for index, position in files.items()]
        self._roster = Roster(known, count, Probe(source), has_ended=has_ended)
        self._source = source
        self._look = look
        self._has_ended = has_ended
        self._sealed = sealed
        self._due = OrderedDict[Known, str]()
        self._listings = 0
        self._is_in_turns = False
        self._halfway: set[Known] = set()
        self._readings: dict[Known, _Reading] = {}
        # A file was not where it was expected, so the feed must be listed again.
        self.has_missed = False

    @property
    def has_work(self) -> bool:
        """At the start, that waits until the earlier run's files have been found, so that they go first."""
        return bool(self._due) and not (self._listings == 1 and self._roster.missed)

    def update(self, listed: list[Input], check: Callable[[Input], None]) -> Batches:
        """Take in a listing. `check` may refuse a file that has come or changed."""
        self._listings += 1
        self._is_in_turns &= bool(self._due)
        for file, each in self._roster.changes(listed, check):
            if each is None:
                yield self._farewell(file)
                continue
            self._due[file] = each.name
            # A new file is announced at once, so that positions are recorded in the order of their indices.
            if not file.position.line and file not in self._readings:
                yield Batch(each.label, progress=BatchPosition(file.index, file.position))
        self.has_missed = bool(self._roster.missed) or self._roster.has_stale_listing
        if not self._is_in_turns:  # The oldest first, as a run that had not been stopped would read them.
            self._due = OrderedDict(sorted(self._due.items(), key=lambda due: due[0].index))

    def turn(self) -> Batches:
        """Read the file that has waited longest."""
        file, path = self._due.popitem(last=False)
        was_halfway, self._is_in_turns = file in self._halfway, True
        self._halfway.discard(file)
        with opened_if_same(path, file.position) as opened:
            if opened is None:
                file.is_current, self.has_missed = False, True
                return
            status = os.fstat(opened.fileno())
            now = replace(file.position, size=status.st_size, stamp=str(status.st_mtime_ns))
            file.position = as_seen(file.position, now)
            if file.position.done:  # It has only been renamed.
                yield Batch(now.name, progress=BatchPosition(file.index, file.position))
            elif (yield from self._read(file, opened, may_pause=was_halfway or len(self._halfway) < _MOST_HALFWAY)):
                self._due[file] = path
                self._halfway.add(file)

    def _read(self, file: Known, opened: IO[bytes], *, may_pause: bool) -> Generator[Batch[Raw], None, bool]:
        """Gives whether the file was left halfway."""
        reading, now = self._readings.pop(file, None), file.position
        if reading is None or not reading.goes_on_in(opened, now):
            reading = _Reading(Tail(now.name, self._source), _FeedTracker(file.index, now, sealed=self._sealed))
            may_pause &= not now.line  # No position is given out before the file is known to be the same.
        tail, tracker = reading
        tracker.position, size = now, now.size or 0
        end = min(size, tail.offset + _TURN_BYTES) if may_pause and not self._has_ended else size

        def position_after() -> InputPosition:
            if end > tail.offset:  # Half a Parquet file.
                return tracker.position
            finished = tracker.finished() if tail.offset >= size else None
            return finished if finished and tail.is_whole() else replace(tracker.position, behind=True)

        yield from tracker.batches(tail.frames(opened, end, is_last=self._has_ended), self._look, position_after)
        file.position = tracker.position
        self._roster.remember(file)
        if not self._has_ended:
            self._readings[file] = reading
        return end <= tail.offset < size

    def _farewell(self, file: Known) -> Batch[Raw]:
        """If records were lost with the file, that is one bad record, which stops the run unless those are skipped."""
        self._due.pop(file, None)
        self._readings.pop(file, None)
        self._halfway.discard(file)
        was, file.position = file.position, replace(file.position, gone=True, behind=False)
        progress = BatchPosition(file.index, file.position, lambda _: was)
        if not self._sealed:
            rest = "; the rest is lost" * was.behind
            log.warning("%s is gone; it had been read up to line %d%s", printable(was.name), was.line, rest)
        if not was.behind:
            return Batch(was.name, progress=progress)
        advice = "put it back, or go on without the rest of it, with --on-error skip"
        lost = BadRecord("file-gone", f"the file was deleted before its records from here on were committed; {advice}")
        return Batch(was.name, [was.line + 1], [lost], progress=progress)
