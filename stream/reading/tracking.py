"""Keeps the position in one input as its records go by, and passes over those that an earlier run packed."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from operator import length_hint

from msgspec.structs import replace

from stream.errors import ResumeError, StreamError
from stream.model.batches import Batch
from stream.model.positions import BatchPosition, ColumnCrcs, InputPosition
from stream.reading.checksums import Head, checksum, column_checksums, columns_agree
from stream.reading.raw_records import Frames, FrameStream, Raw

Batches = Generator[Batch[Raw], None, None]
# Is shown the records of all shards.
Look = Callable[[list[Raw]], None]


class Tracker:
    """Follows input number `index` from its first record. Without `checksums`, no run can resume from its positions.

    A `sealed` input was finished before, and is read again only to see that it is the same.
    """

    def __init__(self, index: int, saved: InputPosition, *, checksums: bool = True, sealed: bool = False) -> None:
        self._index = index
        self._saved_line, self._saved_crc, self._saved_columns = saved.line, saved.crc, saved.column_crcs
        self._checksums = checksums
        self._sealed = sealed
        self._skipped_crc = 0
        self._skipped_columns: ColumnCrcs = ()
        self._head = Head()
        self._last_line = 0
        self._records_seen = 0
        self.position = saved

    @property
    def has_caught_up(self) -> bool:
        """All the records that were packed have been met again."""
        return self._last_line >= self._saved_line

    def batches(self, stream: FrameStream, look: Look, end: Callable[[], InputPosition] | None = None) -> Batches:
        """The batches of `stream`. The last has the position that `end` gives, by default that of a finished input.

        A file's batch waits for the next, so that no commit can fall between its last record and its end.
        """
        held: list[Batch[Raw]] = []
        try:
            with closing(stream):
                for frames in stream:
                    look(frames.records)
                    if self.position.sample and not frames.records:  # Not idle: it has only taken none of these.
                        yield Batch("")
                        continue
                    held.append(self.batch(frames))
                    while len(held) > (self.position.size is not None and bool(frames.records)):
                        yield held.pop(0)
            self.position = (end or self.finished)()
        except (StreamError, OSError):
            yield from held
            raise
        last = held.pop() if held else Batch(self.position.name)
        before = last.progress.before if last.progress else None
        yield last.changed(progress=BatchPosition(self._index, self.position, before))

    def batch(self, frames: Frames) -> Batch[Raw]:
        """This shard's share of the records that are new. It has no position if none is new."""
        if not frames.records:
            return Batch("")
        numbers, records = self._unpacked(frames)
        first = self._records_seen - len(records)
        if not records:
            return Batch(self.position.name)
        if self._sealed:
            raise self._overgrown()
        before = partial(_before, self.position, numbers, records if self._checksums else [])
        position = self.position = before(numbers[-1] + 1)
        if position.stride > 1 and position.sample is None:  # A sample holds only this shard's records.
            mine = [place for place in range(len(numbers)) if (first + place) % position.stride in position.residues]
            numbers, records = [numbers[place] for place in mine], [records[place] for place in mine]
        weight, progress = sum(map(length_hint, records)), BatchPosition(self._index, position, before)
        return Batch(position.name, numbers, records, unit=frames.unit, weight=weight, progress=progress)

    def finished(self) -> InputPosition:
        if not self.has_caught_up:
            raise self._changed()
        return replace(self.position, done=True, behind=False)

    def _unpacked(self, frames: Frames) -> tuple[list[int], list[Raw]]:
        """The records past the saved position. Those before it must be the ones that were packed."""
        numbers, records, _ = frames
        if packed := bisect_right(numbers, self._saved_line):
            self._skipped_crc = checksum(records[:packed], self._skipped_crc)
            self._skipped_columns = column_checksums(records[:packed], self._skipped_columns)
        if self._last_line < self._saved_line <= numbers[-1]:
            if self._skipped_crc != self._saved_crc or not columns_agree(self._skipped_columns, self._saved_columns):
                raise self._changed()
            self.position = replace(self.position, column_crcs=self._skipped_columns)
        if self._checksums and not self._sealed and self.position.sample is None:
            self._head.extend(records)
            self.position = replace(self.position, head_crc=self._head.crc)
        if not self._records_seen:
            self._see_first(records[:1])
        self._last_line = numbers[-1]
        self._records_seen += len(records)
        return numbers[packed:], records[packed:]

    def _see_first(self, first: list[Raw]) -> None:
        if self._checksums:
            self.position = replace(self.position, first_crc=checksum(first))

    def _changed(self) -> StreamError:
        return ResumeError(f"the input changed: {self.position.name} no longer holds the records that were packed")

    def _overgrown(self) -> StreamError:
        cause = f"{self.position.name} no longer holds just the records that were packed"
        return ResumeError(f"the input changed: {cause}; --append adds new inputs to a finished folder")


def _before(start: InputPosition, numbers: list[int], records: list[Raw], line: int) -> InputPosition:
    if not (count := bisect_left(numbers, line)):
        return start
    if not records:
        return replace(start, line=numbers[count - 1])
    crc, column_crcs = checksum(records[:count], start.crc), column_checksums(records[:count], start.column_crcs)
    return replace(start, line=numbers[count - 1], crc=crc, column_crcs=column_crcs)
