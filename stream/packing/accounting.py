"""Counts what goes into the bins and what comes out, so that the two can be seen to agree."""

import copy
from collections import Counter
from itertools import chain
from operator import attrgetter

from stream.errors import DataError
from stream.model.batches import RENDERED_FIRST, Batch, Reject
from stream.model.layout import RowLayout
from stream.model.records import ID_BYTES, Sequence
from stream.model.stats import SourceStats, Stats, added
from stream.settings import Settings

_NO_CHANCE = 1e-6
# By the name of a recipe's source, or None.
FirstRejects = dict[str | None, Reject]


class Account:
    """Keeps `stats` up to date. They are its whole state. `names` are those of a recipe's sources.

    A shard that `has_driver` leaves it to that to judge the counts, since its own may be odd by chance.
    """

    def __init__(self, settings: Settings, stats: Stats, names: list[str], *, has_driver: bool = False) -> None:
        self._settings = settings
        self._names = names
        self._has_driver = has_driver
        self.first_rejects: FirstRejects = {}
        self.stats = stats

    def state(self) -> dict[str, Stats]:
        self.settle()
        return {"stats": copy.deepcopy(self.stats)}

    def settle(self) -> None:
        """Work out the shares. In a mix, also undo any order that came from where its batches were cut."""
        stats = self.stats
        stats.update_shares()
        if self._names:
            stats.records_dropped = dict(sorted(stats.records_dropped.items()))

    def refuse_rendered(self, batch: Batch[Sequence]) -> None:
        """Only the start of a source or a file is looked at, since a crawl has the odd page that spells a marker."""
        if RENDERED_FIRST not in batch.met or not batch.lines:
            return
        own = self.stats.by_source.get(self._names[batch.origin.source]) if batch.origin and self._names else self.stats
        if not (own and own.records_packed) or batch.lines[0] <= self._settings.share[1]:
            cause = "the text begins or ends in a special token, so it seems to be rendered already"
            choices = "pass --parse-special to make such tokens their ids, or --no-parse-special to train them as text"
            raise DataError(f"{cause}; {choices}", batch.file, batch.lines[0], batch.unit)

    def count_batch(self, batch: Batch[Sequence], tokens: int) -> None:
        """`tokens` are those of the batch's sequences."""
        stats, rejects = self.stats, sorted(batch.rejects, key=lambda reject: reject.line)
        name = self._names[batch.origin.source] if batch.origin and self._names else None
        stats.engine = (batch.vocabulary and batch.vocabulary.engine) or stats.engine
        if "chat" in batch.met:
            stats.template_date = self._settings.date.isoformat()
        _count_records(stats, batch, tokens, rejects)
        if rejects:
            self.first_rejects.setdefault(name, rejects[0])
        if self._settings.by_file and name is None and batch.file:
            name = batch.file
        if name is not None:
            source = stats.by_source.setdefault(name, SourceStats())
            _count_records(source, batch, tokens, rejects)
            source.sequences += len(batch.records)
            source.tokens_out += tokens
            source.tokens_trained += tokens - _untrained(batch.records)
            if batch.held_out:
                held = [each for line, each in zip(batch.lines, batch.records, strict=True) if line in batch.held_out]
                source.trained_tokens_held_out += sum(each.trained for each in held)

    def count_bins(self, bins: list[list[Sequence]], layout: RowLayout, held_out: bool) -> None:
        stats = self.stats
        sequences = list(chain.from_iterable(bins))
        tokens = sum([len(each.ids) for each in sequences]) // ID_BYTES
        stats.bins += len(bins)
        stats.bins_held_out += len(bins) * held_out
        stats.sequences += len(sequences)
        stats.tokens_out += tokens
        stats.tokens_trained += tokens - _untrained(sequences)
        stats.slots_used += tokens - layout.shift * len(sequences)
        stats.update_fill(self._settings.pack_size)

    def require_some_packed(self, source: int | None = None) -> None:
        """Of the whole run, or of one source that has ended."""
        name = None if source is None else self._names[source]
        stats = self.stats if name is None else self.stats.by_source[name]
        # A shard's few records may all be dropped with good reason, but hardly all for the lack of a field.
        is_wrong = self._settings.share[1] == 1 or stats.records_dropped.keys() == {"missing-field"}
        if is_wrong and not self._has_driver and (fault := _none_packed(self.stats, name, self.first_rejects)):
            raise fault

    def require_some_trained(self) -> None:
        if not self._has_driver and (fault := _none_trained(self.stats, self._settings.validation)):
            raise fault


def fault_of_job(total: Stats, names: list[str], validation: float | None, first: FirstRejects) -> DataError | None:
    """What one stream would have failed for, in the counts of all its shards."""
    ended = [name for name in names if name in total.by_source]
    ended = [name for name in ended if total.by_source[name].epochs_ended or not total.ended_by]
    faults = [*(_none_packed(total, name, first) for name in (*ended, None)), _none_trained(total, validation)]
    return next(filter(None, faults), None)


def _none_packed(total: Stats, name: str | None, first: FirstRejects) -> DataError | None:
    stats = total if name is None else total.by_source[name]
    if stats.records_packed or not (stats.records_read or name):
        return None
    error = _nothing_packed(stats, first.get(name))
    return error if name is None else DataError(str(error), lead=f"source {name!r}: ")


def _none_trained(stats: Stats, share: float | None) -> DataError | None:
    """That all records fall on the validation side is no chance, unless they are very few."""
    if not (share and stats.records_held_out == stats.records_packed and share**stats.records_packed < _NO_CHANCE):
        return None
    cause = f"all {stats.records_packed:,} records were held out, since they share the prompt or field that decides"
    return DataError(f"{cause}; start anew with --validation-by record, or with a field that tells them apart")


def _count_records(stats: Stats | SourceStats, batch: Batch[Sequence], tokens: int, rejects: list[Reject]) -> None:
    packed, dropped_before = set(batch.lines), stats.tokens_dropped
    stats.shape = stats.shape or batch.shape
    if stats.eos is None and batch.ends:
        stats.bos, stats.eos = batch.ends
    # A record that was split counts once, and as packed if any of its pieces is.
    reasons = {reject.line: reject.reason for reject in rejects if reject.line not in packed}
    stats.records_packed += len(packed)
    stats.records_read += len(packed) + len(reasons)
    for _, counter, amount in batch.notes:
        setattr(stats, counter, getattr(stats, counter) + amount)
    if rejects:
        stats.records_dropped = added(stats.records_dropped, Counter(reasons.values()))
        stats.tokens_dropped += sum(reject.tokens for reject in rejects)
    stats.tokens_in += tokens + stats.tokens_dropped - dropped_before
    if held_out := packed & batch.held_out:
        stats.records_held_out += len(held_out)
        stats.tokens_held_out += sum(
            len(each) for line, each in zip(batch.lines, batch.records, strict=True) if line in held_out
        )


def _untrained(sequences: list[Sequence]) -> int:
    if not (masks := b"".join(filter(None, map(attrgetter("mask"), sequences)))):
        return 0
    import numpy as np

    return len(masks) - int(np.count_nonzero(np.frombuffer(masks, bool)))


def _nothing_packed(stats: Stats | SourceStats, first: Reject | None) -> DataError:
    counts = ", ".join(f"{count} {reason}" for reason, count in stats.records_dropped.items())
    summary = f"read {stats.records_read} records and packed none" + f" ({counts})" * bool(counts)
    if first is None:
        return DataError(summary)
    return DataError(first.detail, lead=f"{summary}; the first, at {first.file} line {first.line}: ")
