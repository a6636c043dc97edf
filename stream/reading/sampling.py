"""Reads a fair sample of a source, round by round. `model/samples.py` says what a round is.

A record's key follows from its place alone, so one that is not taken is never parsed. Each file has a stretch of the
range of keys, and the keys of its records are spread evenly over that. The stretch of a small file among many is
short, and a round opens only the files whose stretches it meets. Every record has the same chance all the same, since
a stretch may begin anywhere, and goes on from 0 where it reaches 1.
"""

import math
import random
import time
from collections.abc import Generator
from contextlib import closing
from itertools import compress
from operator import length_hint, mul
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stream.errors import StreamError
from stream.model.batches import Batch, Origin
from stream.model.positions import InputPosition
from stream.model.samples import Sample
from stream.reading.frame_source import FrameSource
from stream.reading.raw_records import Frames, FrameStream
from stream.reading.schedule import Schedule
from stream.reading.tracking import Batches, Tracker
from stream.threads import TICK

Keys = NDArray[np.float64]

_RESERVE_BYTES = 32 << 20
_RECORD_OVERHEAD = 100


class _Lottery:
    """Gives keys to files and records. The multiples of a step, modulo 1, never crowd together as random numbers do."""

    def __init__(self, seed: str, file_bytes: int) -> None:
        generator = random.Random(seed)
        self._offset = generator.random()
        self._record_step, self._file_step, self._order_step = (_even_step(generator) for _ in range(3))
        self._file_bytes = file_bytes

    def order(self, files: int) -> list[int]:
        """An order of which any start comes from all over the listing."""
        return sorted(range(files), key=lambda file: (self._offset + file * self._order_step) % 1)

    def stretch(self, file: int, position: InputPosition) -> tuple[float, float]:
        """Where the file's keys begin, and how far they reach."""
        return (self._offset + file * self._file_step) % 1, min(own_bytes(position) / self._file_bytes, 1.0)

    def may_hold(self, file: int, position: InputPosition, low: float, high: float) -> bool:
        start, width = self.stretch(file, position)
        return (start < high and start + width >= low) or start + width - 1 >= low

    def keys(self, file: int, position: InputPosition, first: int, count: int) -> Keys:
        """Of so many records from number `first` on. Those of other shards have a key that no round takes."""
        start, width = self.stretch(file, position)
        turn, residue = np.divmod(np.arange(first, first + count), position.stride)
        keys = (start + width * ((turn * self._record_step + residue * self._file_step) % 1)) % 1
        return keys if position.stride == 1 else np.where(np.isin(residue, position.residues), keys, -1.0)


def _even_step(generator: random.Random) -> float:
    """Like the golden ratio, it has only small terms in its continued fraction, which is what keeps multiples apart."""
    step = 0.0
    for _ in range(40):
        step = 1 / (1 + (generator.random() < 0.5) + step)
    return step


def own_bytes(position: InputPosition) -> float:
    """As they are stored. Records in memory count as one large file."""
    return math.inf if position.size is None else position.size * len(position.residues) / position.stride


class _Keyed(NamedTuple):
    frames: Frames
    keys: Keys

    def within(self, low: float, high: float) -> "_Keyed":
        numbers, records, unit = self.frames
        chosen = ((self.keys >= low) & (self.keys < high)).nonzero()[0]
        places = chosen.tolist()
        return _Keyed(Frames([numbers[at] for at in places], [records[at] for at in places], unit), self.keys[chosen])

    @property
    def weight(self) -> int:
        return sum(map(length_hint, self.frames.records)) + _RECORD_OVERHEAD * len(self.keys)


_KeyedStream = Generator[_Keyed, None, None]


