"""The online bin manager: synchronous, deterministic and free of I/O. It sees lengths alone."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, Final

from stream.errors import DataError, SettingsError
from stream.packing.open_bins import BinRow, Entry, OpenBin, SizeIndex
from stream.settings import DEFAULT_OPEN_BINS, Strategy, choices

# A bin is closed once this many times `open_bins` others have been emitted since it was opened.
PATIENCE: Final = 16
# These bound the work of topping off one bin.
_MOST_STEPS: Final = 4
_MOST_OFFERS: Final = 16


class BinManager:
    """Places items in bins of `pack_size` as they arrive, and hands back each bin as soon as it is complete.

    A bin is a list of items in input order. With `open_bins` above 0, an item is handed back before
    34 * open_bins + 2 further bins are.
    """

    def __init__(
        self,
        pack_size: int,
        *,
        strategy: str = "top-off",
        open_bins: int = DEFAULT_OPEN_BINS,
        max_sequences: int | None = None,
        align: int = 1,
    ) -> None:
        if strategy not in choices(Strategy):
            raise SettingsError(f"strategy {strategy!r} is not one of {', '.join(choices(Strategy))}")
        if not 1 <= align <= pack_size or open_bins < 0 or (max_sequences is not None and max_sequences < 1):
            raise SettingsError("expected 1 <= align <= pack_size, open_bins >= 0 and max_sequences >= 1")
        self._align = align
        # Sizes and room are counted in units of `align`.
        self._capacity = pack_size // align
        self._most_entries = max_sequences or 0
        self._most_bins = 1 if strategy == "sequential" else open_bins
        self._patience = 0 if strategy == "sequential" else PATIENCE * open_bins
        self._row = BinRow()
        self._index = SizeIndex(self._capacity) if strategy == "top-off" else None
        self._emitted = 0
        self._complete: list[list[Any]] = []
        self.added = 0

    def add(self, length: int, item: object = None) -> list[list[Any]]:
        """Place one item, by default its index in the input. Returns the bins that this completes."""
        self._place(length, self.added if item is None else item)
        return self._drain()

    def extend(self, lengths: list[int], items: list[Any]) -> list[list[Any]]:
        """Place `items[i]` of length `lengths[i]`, in order. Returns the bins that this completes."""
        for place in range(len(lengths)):
            self._place(lengths[place], items[place])
        return self._drain()

    def finish(self) -> list[list[Any]]:
        """Hand back all that is still open. More items may follow."""
        if self._index is not None:
            self._repack()
        while self._row.count:
            self._close(self._row.oldest())
        return self._drain()

    def state_dict(self) -> dict[str, Any]:
        """The open bins with their items, in plain lists."""
        bins = [
            [bin.born, [[entry.item, entry.size, entry.serial, entry.born] for entry in bin.entries]]
            for bin in self._row.bins()
        ]
        return {"added": self.added, "emitted": self._emitted, "bins": bins}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from the state of a manager with the same settings."""
        self.added, self._emitted = state["added"], state["emitted"]
        self._row = BinRow()
        for born, saved in state["bins"]:
            bin = OpenBin(self._capacity, born)
            for item, size, serial, entry_born in saved:
                bin.put(Entry(item, size, serial, entry_born))
            self._row.append(bin)
        if self._index is not None:
            self._index = SizeIndex(self._capacity)
            for entry in sorted(self._entries(), key=lambda entry: entry.serial):
                self._index.add(entry)

    def _entries(self) -> list[Entry]:
        return [entry for bin in self._row.bins() for entry in bin.entries]

    def _drain(self) -> list[list[Any]]:
        complete = self._complete
        self._complete = []
        return complete

    def _place(self, length: int, item: object) -> None:
        size = length if self._align == 1 else (length + self._align - 1) // self._align
        if length < 0 or size > self._capacity:
            raise DataError(f"item {self.added} has length {length}; a bin holds 0 to {self._capacity * self._align}")
        row = self._row
        bin = row.first_with(size)
        # A sequential run has one open bin, which must go first. Otherwise an item that fills a bin needs no slot.
        alone = size == self._capacity or self._most_entries == 1
        if bin is None and self._most_bins and row.count == self._most_bins and not (alone and self._patience):
            self._close(row.oldest())
            if self._index is not None:
                bin = row.first_with(size)
        entry = Entry(item, size, self.added, self._emitted)
        self.added += 1
        if self._index is not None:
            self._index.add(entry)
        if bin is None:
            bin = OpenBin(self._capacity, self._emitted)
            bin.put(entry)
            if alone:
                self._emit(bin)
            else:
                row.append(bin)
        else:
            bin.put(entry)
            if bin.room == 0 or len(bin.entries) == self._most_entries:
                row.remove(bin)
                self._emit(bin)
            else:
                row.refresh(bin)
        while self._patience and row.count and self._emitted - row.oldest().born >= self._patience:
            self._close(row.oldest())

    def _close(self, bin: OpenBin) -> None:
        self._row.remove(bin)
        if self._index is not None:
            for _ in range(_MOST_STEPS):
                if bin.room == 0 or not self._top_off(bin, self._index):
                    break
        self._emit(bin)

    def _top_off(self, bin: OpenBin, index: SizeIndex) -> bool:
        """Narrow the bin's gap by the best move found: take another bin's item, or trade a smaller one for it.

        The other bin only gains room, so gaps pool there until a new item fits.
        """
        gap = bin.room
        # An old item stays where it is. Otherwise trades could pass it from bin to bin for ever.
        born_after = self._emitted - self._patience if self._patience else -1
        wanted = None if len(bin.entries) == self._most_entries else index.largest(1, gap, bin, -1)
        gain = 0 if wanted is None else wanted.size
        given: Entry | None = None
        place = len(bin.entries)
        last = max(0, place - _MOST_OFFERS)
        while gain < gap and place > last:
            place -= 1
            own = bin.entries[place]
            if own.born > born_after:
                found = index.largest(own.size + gain + 1, own.size + gap, bin, -1)
                if found is not None:
                    wanted, given, gain = found, own, found.size - own.size
        if wanted is None:
            return False
        other = wanted.bin
        assert other is not None
        other.take(wanted)
        if given is not None:
            bin.take(given)
            other.put(given)
        bin.put(wanted)
        if other.entries:
            self._row.refresh(other)
        else:
            self._row.remove(other)
        return True

    def _repack(self) -> None:
        """Place what is open anew, largest first, unless that takes more bins."""
        before = self._row.bins()
        row = BinRow()
        bins: list[OpenBin] = []
        for entry in sorted(self._entries(), key=lambda entry: (-entry.size, entry.serial)):
            bin = row.first_with(entry.size)
            if bin is None:
                bin = OpenBin(self._capacity, self._emitted)
                row.append(bin)
                bins.append(bin)
            bin.entries.append(entry)
            bin.room -= entry.size
            if len(bin.entries) == self._most_entries:
                row.remove(bin)
            else:
                row.refresh(bin)
        if len(bins) >= len(before):
            return
        self._row = BinRow()
        for bin in bins:
            bin.entries.sort(key=lambda entry: entry.serial)
            for entry in bin.entries:
                entry.bin = bin
            self._row.append(bin)

    def _emit(self, bin: OpenBin) -> None:
        index = self._index
        items = []
        for entry in bin.entries:
            items.append(entry.item)
            entry.bin = None
            if index is not None:
                index.remove(entry)
        self._complete.append(items)
        self._emitted += 1


def pack_lengths(
    lengths: Iterable[int],
    pack_size: int,
    *,
    strategy: str = "top-off",
    open_bins: int = DEFAULT_OPEN_BINS,
    max_sequences: int | None = None,
    align: int = 1,
) -> Iterator[list[int]]:
    """Lazily yield bins of indices into `lengths`."""
    manager = BinManager(pack_size, strategy=strategy, open_bins=open_bins, max_sequences=max_sequences, align=align)
    return _bins_of(lengths, manager)


def _bins_of(lengths: Iterable[Any], manager: BinManager) -> Iterator[list[int]]:
    for length in lengths:
        manager._place(length if type(length) is int else operator.index(length), manager.added)
        if manager._complete:
            yield from manager._drain()
    yield from manager.finish()
