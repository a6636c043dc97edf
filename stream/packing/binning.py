"""Puts a run's sequences into bins, through the shuffle buffer if there is one."""

import time

import msgspec

from stream.model.layout import RowLayout
from stream.model.records import ID_BYTES, Sequence
from stream.packing.manager import BinManager
from stream.packing.shuffle import ShuffleBuffer, ShuffleState
from stream.settings import Settings

# The sequences of one complete bin.
Group = list[Sequence]


class OpenBins(msgspec.Struct):
    """The typed form of `BinManager.state_dict()`."""

    added: int
    emitted: int
    bins: list[tuple[int, list[tuple[Sequence, int, int, int]]]]


class Binner:
    """Starts empty, or from the two parts of a `snapshot`."""

    def __init__(
        self, settings: Settings, layout: RowLayout, saved: OpenBins | None = None, shuffled: ShuffleState | None = None
    ) -> None:
        self._shift = layout.shift
        self._max_wait = settings.max_wait
        self._manager = BinManager(
            layout.pack_size,
            strategy=settings.strategy,
            open_bins=settings.open_bins,
            max_sequences=1 if layout.whole_records else settings.max_sequences,
            align=settings.align,
        )
        seed = f"{settings.seed}/{settings.share[0]}"
        self._shuffle = ShuffleBuffer(settings.shuffle, seed, shuffled) if settings.shuffle else None
        self._waiting_since = None if saved is None else time.monotonic()
        if saved is not None:
            self._manager.load_state_dict(msgspec.structs.asdict(saved))

    def snapshot(self) -> tuple[OpenBins, ShuffleState | None]:
        state = self._manager.state_dict()
        shuffled = self._shuffle.state() if self._shuffle else None
        return OpenBins(state["added"], state["emitted"], state["bins"]), shuffled

    def add(self, sequences: list[Sequence], slots: list[int] | None = None) -> list[Group]:
        """Gives the bins that `sequences` complete. `slots` is the room that each takes, if it is at hand."""
        if sequences:
            self.start_clock()
        if self._shuffle:
            return self._place(self._shuffle.exchange(sequences))
        return self._place(sequences) if slots is None else self._manager.extend(slots, sequences)

    def start_clock(self) -> None:
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether `max_wait` has passed since the clock was first started after the last flush."""
        since, limit = self._waiting_since, self._max_wait
        return since is not None and limit is not None and time.monotonic() - since >= limit

    def flush(self) -> list[Group]:
        """Gives all that is held, in bins."""
        self._waiting_since = None
        return self._place(self._shuffle.drain() if self._shuffle else []) + self._manager.finish()

    def _place(self, sequences: list[Sequence]) -> list[Group]:
        shift = self._shift
        return self._manager.extend([len(each.ids) // ID_BYTES - shift for each in sequences], sequences)
