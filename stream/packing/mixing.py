"""Decides which record comes next, from which source, and when the run has had enough.

With weights, the next record comes from a source that is not ahead of its share: the one whose next record is due
first. This is worst-case fair queueing (Bennett and Zhang, 1996), and it keeps every source within one longest record
of its share. Always taking the source that is furthest behind does not, from three sources on.

A record may be large beside a shard's whole share of its source. If every shard took it as soon as it could, they would
all be ahead at once. So shard 3 of 8 waits until the source is about 3/8 of the record behind, and their errors cancel.

Without weights, the next record comes from the source that has read the least of itself.

The order follows from the counts in `Stats` alone, so a resumed run goes on as the first one would have.
"""

import copy
import heapq
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from typing import Any

from msgspec.structs import replace

from stream.model.batches import Batch, Origin, Reject, lengths_in, source_number
from stream.model.records import ID_BYTES, Sequence
from stream.model.stats import Stats
from stream.packing.budget import Budget, Share
from stream.settings import Settings

# A source may pass its share of a budget by the greater of this part and so many tokens.
_SHARE_TOLERANCE, _FEW_TOKENS = 0.01, 64
# Nothing is learned from one token, and some formats cannot hold it.
_SHORTEST = 2
# A report costs as much as several records. Beyond so many sources, each would give only a record or two to one.
_FEW_SOURCES = 16


@dataclass
class Mixed:
    """What has been taken: as stretches of the sources' batches, and in the order of the mix."""

    batches: list[Batch[Sequence]] = field(default_factory=list)
    # Runs of sequences, each with the name of its source if it is held out.
    runs: list[tuple[str | None, list[Sequence]]] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    # Those of which sequences have been taken for the first time, and that will be among `batches` only later.
    begun: list[Batch[Sequence]] = field(default_factory=list)
    # Of the batches that have been taken whole.
    used: list[Origin] = field(default_factory=list)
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
        before = [0, *accumulate(lengths_in(batch))]
        # Record i has the sequences from bounds[i] up to bounds[i + 1].
        self.bounds = [*map(bisect_left, repeat(batch.lines), self.lines), len(batch.lines)]
        self.tokens = [
            0 if line in batch.held_out else before[stop] - before[start]
            for line, start, stop in zip(self.lines, self.bounds, self.bounds[1:], strict=False)
        ]
        self.taken = self.reported = 0
        self.is_begun = False

    def report(self) -> Batch[Sequence]:
        """The records that have been taken since the last report."""
        start, self.reported = self.reported, self.taken
        batch = self.batch if self.taken == len(self.lines) else self.batch.before(self.lines[self.taken])
        return batch.since(self.lines[start]) if start else batch

    @property
    def is_text(self) -> bool:
        """The next record is no conversation and is trained throughout, so that it can end at any token."""
        sequences = self.batch.records[self.bounds[self.taken] : self.bounds[self.taken + 1]]
        is_bare = all(each.mask is None and each.weights is None and not each.tied for each in sequences)
        return is_bare and self.batch.shape in ("text", "input_ids")

    def cut(self, tokens: int, *, exactly: bool = False) -> bool:
        """Keep only as many pieces of the next record as have `tokens` in all. False if not even the first fits.

        To meet that number `exactly`, the start of one more piece is kept.
        """
        batch, line = self.batch, self.lines[self.taken]
        start, stop = self.bounds[self.taken : self.taken + 2]
        pieces = batch.records[start:stop]
        count = sum(total <= tokens for total in accumulate(map(len, pieces)))
        while 0 < count < len(pieces) and pieces[count].tied:
            count -= 1
        kept = pieces[:count]
        if exactly and (rest := tokens - sum(map(len, kept))) >= _SHORTEST:
            kept.append(replace(pieces[count], ids=pieces[count].ids[: rest * ID_BYTES]))
        if not kept:
            return False
        end, total = start + len(kept), sum(map(len, kept))
        notes = [(line, "records_truncated", 1), (line, "tokens_dropped", self.tokens[self.taken] - total)]
        records, lines = batch.records[:start] + kept + batch.records[stop:], batch.lines[:end] + batch.lines[stop:]
        self.batch = batch.holding(records, lines=lines, notes=batch.notes + notes)
        self.bounds[self.taken + 1 :] = [bound - (stop - end) for bound in self.bounds[self.taken + 1 :]]
        self.tokens[self.taken] = total
        return True


