"""Turns sequences into complete bins, for the training split and for any validation split."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import msgspec

from stream.errors import SettingsError
from stream.model.batches import Batch
from stream.model.layout import RowLayout
from stream.model.records import Sequence
from stream.packing.binning import Binner, FullBin, OpenBins
from stream.packing.shuffle import ShuffleState
from stream.parsing.shapes import FINE_TUNING
from stream.settings import Settings

if TYPE_CHECKING:
    from stream.model.bins import Bins

_FEWEST_OPEN_BINS = 8


class PackerState(msgspec.Struct):
    """The sequences that have been read and not yet handed over."""

    open: OpenBins
    shuffle: ShuffleState | None = None
    ready: list[FullBin] = []
    # The open bins of the validation split, and the places in `ready` of its complete ones.
    held_out: OpenBins | None = None
    ready_held_out: list[int] = []
    # In a recipe each source has validation bins of its own: the open ones, and whose each complete one is.
    held_out_by_source: dict[str, OpenBins] = {}
    ready_sources: list[str] = []


class Packer:
    """`count` is shown the bins as they are completed. One that `keeps_bins` holds each until it is `delivered`.

    A bin's side is None for the training split. For the validation split it is its source's name, of so many `sources`.
    """

    def __init__(
        self,
        settings: Settings,
        layout: RowLayout,
        saved: PackerState | None,
        count: Callable[[list[FullBin], RowLayout, bool], None],
        *,
        keeps_bins: bool,
        sources: int = 1,
    ) -> None:
        self._settings = settings
        self._layout = layout
        self._count = count
        self._keeps_bins = keeps_bins
        self._train = Binner(settings, layout, *((saved.open, saved.shuffle) if saved else ()))
        open_bins = min(settings.open_bins, max(settings.open_bins // sources, _FEWEST_OPEN_BINS))
        self._validation_settings = replace(settings, shuffle=0, open_bins=open_bins)
        saved = saved or PackerState(OpenBins(0, 0, []))
        self._validation = {
            side: Binner(self._validation_settings, layout, each) for side, each in saved.held_out_by_source.items()
        }
        if saved.held_out:
            self._validation[""] = Binner(replace(settings, shuffle=0), layout, saved.held_out)
        sides = dict(zip_longest(saved.ready_held_out, saved.ready_sources, fillvalue=""))
        self._undelivered = deque((sides.get(place), full) for place, full in enumerate(saved.ready))
        self._ungathered = list(self._undelivered)

    @property
    def layout(self) -> RowLayout:
        return self._layout

    def state(self) -> dict[str, Any]:
        ready, (open_bins, shuffle) = list(self._undelivered), self._train.state()
        held_out = {side: self._validation[side].state()[0] for side in sorted(self._validation)}
        return {
            "layout": self._layout,
            "open": open_bins,
            "shuffle": shuffle,
            "ready": [full for _, full in ready],
            "held_out": held_out.pop("", None),
            "held_out_by_source": held_out,
            "ready_held_out": [place for place, (side, _) in enumerate(ready) if side is not None],
            "ready_sources": [side for side, _ in ready if side is not None],
        }

    def settle_layout(self, first: Batch[Sequence], masked: bool | None, extended: RowLayout) -> None:
        """The first batch with a sequence shows what only the tokenizer and the data can. `masked` is the plan's.

        `extended` is the layout with any pairs or weights that the batch has.
        """
        vocabulary, pad_id = first.vocabulary, self._settings.pad_id
        if pad_id is None:
            pad_id = (vocabulary and vocabulary.eos_id) or 0
        elif vocabulary and pad_id >= vocabulary.size:
            raise SettingsError(f"--pad-id {pad_id} is outside the vocabulary of {vocabulary.size}")
        masked = first.masked if masked is None else masked
        if masked is None:  # Fine-tuning data may begin with a record that is all text.
            has_answers = first.shape in FINE_TUNING and self._settings.train_on != "all"
            masked = has_answers or first.records[0].mask is not None
        self._layout = extended
        masked = masked or self._layout.pads or self._settings.labels or self._layout.pairs or self._layout.weighted
        size = vocabulary.size if vocabulary else None
        self._layout = msgspec.structs.replace(self._layout, pad_id=pad_id, masked=masked, vocab_size=size)

    def add(self, sequences: list[Sequence], lengths: list[int] | None = None, *, side: str | None = None) -> None:
        if side and "" in self._validation:  # A run that began with the sources together goes on so.
            side = ""
        if side is not None and side not in self._validation:
            self._validation[side] = Binner(self._validation_settings, self._layout)
        binner = self._train if side is None else self._validation[side]
        self._complete(binner.add(sequences, lengths), side)

    def start_clock(self) -> None:
        """Something waits for a commit, though it may be in no bin."""
        self._train.start_clock()

    @property
    def is_overdue(self) -> bool:
        return self._train.is_overdue or any(each.is_overdue for each in self._validation.values())

    def flush(self) -> None:
        # The validation split goes first, so that it needs no part of its own after the last of the other.
        for side in sorted(self._validation):
            self._complete(self._validation[side].flush(), side)
        self._complete(self._train.flush(), None)

    @property
    def has_bins(self) -> bool:
        return bool(self._ungathered)

    def gathered(self, *, sources: bool, flushed: bool = False) -> Iterator["Bins"]:
        """The bins that were completed since the last call. There is always one `Bins`, if only an empty one.

        They come a few at a time, since padding can make them far larger than their sequences.
        """
        from stream.model.bins import gather

        marked, self._ungathered, step = self._ungathered, [], self._layout.run_bins
        runs: list[tuple[str | None, list[FullBin]]] = []
        for side, run in groupby(marked, itemgetter(0)):
            full = [each for _, each in run]
            runs += [(side, full[start : start + step]) for start in range(0, len(full), step)]
        for number, (side, full) in enumerate(runs or [(None, [])], 1):
            bins = gather(full, self._layout, sources=sources)
            is_last = flushed and number >= len(runs)
            yield replace(bins, flushed=is_last, held_out=side is not None, held_out_of=side or "")

    def delivered(self, bins: int) -> None:
        """The next so many are now another's to keep. Any thread may say so."""
        for _ in range(bins):
            self._undelivered.popleft()

    def _complete(self, bins: list[FullBin], side: str | None) -> None:
        self._count(bins, self._layout, side is not None)
        marked = [(side, full) for full in bins]
        self._ungathered += marked
        if self._keeps_bins:
            self._undelivered += marked
