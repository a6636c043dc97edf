"""Decides which record comes next, from which source, and when the run has had enough.

With weights, the next record comes from a source that is not ahead of its share: the one whose next record is due
first. This is worst-case fair queueing (Bennett and Zhang, 1996), and it keeps every source within one longest record
of its share. Always taking the source that is furthest behind does not, from three sources on.

Without weights, the next record comes from the source that has read the least of itself.

The order follows from the counts in `Stats` alone, so a resumed run goes on as the first one would have.
"""

import heapq
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from stream.model.batches import Batch, Origin, Reject, source_number
from stream.model.records import Sequence
from stream.model.stats import SourceStats, Stats
from stream.settings import Settings


class Share(NamedTuple):
    """A source's counts, its part of the tokens if it is weighted, and how often it may be read."""

    name: str
    stats: SourceStats
    weight: float | None
    epochs: int


@dataclass
class Mixed:
    """What has been taken: as stretches of the sources' batches, and in the order of the mix."""

    batches: list[Batch[Sequence]] = field(default_factory=list)
    # Runs of sequences, each with whether it is held out.
    runs: list[tuple[bool, list[Sequence]]] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    # The sources that have been read to their end.
    ended: list[int] = field(default_factory=list)
    # The fault of the source whose record would have come next.
    failure: Exception | None = None


class _Waiting:
    """A batch whose records are taken one by one. A record that was left out is one too, without tokens."""

    def __init__(self, batch: Batch[Sequence]) -> None:
        self.batch = batch
        self.rejects: dict[int, list[Reject]] = {}
        for reject in batch.rejects:
            self.rejects.setdefault(reject.line, []).append(reject)
        self.lines = batch.origin.lines if batch.origin else sorted({*batch.lines, *self.rejects})
        self.sizes = batch.origin.sizes if batch.origin else [0] * len(self.lines)
        before = [0, *accumulate(batch.columns.lengths.tolist())]
        # Record i has the sequences from bounds[i] up to bounds[i + 1].
        self.bounds = [*(bisect_left(batch.lines, line) for line in self.lines), len(batch.lines)]
        self.tokens = [
            0 if line in batch.held_out else before[stop] - before[start]
            for line, start, stop in zip(self.lines, self.bounds, self.bounds[1:], strict=False)
        ]
        self.taken = self.reported = 0

    def report(self) -> Batch[Sequence]:
        """The records that have been taken since the last report."""
        start, self.reported = self.reported, self.taken
        batch = self.batch if self.taken == len(self.lines) else self.batch.before(self.lines[self.taken])
        return batch.since(self.lines[start]) if start else batch

    def cut(self, tokens: int) -> bool:
        """Keep only as many pieces of the next record as have `tokens` in all. False if not even the first fits."""
        batch, line = self.batch, self.lines[self.taken]
        start, stop = self.bounds[self.taken : self.taken + 2]
        totals = [total for total in accumulate(map(len, batch.records[start:stop])) if total <= tokens]
        while totals and start + len(totals) < stop and batch.records[start + len(totals)].tied:
            totals.pop()
        if not totals:
            return False
        end = start + len(totals)
        notes = [(line, "records_truncated", 1), (line, "tokens_dropped", self.tokens[self.taken] - totals[-1])]
        records, lines = batch.records[:end] + batch.records[stop:], batch.lines[:end] + batch.lines[stop:]
        self.batch = batch.holding(records, lines=lines, notes=batch.notes + notes)
        self.bounds[self.taken + 1], self.tokens[self.taken] = end, totals[-1]
        return True


