"""Turns sequences into complete bins, for the training split and for any validation split."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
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


class PackerState(msgspec.Struct):
    """The sequences that have been read and not yet handed over."""

    open: OpenBins
    shuffle: ShuffleState | None = None
    ready: list[FullBin] = []
    # The open bins of the validation split, and the places in `ready` of its complete ones.
    held_out: OpenBins | None = None
    ready_held_out: list[int] = []


class Packer:
    """`count` is shown the bins as they are completed. One that `keeps_bins` holds each until it is `delivered`."""

    def __init__(
        self,
        settings: Settings,
        layout: RowLayout,
        saved: PackerState | None,
        count: Callable[[list[FullBin], RowLayout, bool], None],
        *,
        keeps_bins: bool,
    ) -> None:
        self._settings = settings
        self._layout = layout
        self._count = count
        self._keeps_bins = keeps_bins
        self._train = Binner(settings, layout, *((saved.open, saved.shuffle) if saved else ()))
        self._validation: Binner | None = None
        if settings.validation or (saved and saved.held_out):
            self._open_validation(saved.held_out if saved else None)
        ready, held_out = (saved.ready, set(saved.ready_held_out)) if saved else ([], set())
        self._undelivered = deque((place in held_out, full) for place, full in enumerate(ready))
        self._ungathered = list(self._undelivered)

    def _open_validation(self, saved: OpenBins | None = None) -> Binner:
        self._validation = Binner(replace(self._settings, shuffle=0), self._layout, saved)
        return self._validation

    @property
    def layout(self) -> RowLayout:
        return self._layout

    def state(self) -> dict[str, Any]:
        ready, (open_bins, shuffle) = list(self._undelivered), self._train.state()
        return {
            "layout": self._layout,
            "open": open_bins,
            "shuffle": shuffle,
            "ready": [full for _, full in ready],
            "held_out": self._validation.state()[0] if self._validation else None,
            "ready_held_out": [place for place, (held_out, _) in enumerate(ready) if held_out],
        }

    def settle_layout(self, first: Batch[Sequence], masked: bool | None) -> None:
        """The first batch with a sequence shows what only the tokenizer and the data can. `masked` is the plan's."""
        vocabulary, pad_id = first.vocabulary, self._settings.pad_id
        if pad_id is None:
            pad_id = (vocabulary and vocabulary.eos_id) or 0
        elif vocabulary and pad_id >= vocabulary.size:
            raise SettingsError(f"--pad-id {pad_id} is outside the vocabulary of {vocabulary.size}")
        masked = first.masked if masked is None else masked
        if masked is None:  # Fine-tuning data may begin with a record that is all text.
            has_answers = first.shape in FINE_TUNING and self._settings.train_on != "all"
            masked = has_answers or first.records[0].mask is not None
        masked = masked or self._layout.pads or self._settings.labels
        size = vocabulary.size if vocabulary else None
        self._layout = msgspec.structs.replace(self._layout, pad_id=pad_id, masked=masked, vocab_size=size)

    def add(self, sequences: list[Sequence], lengths: list[int] | None = None, *, held_out: bool = False) -> None:
        # A packed input may bring a validation split that no option has asked for.
        binner = (self._validation or self._open_validation()) if held_out else self._train
        self._complete(binner.add(sequences, lengths), held_out)

    def start_clock(self) -> None:
        """Something waits for a commit, though it may be in no bin."""
        self._train.start_clock()

    @property
    def is_overdue(self) -> bool:
        return self._train.is_overdue or bool(self._validation and self._validation.is_overdue)

    def flush(self) -> None:
        # The validation split goes first, so that it needs no part of its own after the last of the other.
        if self._validation:
            self._complete(self._validation.flush(), held_out=True)
        self._complete(self._train.flush(), held_out=False)

    @property
    def has_bins(self) -> bool:
        return bool(self._ungathered)

    def gathered(self, *, sources: bool, flushed: bool = False) -> Iterator["Bins"]:
        """The bins that were completed since the last call. There is always one `Bins`, if only an empty one.

        They come a few at a time, since padding can make them far larger than their sequences.
        """
        from stream.model.bins import gather

        marked, self._ungathered, step = self._ungathered, [], self._layout.run_bins
        runs: list[tuple[bool, list[FullBin]]] = []
        for held_out, run in groupby(marked, itemgetter(0)):
            full = [each for _, each in run]
            runs += [(held_out, full[start : start + step]) for start in range(0, len(full), step)]
        for number, (held_out, full) in enumerate(runs or [(False, [])], 1):
            bins = gather(full, self._layout, sources=sources)
            yield replace(bins, flushed=flushed and number >= len(runs), held_out=held_out)

    def delivered(self, bins: int) -> None:
        """The next so many are now another's to keep. Any thread may say so."""
        for _ in range(bins):
            self._undelivered.popleft()

    def _complete(self, bins: list[FullBin], held_out: bool) -> None:
        self._count(bins, self._layout, held_out)
        marked = [(held_out, full) for full in bins]
        self._ungathered += marked
        if self._keeps_bins:
            self._undelivered += marked
