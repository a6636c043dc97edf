"""Batches of raw records from each input in turn, each with the position to resume after it."""

import logging
import time
from contextlib import closing
from itertools import chain
from typing import Protocol

from msgspec.structs import replace

from stream.errors import ResumeError
from stream.model.batches import Batch
from stream.model.positions import BatchPosition, InputPosition
from stream.reading.checksums import checksum
from stream.reading.following import Feed
from stream.reading.frame_source import FrameSource
from stream.reading.named_files import NamedFiles
from stream.reading.queues import queue_batches
from stream.reading.raw_records import Frames, FrameStream, Raw
from stream.reading.schedule import Schedule
from stream.reading.shards import share_of
from stream.reading.tracking import Batches, Look, Tracker
from stream.settings import Settings
from stream.storage.inputs import QUEUE, Input
from stream.storage.paths import is_url
from stream.threads import TICK, Pacer

log = logging.getLogger("stream")

# The share of the time that may go to listing a feed.
_LISTING_SHARE = 0.05


class Listing(Protocol):
    def list_inputs(self) -> list[Input]:
        """The inputs as they are now."""

    def refuse_protected(self, each: Input) -> None: ...


class Reader:
    def __init__(
        self,
        schedule: Schedule,
        settings: Settings,
        source: FrameSource,
        listing: Listing,
        look: Look,
        *,
        checksums: bool,
    ) -> None:
        self._schedule = schedule
        self._settings = settings
        self._source = source
        self._listing = listing
        self._look = look
        self._checksums = checksums
        sizes = [each.size for each in schedule.unread.values() if each.size is not None]
        is_measurable = len(sizes) == len(schedule.unread) and not schedule.growing
        finished = (start for index, start in enumerate(schedule.starts) if index not in schedule.unread)
        self._finished_bytes = self.bytes_skipped = sum(start.size or 0 for start in finished if start.done)
        self.bytes_total = self._finished_bytes + sum(sizes) if is_measurable else None

    @property
    def bytes_read(self) -> int:
        return self._finished_bytes + self._source.bytes_read

    def batches(self) -> Batches:
        schedule = self._schedule
        streams = (self._read(index, each) for index, each in schedule.unread.items())
        has_only_pipes = schedule.listed and len(schedule.unread) == len(schedule.listed)
        if schedule.growing and (not has_only_pipes or any(start.behind for start in schedule.starts)):
            yield from self._follow(list(streams))
        for stream in streams:
            yield from stream

    def _follow(self, pipes: list[Batches]) -> Batches:
        """The files of a feed, and any pipes beside them, in turns. Without --follow, only until each has ended."""
        schedule, has_ended = self._schedule, not self._settings.follow
        files = {
            index: start
            for index, start in enumerate(schedule.starts)
            if not (start.size is None or is_url(start.name))
        }
        count, sealed = len(schedule.starts), schedule.is_finished
        feed = Feed(files, count, self._source, self._look, has_ended=has_ended, sealed=sealed)
        listings, polls, is_first = Pacer(_LISTING_SHARE, TICK), Pacer(0.5), True
        if not (schedule.listed or has_ended):
            log.info("no input file exists yet; waiting for one")
        try:
            while is_first or not has_ended or pipes or feed.has_work or feed.has_missed:
                if is_first or (feed.has_missed if has_ended else listings.is_due):
                    with listings.timed():
                        listed = [each for each in self._listing.list_inputs() if each.inode is not None]
                        share = share_of(listed, *self._settings.share, by_record=True)[0]
                    yield from feed.update(share, self._listing.refuse_protected)
                is_first, is_idle = False, not feed.has_work
                if feed.has_work:
                    yield from feed.turn()
                for pipe in list(pipes) if is_idle or polls.is_due else ():
                    with polls.timed():  # An idle pipe makes its reader wait.
                        batch = next(pipe, None)
                    if batch is None:
                        pipes.remove(pipe)
                    else:
                        yield batch
                if is_idle and not (pipes or has_ended):
                    time.sleep(TICK)
                    yield Batch("")
        finally:
            for pipe in pipes:
                pipe.close()

    def _read(self, index: int, each: Input) -> Batches:
        schedule = self._schedule
        start, sealed = schedule.starts[index], index in schedule.sealed
        files = NamedFiles(self._source, self._listing.refuse_protected)
        if each.name == QUEUE and callable(each.items):
            yield from queue_batches(index, start, each.items, self._source, sealed=sealed)
        elif each.is_stream and not start.line and (earlier := schedule.inputs_before(index)):
            with closing(self._append_stream(index, files.frames(each), earlier)) as batches:
                yield from map(files.placed, batches)
        else:
            tracker = Tracker(index, replace(start, stamp=each.stamp), checksums=self._checksums, sealed=sealed)
            try:
                with closing(tracker.batches(files.frames(each), self._look)) as batches:
                    yield from map(files.placed, map(self._metered, batches))
            except ResumeError:
                if not (sealed and each.is_stream) or tracker.has_caught_up:
                    raise
                cause = f"the input changed: {start.name} no longer holds the records that were packed"
                raise ResumeError(f"{cause}; --append adds another stream to a finished folder") from None

    def _metered(self, batch: Batch[Raw]) -> Batch[Raw]:
        if batch.file and batch.progress is None:  # An earlier run has packed its records.
            self.bytes_skipped = self.bytes_read
        return batch

    def _append_stream(self, index: int, stream: FrameStream, earlier: list[InputPosition]) -> Batches:
        """A stream that begins as an earlier one did is that one again, and adds nothing."""
        start = self._schedule.starts[index]
        with closing(stream):
            first = Frames([], [])
            for first in stream:
                if first.records:
                    break
                yield Batch("")
            frames = (frames for frames in chain([first], stream))
            # The first release kept no first record, so any stream may be the one that it read.
            by_first = {was.first_crc: was for was in earlier}
            twin = by_first.get(checksum(first.records[:1])) or by_first.get(None)
            if twin is None or not first.records:
                yield from Tracker(index, start).batches(frames, self._look)
                return
            try:
                yield from (Batch("") for _ in Tracker(index, twin, sealed=True).batches(frames, self._look))
            except ResumeError:
                cause = f"{start.name} may hold records that are in the folder already, yet is not the same stream"
                raise ResumeError(f"{cause}; save its new records in a file, and append that") from None
        yield Batch(start.name, progress=BatchPosition(index, replace(start, done=True)))