class Mixer:
    """Without `shares` there is one source, of which it only watches the `budget` and the split.

    `used` is told of each batch that has been taken whole. The run is over once `stats.ended_by` is set.
    """

    def __init__(self, stats: Stats, budget: int | None, shares: list[Share], used: Callable[[Origin], None]) -> None:
        self._stats = stats
        self._budget = budget
        self._shares = shares or [Share("", SourceStats(), None, 1)]
        self._used = used
        self._queues = [deque[_Waiting]() for _ in self._shares]
        self._tokens = [share.stats.tokens_out - share.stats.tokens_held_out for share in self._shares]
        self._total = stats.tokens_in - stats.tokens_dropped - stats.tokens_held_out
        # Heaps of sources: by when their next record is allowed, and of those that are allowed, by when it is due.
        self._ahead = sorted((self._start_of(source), source) for source in range(len(self._shares)))
        self._allowed: list[tuple[float, int]] = []
        self._mixed = Mixed()
        self._touched: dict[_Waiting, None] = {}

    @classmethod
    def if_needed(
        cls, settings: Settings, stats: Stats, shares: list[Share], used: Callable[[Origin], None]
    ) -> "Mixer | None":
        """One source with no budget and no split is taken batch by batch, which is faster than record by record."""
        shard, shards = settings.share
        budget = (int(settings.max_tokens) + shards - 1 - shard) // shards if settings.max_tokens else None
        return cls(stats, budget, shares, used) if shares or settings.max_tokens or settings.validation else None

    def finish(self) -> None:
        stats = self._stats
        if self._budget and stats.ended_by != "max_tokens":
            stats.tokens_short = self._budget - stats.tokens_out + stats.tokens_held_out

    def feed(self, batch: Batch[Sequence]) -> Mixed:
        if batch.origin is not None or batch.progress is not None or batch.lines or batch.rejects:
            self._queues[source_number(batch)].append(_Waiting(batch))
        while not self._stats.ended_by and (source := self._choose()) is not None:
            self._take(source)
        self._report()
        mixed, self._mixed = self._mixed, Mixed()
        return mixed

    def _start_of(self, source: int) -> float:
        _, stats, weight, epochs = self._shares[source]
        return self._tokens[source] / weight if weight else stats.bytes_read / (epochs * (stats.bytes_total or 1))

    def _choose(self) -> int | None:
        """None if that takes a record which has not come yet, or if the mix has ended."""
        ahead, allowed = self._ahead, self._allowed
        while ahead and (not allowed or (self._shares[0].weight and ahead[0][0] <= self._total)):
            start, source = ahead[0]
            if (waiting := self._head(source)) is None:
                return None
            heapq.heappop(ahead)
            weight = self._shares[source].weight
            if waiting.taken < len(waiting.lines):
                heapq.heappush(allowed, (start + waiting.tokens[waiting.taken] / (weight or 1), source))
            elif weight:
                self._stats.ended_by, self._stats.used_up = "epochs", self._shares[source].name
                return None
        return heapq.heappop(allowed)[1] if allowed else None

    def _head(self, source: int) -> _Waiting | None:
        """The batch with the source's next record, or the empty one that ends it."""
        queue, stats = self._queues[source], self._shares[source].stats
        while queue and queue[0].taken == len(queue[0].lines):
            origin = queue[0].batch.origin
            if origin and origin.failure:
                self._mixed.failure = origin.failure
                return None
            if origin and origin.is_end:
                stats.end_epochs(self._shares[source].epochs)
                self._mixed.ended.append(source)
                return queue[0]
            if not queue[0].lines:  # It has only a position.
                self._touched[queue[0]] = None
            queue.popleft()
            if origin:
                self._used(origin)
        return queue[0] if queue else None

    def _take(self, source: int) -> None:
        waiting, mixed, stats = self._queues[source][0], self._mixed, self._shares[source].stats
        if self._budget is not None and self._total + waiting.tokens[waiting.taken] > self._budget:
            self._stats.ended_by = "max_tokens"
            if not waiting.cut(self._budget - self._total):
                return
        place, batch = waiting.taken, waiting.batch
        line, tokens = waiting.lines[place], waiting.tokens[place]
        if sequences := batch.records[waiting.bounds[place] : waiting.bounds[place + 1]]:
            if mixed.runs and mixed.runs[-1][0] == (line in batch.held_out):
                mixed.runs[-1][1].extend(sequences)
            else:
                mixed.runs.append((line in batch.held_out, sequences))
        mixed.rejects += waiting.rejects.get(line, ())
        waiting.taken += 1
        self._touched[waiting] = None
        self._tokens[source] += tokens
        self._total += tokens
        if batch.origin and batch.origin.epoch > stats.epochs_ended:
            stats.end_epochs(batch.origin.epoch)
        stats.bytes_read += waiting.sizes[place]
        heapq.heappush(self._ahead, (self._start_of(source), source))
        if self._total == self._budget:
            self._stats.ended_by = "max_tokens"

    def _report(self) -> None:
        self._mixed.batches += [waiting.report() for waiting in self._touched]
        self._touched.clear()
