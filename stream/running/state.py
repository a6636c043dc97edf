"""All the state of a run. Every batch passes it on its way into bins, so this is where the run's place is taken.

The state is in parts. Each is made from its own fields of an earlier run's ledger or buffers, and its `state()` gives
those fields back. A snapshot is all of them, between two batches.
"""

import copy
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stream.errors import DataError
from stream.formats import layout_for, with_extras
from stream.model.batches import Batch, lengths_in
from stream.model.joined import Joined
from stream.model.positions import InputPosition
from stream.model.records import Sequence
from stream.model.stats import SourceStats, Stats
from stream.packing.accounting import Account
from stream.packing.budget import Share
from stream.packing.mixing import Mixer
from stream.packing.packer import Packer
from stream.running.run import Run
from stream.stored.state import Buffers, Ledger, RunState
from stream.writing.rejects import RejectsFile

if TYPE_CHECKING:
    from stream.model.bins import Bins


class Positions:
    """Where each input stands, by its index. Those that a folder has committed are left out."""

    def __init__(self, starts: list[InputPosition]) -> None:
        self.moved = dict(enumerate(starts))

    def state(self) -> dict[str, Any]:
        return {"inputs": [self.moved[index] for index in sorted(self.moved)]}


class State:
    """The pack stage feeds it, and any thread may take a snapshot. `buffers` are those of the plan's earlier run.

    The counts go into `stats`, if those are given. Bins have their `sources` on request.
    """

    def __init__(
        self, run: Run, buffers: Buffers | None = None, stats: Stats | None = None, *, sources: bool = False
    ) -> None:
        plan, settings, saved = run.plan, run.settings, run.plan.saved
        if is_finished := plan.schedule.is_finished:
            # The input is read again only to see that it is the same, and the list of rejects must stay as it is.
            settings, saved, buffers = replace(settings, rejects=None, validation=None), None, None
        self._run = run
        self._masked = None if is_finished else plan.masked
        self._wants_sources = sources or settings.sources or "pack" in (settings.after or {})
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self.stats = stats or (copy.deepcopy(saved.stats) if saved else Stats())
        # A batch has come, so the tokenizer has loaded and is the one that any saved state was made with.
        self.has_begun = False
        # What the next bins have to tell, even if there are none: that the run has begun, or that it has flushed.
        self._is_new = self._is_flushed = False

        # One source with no budget and no split is taken batch by batch, which is faster than record by record.
        is_mixed = not is_finished and (plan.recipe or run.reader.samples or settings.max_tokens or settings.validation)
        shares = self._shares() if is_mixed else []
        self._mixer = Mixer(settings, self.stats, shares, run.reader.demand.used) if shares else None
        names = [share.name for share in shares if share.name]
        self._account = Account(settings, self.stats, names, has_driver=run.host.has_driver)
        self.first_rejects = self._account.first_rejects
        self._rejects = RejectsFile(settings.rejects, buffers.rejects_bytes if buffers else 0)
        self._positions = Positions(plan.schedule.starts)
        layout = saved.layout if saved else layout_for(settings)
        self._packer = Packer(
            settings, layout, buffers, self._account.count_bins, keeps_bins=run.resumable, sources=len(plan.sources)
        )
        self._parts = (self._account, self._mixer, self._rejects, self._positions, self._packer)

    def _shares(self) -> list[Share]:
        plan = self._run.plan
        counts = self.stats.by_source if plan.recipe else {}
        return [
            Share(
                each.source.name,
                counts.setdefault(each.source.name, SourceStats(bytes_total=each.record_bytes)),
                each.source.weight and share,
                each.source.epochs,
                self._run.reader.samples.get(each.source.name),
            )
            for each, share in zip(plan.sources, plan.shares, strict=True)
        ]

    def as_taken(self, batch: Batch[Sequence]) -> Iterable[Batch[Sequence]]:
        """What to `feed` for a batch. Small files stay joined, where nothing but their positions tells them apart."""
        if not isinstance(batch, Joined):
            return [batch]
        stays = self._mixer is None and not self._run.settings.by_file and batch.is_whole_files
        return [batch] if stays else batch.apart()

    def feed(self, batch: Batch[Sequence]) -> bool:
        """Whether the bins must be `gathered` before the next batch. Those that precede a fault can be, too."""
        with self._lock:
            try:
                fault = self._take(batch)
                if flushed := self._packer.is_overdue:
                    self._packer.flush()
            except BaseException as error:  # Half a batch may have been taken, and no snapshot must show that.
                self._failure = error
                raise
            self._is_flushed, self._is_new, self.has_begun = flushed, not self.has_begun, True
        if fault is not None:
            raise fault
        return flushed or self._is_new

    def gathered(self, *, even_empty: bool = True) -> Iterator["Bins"]:
        """The bins that were completed since the last call."""
        flushed, is_new, self._is_flushed, self._is_new = self._is_flushed, self._is_new, False, False
        if even_empty or flushed or is_new or self._packer.has_bins:
            yield from self._packer.gathered(sources=self._wants_sources, flushed=flushed)

    def _take(self, batch: Batch[Sequence]) -> Exception | None:
        if self._mixer is None:
            lengths = lengths_in(batch)
            self._count(batch, sum(lengths))
            self._rejects.append(sorted(batch.rejects, key=lambda reject: reject.line))
            self._packer.add(batch.records, lengths, side="" if batch.held_out else None)
            return batch.origin.failure if batch.origin else None
        mixed = self._mixer.feed(batch)
        self._count_all(mixed.batches)
        for begun in mixed.begun:
            self._check(begun)
        self._rejects.append(mixed.rejects)
        for source in mixed.ended:
            self._account.require_some_packed(source)
        for side, sequences in mixed.runs:
            self._packer.add(sequences, side=side)
        return mixed.failure

    def _count_all(self, batches: list[Batch[Sequence]]) -> None:
        for batch in batches:
            self._count(batch, sum(lengths_in(batch)))

    def _catch_up(self) -> None:
        """Counts and positions must be exact before they are read."""
        if self._mixer and self._failure is None:
            self._count_all(self._mixer.unreported())

    def _check(self, batch: Batch[Sequence]) -> None:
        self._account.refuse_rendered(batch)
        if batch.lines:
            self._fit_layout(batch)

    def _count(self, batch: Batch[Sequence], tokens: int) -> None:
        self._check(batch)
        self._account.count_batch(batch, tokens)
        for part in (batch.parts if isinstance(batch, Joined) else [batch]) if self._run.resumable else ():
            if part.progress is not None:
                self._positions.moved[part.progress.index] = part.progress.after
                if part.progress.after.line:  # Records that are dropped, or another shard's, await a commit too.
                    self._packer.start_clock()

    def _fit_layout(self, batch: Batch[Sequence]) -> None:
        """The sequences of a batch are all pairs or none, and all have weights or none."""
        first, layout = batch.records[0], self._packer.layout
        is_pair, is_weighted = first.margin is not None, first.weights is not None
        if not self.stats.records_packed:
            extended = with_extras(layout, self._run.settings, pairs=is_pair, weighted=is_weighted)
            self._packer.settle_layout(batch, self._masked, extended)
        elif is_pair != layout.pairs or is_weighted != layout.weighted:
            cause = "pairs and other records cannot share an output; pack them apart"
            if is_pair == layout.pairs:
                cause = "only some records have weights; start anew with --loss-weights data, which gives the others 1"
            raise DataError(cause, batch.file, batch.lines[0], batch.unit)

    def finish(self) -> Iterator["Bins"]:
        """The bins that are still open."""
        self._account.require_some_packed()
        self._account.require_some_trained()
        if self._mixer:
            self._mixer.finish()
        with self._lock:
            self._packer.flush()
            self._account.settle()
        return self._packer.gathered(sources=self._wants_sources)

    def close(self) -> None:
        with self._lock, closing(self._rejects):
            self._catch_up()

    def counts(self) -> Stats:
        """The `stats`, which for a mix of many sources may otherwise be behind its bins."""
        with self._lock:
            self._catch_up()
            return self.stats

    def snapshot(self) -> tuple[RunState, list[int]]:
        """All that has been read and not yet delivered, and the indices of its inputs. Later batches leave it alone."""
        with self._lock:
            if self._failure is not None:
                raise self._failure
            self._catch_up()
            fields: dict[str, Any] = {
                name: value for part in self._parts if part for name, value in part.state().items()
            }
            indices = sorted(self._positions.moved)
        buffers = Buffers(**{name: fields.pop(name) for name in Buffers.__struct_fields__})
        return RunState(ledger=self._ledger(**fields), buffers=buffers), indices

    def ledger(self) -> Ledger:
        """What the run is, without its inputs."""
        with self._lock:
            return self._ledger(**self._account.state(), layout=self._packer.layout, inputs=[])

    def _ledger(self, **fields: Any) -> Ledger:
        return Ledger(**self._run.plan.recorded, tokenizer=self._run.tokenizer.facts, **fields)

    def moved(self) -> dict[int, InputPosition]:
        with self._lock:
            self._catch_up()
            return dict(self._positions.moved)

    def committed(self, positions: Iterable[tuple[int, InputPosition]]) -> None:
        """These need be in no later snapshot, unless they move again."""
        with self._lock:
            for index, position in positions:
                if self._positions.moved.get(index) == position:
                    del self._positions.moved[index]

    def delivered(self, bins: int) -> None:
        self._packer.delivered(bins)