class Mixer:
    """Plain inputs are one share without a name, of which it only watches the budget and the split.

    `used` is told of each batch that has been taken whole. The run is over once `stats.ended_by` is set.
    """

    def __init__(self, settings: Settings, stats: Stats, shares: list[Share], used: Callable[..., None]) -> None:
        self._stats = stats
        self._shares = shares
        self._used = used
        self._may_lag = len(shares) > _FEW_SOURCES and settings.max_wait is None
        self._queues = [deque[_Waiting]() for _ in shares]
        self._total = stats.tokens_in - stats.tokens_dropped - stats.tokens_held_out
        self._tokens = [
            each.stats.tokens_out - each.stats.tokens_held_out if each.name else self._total for each in shares
        ]
        self._budget = Budget(settings, shares, self._tokens)
        self._limits = [quota + max(quota * _SHARE_TOLERANCE, _FEW_TOKENS) for quota in self._budget.quotas]
        shard, shards = settings.share
        self._lag = (shard + 0.5) / shards if shards > 1 else 0.0
        # Heaps of sources: by when their next record is allowed, and of those that are allowed, by when it is due.
        # The first also says whether that record has been seen, and its lag added.
        self._ahead = sorted((self._start_of(source), source, False) for source in range(len(shares)))
        self._allowed: list[tuple[float, int]] = []
        self._mixed = Mixed()
        # The batches that were taken from in this call of `feed`, and in any call since their last report.
        self._touched: dict[_Waiting, None] = {}
        self._unreported: dict[_Waiting, None] = {}

    def state(self) -> dict[str, Any]:
        return {"samples": {each.name: copy.copy(each.sample) for each in self._shares if each.sample}}

    def finish(self) -> None:
        if not self._stats.ended_by and (failure := self._budget.at_end()):
            raise failure
        if self._budget.tokens and self._stats.ended_by != "max_tokens":
            self._stats.tokens_short = self._budget.tokens - self._total

    def feed(self, batch: Batch[Sequence]) -> Mixed:
        """Of many sources, some of what has been taken may be left `unreported` for now."""
        if batch.origin or batch.progress or batch.lines or batch.rejects:
            self._queues[source_number(batch)].append(_Waiting(batch))
        while not (self._stats.ended_by or self._mixed.failure) and (source := self._choose()) is not None:
            self._take(source)
        mixed, touched, self._mixed, self._touched = self._mixed, self._touched, Mixed(), {}
        self._unreported |= touched
        if mixed.used:
            self._used(*mixed.used)
        if self._may_lag and not (self._stats.ended_by or mixed.failure):
            mixed.batches = self._reports([each for each in touched if not self._put_off(each, mixed)])
        else:
            mixed.batches = self.unreported()
        return mixed

    def unreported(self) -> list[Batch[Sequence]]:
        return self._reports(list(self._unreported))

    def _put_off(self, waiting: _Waiting, mixed: Mixed) -> bool:
        """Whether its report waits until it is used up. That of a source's first sequence cannot: it decides much."""
        if waiting.taken == len(waiting.lines) or not self._shares[source_number(waiting.batch)].stats.records_packed:
            return False
        if not waiting.is_begun and waiting.bounds[waiting.taken]:
            waiting.is_begun = True
            mixed.begun.append(waiting.batch)
        return True

    def _reports(self, due: list[_Waiting]) -> list[Batch[Sequence]]:
        for waiting in due:
            del self._unreported[waiting]
        return [waiting.report() for waiting in due]

    def _start_of(self, source: int) -> float:
        if weight := (share := self._shares[source]).weight:
            return self._tokens[source] / weight
        return share.stats.bytes_read / (share.epochs * (share.stats.bytes_total or 1))

    def _choose(self) -> int | None:
        """None if that takes a record which has not come yet, or if the mix has ended."""
        ahead, allowed = self._ahead, self._allowed
        while ahead and (not allowed or (self._shares[0].weight and ahead[0][0] <= self._total)):
            _, source, is_seen = ahead[0]
            if (waiting := self._head(source)) is None:
                return None
            heapq.heappop(ahead)
            start, weight = self._start_of(source), self._shares[source].weight
            if waiting.taken < len(waiting.lines):
                span = self._wanted_of(source, waiting) / (weight or 1)
                if weight and self._lag and not is_seen:
                    heapq.heappush(ahead, (start + self._lag * span, source, True))
                else:
                    heapq.heappush(allowed, (start + span, source))
            elif weight and not self._budget.is_met_by(source):
                self._mixed.failure = self._budget.after_last_epoch(source)
                if not self._mixed.failure:
                    self._stats.ended_by, self._stats.used_up = "epochs", self._shares[source].name
                return None
        return heapq.heappop(allowed)[1] if allowed else None

    def _head(self, source: int) -> _Waiting | None:
        """The batch with the source's next record, or the empty one that ends it."""
        queue = self._queues[source]
        if queue and 0 < queue[0].taken < len(queue[0].lines):
            return queue[0]
        share = self._shares[source]
        while queue and queue[0].taken == len(queue[0].lines):
            origin = queue[0].batch.origin
            if origin and (
                failure := origin.failure
                or (self._budget.after_round(source, origin.ends_round) if origin.ends_round else None)
            ):
                self._mixed.failure = failure
                return None
            if origin and origin.is_end:
                share.stats.end_epochs(share.epochs)
                self._mixed.ended += [source] * bool(share.name)
                return queue[0]
            if not queue[0].lines:  # It has only a position.
                self._touched[queue[0]] = None
            queue.popleft()
            if origin:
                self._mixed.used.append(origin)
        if queue and (origin := queue[0].batch.origin) and origin.epoch > share.stats.epochs_ended:
            self._mixed.failure = self._budget.after_epochs(source, origin.epoch)
        return queue[0] if queue and not self._mixed.failure else None

    def _wanted_of(self, source: int, waiting: _Waiting) -> int:
        """The tokens of the next record. A text that would take its source well past its share of a budget is cut."""
        tokens, taken = waiting.tokens[waiting.taken], self._tokens[source]
        if taken + tokens <= self._limits[source] or taken >= (quota := self._budget.quotas[source]):
            return tokens
        if not waiting.is_text:
            return tokens
        return min(tokens, max(math.ceil(quota) - taken, _SHORTEST))

    def _take(self, source: int) -> None:
        waiting, mixed, budget = self._queues[source][0], self._mixed, self._budget.tokens
        name, stats, _, _, sample = self._shares[source]
        whole, wanted = waiting.tokens[waiting.taken], self._wanted_of(source, waiting)
        allowed = wanted if budget is None else min(wanted, budget - self._total)
        if allowed < wanted:
            self._stats.ended_by = "max_tokens"
        if allowed < whole and not waiting.cut(allowed, exactly=wanted < whole):
            return
        place, batch = waiting.taken, waiting.batch
        line, tokens = waiting.lines[place], waiting.tokens[place]
        if sequences := batch.records[waiting.bounds[place] : waiting.bounds[place + 1]]:
            side = name if line in batch.held_out else None
            if mixed.runs and mixed.runs[-1][0] == side:
                mixed.runs[-1][1].extend(sequences)
            else:
                mixed.runs.append((side, sequences))
        if waiting.rejects:
            mixed.rejects += waiting.rejects.get(line, ())
        waiting.taken += 1
        self._touched[waiting] = None
        self._tokens[source] += tokens
        self._total += tokens
        if batch.origin and batch.origin.epoch > stats.epochs_ended:
            stats.end_epochs(batch.origin.epoch)
        stats.bytes_read += waiting.sizes[place]
        if sample:
            sample.count(tokens, waiting.sizes[place])
        heapq.heappush(self._ahead, (self._start_of(source), source, False))
        if self._total == budget:
            self._stats.ended_by = "max_tokens"