class _Reserve:
    """The records that are next in line, so that a later round need not read their files again. It changes no result.

    Of each file in `files` it has all records that are still to be taken and have keys below `_high`.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._weight = 0
        self._low, self._high = 0.0, 1.0
        self.files: dict[int, list[_Keyed]] = {}

    def begin_round(self, low: float, high: float) -> None:
        if low == 0 or high > self._high:
            self._weight, self._high, self.files = 0, 1.0, {}
        self._low = high

    def keep(self, file: int, keyed: _Keyed) -> None:
        if len((kept := keyed.within(self._low, self._high)).keys):
            self.files[file].append(kept)
            self._weight += kept.weight
        if len(kept.keys) and self._weight > self._room:
            self._high = (self._low + self._high) / 2
            for held in self.files.values():
                held[:] = [rest for each in held if len((rest := each.within(0, self._high)).keys)]
            self._weight = sum(each.weight for held in self.files.values() for each in held)


class SampleReader:
    """After each round comes a batch that says so. Draw no more until `sample` has been moved on to the next.

    The source has this `share` of the memory of a run. How often its files will be read is not known in advance.
    """

    bytes_skipped = 0
    bytes_total = None

    def __init__(
        self,
        schedule: Schedule,
        sample: Sample,
        epochs: float,
        seed: str,
        source: FrameSource,
        share: float,
        *,
        checksums: bool,
    ) -> None:
        self._schedule = schedule
        self._sample = sample
        self._epochs = epochs
        self._source = source
        self._checksums = checksums
        self._inputs = {each.label: each for each in schedule.listed}
        self._positions = list(schedule.starts)
        self._files = len(schedule.starts) // math.ceil(epochs)
        self._lottery = _Lottery(seed, sample.file_bytes)
        self._reserve = _Reserve(round(_RESERVE_BYTES * share))

    @property
    def bytes_read(self) -> int:
        return self._source.bytes_read

    def batches(self) -> Batches:
        for index in sorted(self._schedule.sealed):
            start = self._positions[index]
            yield from self._read(index, start, self._keyed(index % self._files, start), sealed=True)
        while not self._schedule.is_finished:
            yield from self._round()
            if self._sample.stop >= self._epochs:
                return
            yield Batch("", origin=Origin(0, ends_round=self._all_sizes()))

    def _all_sizes(self) -> tuple[int, float]:
        """A file that no round has opened is small, and is taken to be like the small ones that were opened."""
        first = math.floor(self._sample.start) * self._files
        positions = self._positions[first : first + self._files]
        known = [(own_bytes(each), each.sizes) for each in positions if each.sizes]
        alike = [each for each in known if each[0] < self._sample.file_bytes] or known
        if not (stored := sum(size for size, _ in alike)):
            return self._sample.bytes_total, 0.0
        unknown = (
            sum(own_bytes(each) for each in positions if not each.sizes) / stored if len(known) < self._files else 0
        )
        total, squares = (
            sum(sizes[kind] for _, sizes in known) + unknown * sum(sizes[kind] for _, sizes in alike) for kind in (0, 1)
        )
        return round(total), squares

    def _round(self) -> Batches:
        epoch = math.floor(self._sample.start)
        low, high = self._sample.start - epoch, self._sample.stop - epoch
        self._reserve.begin_round(low, high)
        for file in range(self._files) if high - low == 1 else self._lottery.order(self._files):
            start = self._positions[index := epoch * self._files + file]
            if start.sample is None or start.sample[1] < high:
                if not self._lottery.may_hold(file, start, low, high):
                    continue
                # From 0 on the first reading, which shows that nothing of the file has been packed before.
                keys = start.sample[1] if start.sample else 0.0, high
                start = replace(start, sample=keys, line=0, crc=0, column_crcs=())
            elif start.done:
                continue
            yield from self._read(index, replace(start, done=False), self._through_reserve(file, start))

    def _read(self, index: int, start: InputPosition, keyed: _KeyedStream, *, sealed: bool = False) -> Batches:
        total = squares = 0

        def taken() -> FrameStream:
            nonlocal total, squares
            assert start.sample
            with closing(keyed):
                for each in keyed:
                    if start.sizes is None:
                        sizes = compress(map(length_hint, each.frames.records), (each.keys >= 0).tolist())
                        total, squares = total + sum(own := list(sizes)), squares + sum(map(mul, own, own))
                    yield each.within(*start.sample).frames

        def finished() -> InputPosition:
            return replace(tracker.finished(), sizes=start.sizes or (total, float(squares)))

        stamp = self._inputs[start.name].stamp
        tracker = Tracker(index, replace(start, stamp=stamp), checksums=self._checksums, sealed=sealed)
        yield from tracker.batches(_gathered(taken(), self._source.batch_bytes), lambda records: None, finished)
        self._positions[index] = tracker.position

    def _keyed(self, file: int, position: InputPosition) -> _KeyedStream:
        seen = 0
        with closing(self._source.frames(self._inputs[position.name])) as stream:
            for frames in stream:
                yield _Keyed(frames, self._lottery.keys(file, position, seen, len(frames.records)))
                seen += len(frames.records)

    def _through_reserve(self, file: int, position: InputPosition) -> _KeyedStream:
        if file in self._reserve.files:
            yield from self._reserve.files[file]
            return
        self._reserve.files[file] = []
        with closing(self._keyed(file, position)) as stream:
            for keyed in stream:
                self._reserve.keep(file, keyed)
                yield keyed


def _gathered(stream: FrameStream, batch_bytes: int) -> FrameStream:
    """A round may take only a record or two of each batch that is read. These go together, but for a tick at most."""
    held, size, due = Frames([], []), 0, time.monotonic() + TICK
    try:
        with closing(stream):
            for numbers, records, unit in stream:
                held = Frames(held.numbers + numbers, held.records + records, unit if records else held.unit)
                size += sum(map(length_hint, records)) + _RECORD_OVERHEAD * len(records)
                if size > batch_bytes // 2 or time.monotonic() > due:
                    whole, held, size = held, Frames([], []), 0
                    yield whole
                    due = time.monotonic() + TICK
    except (StreamError, OSError):
        yield from [held] * bool(held.records)
        raise
    yield from [held] * bool(held.records)
