"""Reads the sources of a recipe side by side, each as fast as the mix uses it."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from operator import length_hint
from typing import NamedTuple, Protocol

from stream.errors import DataError
from stream.model.batches import Batch, Origin
from stream.reading.raw_records import Raw
from stream.reading.tracking import Batches
from stream.storage.local import CHUNK_BYTES
from stream.threads import TICK

# So many bytes of records may have been read and not yet mixed. The sources divide them by their shares.
_AHEAD_BYTES = 8 * CHUNK_BYTES
_LEAST_BYTES = 32 << 10
# With room for only one batch of a source, the mix would wait for each to come through all the stages.
_LEAST_ROOM = _LEAST_BYTES * 3 // 2
_BATCH_BYTES = 1024
# The share of a source that no mix holds back.
UNBOUNDED = 2**30


def batch_bytes_for(share: float) -> int:
    return max(_LEAST_BYTES, min(CHUNK_BYTES, round(2 * CHUNK_BYTES * share)))


class Demand:
    """How much more of each source may be read. The mix says what it has used, from another thread."""

    def __init__(self, shares: Sequence[float]) -> None:
        self._room = [max(_LEAST_ROOM, round(_AHEAD_BYTES * share)) for share in shares]
        self._shares = shares
        self._changed = threading.Condition()

    def widen(self, batches: int) -> None:
        """Make room for so many more whole batches on their way."""
        with self._changed:
            for source, share in enumerate(self._shares):
                self._room[source] += round(batches * CHUNK_BYTES * share)

    def wanted(self, sources: Sequence[int], seconds: float) -> list[int]:
        """Those of `sources` that have room, or none after so long."""
        with self._changed:
            return self._changed.wait_for(lambda: [each for each in sources if self._room[each] > 0], seconds)

    def sent(self, origin: Origin) -> None:
        with self._changed:
            self._room[origin.source] -= _cost(origin)

    def used(self, *origins: Origin) -> None:
        with self._changed:
            for origin in origins:
                self._room[origin.source] += _cost(origin)
            self._changed.notify()


def _cost(origin: Origin) -> int:
    """The end of a round takes all room there is, so nothing more is read until the next round has been decided."""
    return 2**80 if origin.ends_round else _BATCH_BYTES + sum(origin.sizes)


class Meter(Protocol):
    """Counts the bytes of the inputs, as they are stored."""

    @property
    def bytes_read(self) -> int: ...

    @property
    def bytes_skipped(self) -> int: ...

    @property
    def bytes_total(self) -> int | None: ...


class Lane(NamedTuple):
    """One source. Its inputs come once for each epoch, and are numbered from `first_index` in the whole run."""

    reader: Meter
    batches: Batches
    first_index: int
    inputs_in_epoch: int


class MixReader:
    """The order of its batches depends on timing. The mix does not, since it takes each source's in their own order."""

    def __init__(self, lanes: list[Lane], demand: Demand) -> None:
        self._lanes = lanes
        self._demand = demand
        self.bytes_read = self.bytes_skipped = sum(lane.reader.bytes_skipped for lane in lanes)
        totals = [lane.reader.bytes_total for lane in lanes]
        self.bytes_total = None if None in totals else sum(filter(None, totals))

    def batches(self) -> Batches:
        with ExitStack() as stack:
            for lane in self._lanes:
                stack.enter_context(closing(lane.batches))
            live, wanted = list(range(len(self._lanes))), list[int]()
            while live:
                # A pause is told at once, so that no batch is held back for those that would follow it.
                if not (wanted := self._demand.wanted(live, 0 if wanted else TICK)):
                    yield Batch("")
                for source in wanted:
                    batch = self._next(source)
                    if batch.origin is not None:
                        self._demand.sent(batch.origin)
                        if batch.origin.is_end:
                            live.remove(source)
                    yield batch

    def _next(self, source: int) -> Batch[Raw]:
        reader, batches, first_index, inputs_in_epoch = self._lanes[source]
        read, skipped = reader.bytes_read, reader.bytes_skipped
        try:
            batch = next(batches, None)
        except DataError as error:
            return Batch("", origin=Origin(source, is_end=True, failure=error))
        self.bytes_read += reader.bytes_read - read
        self.bytes_skipped += reader.bytes_skipped - skipped
        if batch is None:
            return Batch("", origin=Origin(source, is_end=True))
        if batch.origin:
            return batch.changed(origin=replace(batch.origin, source=source))
        if (progress := batch.progress) is None:
            return Batch("")
        origin = Origin(source, progress.index // inputs_in_epoch, batch.lines, list(map(length_hint, batch.records)))
        return batch.changed(origin=origin, progress=replace(progress, index=first_index + progress.index))
