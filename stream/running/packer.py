"""The state of the pack stage. Every batch passes here, so this is where a run's position is taken."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from stream.errors import SettingsError
from stream.formats import layout_for
from stream.model.batches import Batch
from stream.model.layout import RowLayout
from stream.model.positions import InputPosition
from stream.model.records import Sequence
from stream.model.stats import Stats
from stream.packing.accounting import Account
from stream.packing.binning import Binner, Group
from stream.settings import Settings
from stream.stored.state import Buffers
from stream.writing.rejects import RejectsFile

if TYPE_CHECKING:
    from stream.model.bins import Bins


class Packer:
    """Joins the account, the binner and the list of rejects. Any thread may take a `snapshot` between two batches.

    Given `starts`, it keeps what a snapshot needs: the inputs' positions, and each bin until it is `delivered`.
    It goes on from the `layout` and `buffers` of an earlier run, if there was one.
    """

    def __init__(
        self,
        settings: Settings,
        stats: Stats,
        starts: list[InputPosition] | None = None,
        layout: RowLayout | None = None,
        buffers: Buffers | None = None,
        *,
        sources: bool,
    ) -> None:
        self._settings = settings
        self._sources = sources
        self._layout = layout or layout_for(settings)
        self._binner = Binner(settings, self._layout, *((buffers.open, buffers.shuffle) if buffers else ()))
        self._rejects = RejectsFile(settings.rejects, buffers.rejects_bytes if buffers else 0)
        self._positions = None if starts is None else dict(enumerate(starts))
        self._undelivered = deque(buffers.ready if buffers else ())
        self._ungathered = list(self._undelivered)
        self._inputs: list[str] = []
        self._input_set = {""}
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self.account = Account(settings, stats)
        # A batch has come, so the tokenizer has loaded and is the one that any saved state was made with.
        self.has_begun = False

    def feed(self, batch: Batch[Sequence]) -> Iterator["Bins"]:
        """The bins that `batch` completes. There is always one `Bins`, if only an empty one."""
        with self._lock:
            try:
                self._take(batch)
                if flushed := self._binner.is_overdue:
                    self._complete(self._binner.flush())
            except BaseException as error:  # Half a batch may have been taken, and no snapshot must show that.
                self._failure = error
                raise
            self.has_begun = True
        return self._gathered(flushed)

    def finish(self) -> Iterator["Bins"]:
        self.account.require_some_packed()
        with self._lock:
            self._complete(self._binner.flush())
        return self._gathered(flushed=False)

    def delivered(self, bins: int) -> None:
        for _ in range(bins):
            self._undelivered.popleft()

    def standing(self) -> tuple[RowLayout, Stats]:
        with self._lock:
            return self._layout, self.account.snapshot()

    def positions(self) -> dict[int, InputPosition]:
        with self._lock:
            return dict(self._positions or {})

    def forget(self, committed: list[InputPosition]) -> None:
        """The positions that are as `committed` need not be in a snapshot."""
        with self._lock:
            for index, position in enumerate(committed):
                if self._positions and self._positions.get(index) == position:
                    del self._positions[index]

    def snapshot(self, *, forget: bool = False) -> tuple[RowLayout, Stats, dict[int, InputPosition], Buffers]:
        """Later batches leave it alone, and the rejects that it counts are on disk.

        After one that is to `forget` them, the next has only the positions that have moved.
        """
        assert self._positions is not None
        with self._lock:
            if self._failure is not None:
                raise self._failure
            buffers = Buffers(*self._binner.snapshot(), list(self._undelivered), self._rejects.snapshot())
            positions, self._positions = self._positions, {} if forget else dict(self._positions)
            return self._layout, self.account.snapshot(), positions, buffers

    def close(self) -> None:
        with self._lock:
            self._rejects.close()

    def _take(self, batch: Batch[Sequence]) -> None:
        lengths = batch.columns.lengths
        sequences, rejects = batch.records, sorted(batch.rejects, key=lambda reject: reject.line)
        if batch.file not in self._input_set:
            self._input_set.add(batch.file)
            self._inputs.append(batch.file)
        if sequences and not self.account.stats.records_packed:
            self._settle_layout(batch)
        self._rejects.append(rejects)
        self.account.count_batch(batch, int(lengths.sum()), rejects)
        self._complete(self._binner.add(sequences, (lengths - self._layout.shift).tolist()))
        if self._positions is not None and batch.progress is not None:
            self._positions[batch.progress.index] = batch.progress.after

    def _settle_layout(self, batch: Batch[Sequence]) -> None:
        vocabulary, pad_id = batch.vocabulary, self._settings.pad_id
        if pad_id is None:
            pad_id = (vocabulary and vocabulary.eos_id) or 0
        elif vocabulary and pad_id >= vocabulary.size:
            raise SettingsError(f"--pad-id {pad_id} is outside the vocabulary of {vocabulary.size}")
        masked = self._layout.pads or (batch.records[0].mask is not None if batch.masked is None else batch.masked)
        size = vocabulary.size if vocabulary else None
        self._layout = msgspec.structs.replace(self._layout, pad_id=pad_id, masked=masked, vocab_size=size)

    def _complete(self, bins: list[Group]) -> None:
        self.account.count_bins(bins, self._layout)
        self._ungathered += bins
        if self._positions is not None:
            self._undelivered += bins

    def _gathered(self, flushed: bool) -> Iterator["Bins"]:
        """A few at a time, since padding can make them far larger than their sequences."""
        from stream.model.bins import gather

        groups, self._ungathered, step = self._ungathered, [], self._layout.run_bins
        for start in range(0, max(len(groups), 1), step):
            bins = gather(groups[start : start + step], self._layout, sources=self._sources)
            yield replace(bins, flushed=flushed and start + step >= len(groups), inputs=self._inputs)
