"""Puts a run's sequences into bins, through the shuffle buffer if there is one.

What is shuffled and placed is a group: a sequence, with any that follow it and are `tied` to it.
"""

import time
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from stream.errors import SettingsError
from stream.model.layout import RowLayout
from stream.model.records import ID_BYTES, Group, Sequence, groups_of, members_of
from stream.packing.manager import BinManager
from stream.packing.shuffle import ShuffleBuffer, ShuffleState
from stream.settings import Settings

# The sequences of one complete bin.
FullBin = list[Sequence]
# A sequence in an open bin, with the size, order and age of its group.
Entry = tuple[Sequence, int, int, int]


class OpenBins(msgspec.Struct):
    """`BinManager.state_dict()`, with an entry for each sequence."""

    added: int
    emitted: int
    bins: list[tuple[int, list[Entry]]]


class Binner:
    """Starts empty, or from the two parts of its `state`."""

    def __init__(
        self, settings: Settings, layout: RowLayout, saved: OpenBins | None = None, shuffled: ShuffleState | None = None
    ) -> None:
        self._layout = layout
        self._max_wait = settings.max_wait
        self._max_sequences = 1 if layout.whole_records else settings.max_sequences
        self._manager = BinManager(
            layout.pack_size,
            strategy=settings.strategy,
            open_bins=settings.open_bins,
            max_sequences=self._max_sequences,
            align=settings.align,
        )
        seed = f"{settings.seed}/{settings.share[0]}"
        self._shuffle = ShuffleBuffer(settings.shuffle, seed, shuffled) if settings.shuffle else None
        self._waiting_since = None if saved is None else time.monotonic()
        # Until it may hold a tuple, the manager's bins are lists of sequences as they are.
        self._may_hold_tuples = bool(shuffled and any(each.tied for each in shuffled.held))
        if saved is not None:
            bins = [(age, _regrouped(entries)) for age, entries in saved.bins]
            self._may_hold_tuples |= any(isinstance(entry[0], tuple) for _, entries in bins for entry in entries)
            self._manager.load_state_dict({"added": saved.added, "emitted": saved.emitted, "bins": bins})

    def state(self) -> tuple[OpenBins, ShuffleState | None]:
        state = self._manager.state_dict()
        bins = [
            (age, [(each, size, order, born) for group, size, order, born in entries for each in members_of([group])])
            for age, entries in state["bins"]
        ]
        return OpenBins(state["added"], state["emitted"], bins), self._shuffle.state() if self._shuffle else None

    def add(self, sequences: list[Sequence], lengths: list[int] | None = None) -> list[FullBin]:
        """Gives the bins that `sequences` complete. `lengths` are theirs, if they are at hand."""
        if sequences:
            self.start_clock()
        groups = groups_of(sequences)
        self._may_hold_tuples |= len(groups) < len(sequences)
        if len(groups) < len(sequences) and self._max_sequences:
            raise SettingsError("some sequences must share a bin, so give --pack-size and no --max-sequences")
        if self._shuffle:
            return self._place(self._shuffle.exchange(groups))
        return self._place(groups, lengths if len(groups) == len(sequences) and not self._layout.shift else None)

    def start_clock(self) -> None:
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether `max_wait` has passed since the clock was first started after the last flush."""
        since, limit = self._waiting_since, self._max_wait
        return since is not None and limit is not None and time.monotonic() - since >= limit

    def flush(self) -> list[FullBin]:
        """Gives all that is held, in bins."""
        self._waiting_since = None
        return self._place(self._shuffle.drain() if self._shuffle else []) + self._flat(self._manager.finish())

    def _place(self, groups: list[Group], slots: list[int] | None = None) -> list[FullBin]:
        if slots is None:
            shift, slots_of = self._layout.shift, self._layout.slots_of
            slots = [
                slots_of(map(len, group)) if isinstance(group, tuple) else len(group.ids) // ID_BYTES - shift
                for group in groups
            ]
        return self._flat(self._manager.extend(slots, groups))

    def _flat(self, bins: list[list[Any]]) -> list[FullBin]:
        return list(map(members_of, bins)) if self._may_hold_tuples else bins


def _regrouped(entries: list[Entry]) -> list[tuple[Group, int, int, int]]:
    groups = ((tuple(entry[0] for entry in own), key) for key, own in groupby(entries, itemgetter(1, 2, 3)))
    return [(own if len(own) > 1 else own[0], size, order, born) for own, (size, order, born) in groups]
