"""The bins that are still being filled, and the index that finds their items by size."""

from typing import Final

from stream.packing.tree import VACANT, RoomTree

_MOST_SIZE_CLASSES: Final = 1 << 18
# A search gives up after this many items that it may not take.
_MOST_SKIPS: Final = 8


class Entry:
    """An item in an open bin. `serial` is its place in the input, and `born` the bins emitted before it came."""

    def __init__(self, item: object, size: int, serial: int, born: int) -> None:
        self.item = item
        self.size = size
        self.serial = serial
        self.born = born
        self.bin: OpenBin | None = None
        self.older: Entry | None = None
        self.newer: Entry | None = None


class OpenBin:
    """`entries` are in input order. `born` is the number of bins emitted before this one was opened."""

    def __init__(self, room: int, born: int) -> None:
        self.room = room
        self.born = born
        self.slot = 0
        self.entries: list[Entry] = []

    def put(self, entry: Entry) -> None:
        entries = self.entries
        place = len(entries)
        entries.append(entry)
        while place and entries[place - 1].serial > entry.serial:
            entries[place] = entries[place - 1]
            place -= 1
            entries[place] = entry
        self.room -= entry.size
        entry.bin = self

    def take(self, entry: Entry) -> None:
        place = len(self.entries) - 1
        while self.entries[place] is not entry:
            place -= 1
        self.entries.pop(place)
        self.room += entry.size


class BinRow:
    """The open bins, oldest first, under a segment tree of their room."""

    def __init__(self) -> None:
        self.count = 0
        self._slots: list[OpenBin | None] = []
        self._first = 0
        self._tree = RoomTree([], 2)

    def bins(self) -> list[OpenBin]:
        return [bin for bin in self._slots if bin is not None]

    def oldest(self) -> OpenBin:
        while True:
            bin = self._slots[self._first]
            if bin is not None:
                return bin
            self._first += 1

    def first_with(self, room: int) -> OpenBin | None:
        slot = self._tree.leftmost(room)
        return None if slot < 0 else self._slots[slot]

    def append(self, bin: OpenBin) -> None:
        if len(self._slots) == self._tree.capacity:
            self._compact()
        bin.slot = len(self._slots)
        self._slots.append(bin)
        self.count += 1
        self.refresh(bin)

    def refresh(self, bin: OpenBin) -> None:
        self._tree.update(bin.slot, bin.room)

    def remove(self, bin: OpenBin) -> None:
        self._tree.update(bin.slot, VACANT)
        self._slots[bin.slot] = None
        self.count -= 1

    def _compact(self) -> None:
        """Slots are never reused, so that leftmost means oldest. Half of the new tree is spare: O(1) amortized."""
        bins = self.bins()
        self._slots = []
        for bin in bins:
            bin.slot = len(self._slots)
            self._slots.append(bin)
        self._first = 0
        self._tree = RoomTree([bin.room for bin in bins], max(2 * len(bins), 16))


class SizeIndex:
    """Entries by size. Each size has a list linked in input order, so a restored index equals the one saved."""

    def __init__(self, largest: int) -> None:
        # Only where bins are vast do neighbouring sizes share a list.
        self._shift = 0
        while largest >> self._shift > _MOST_SIZE_CLASSES:
            self._shift += 1
        classes = (largest >> self._shift) + 1
        self._newest: list[Entry | None] = [None] * classes
        self._present = bytearray(classes)

    def add(self, entry: Entry) -> None:
        key = entry.size >> self._shift
        older = self._newest[key]
        if older is None:
            self._present[key] = 1
        else:
            older.newer = entry
        entry.older = older
        self._newest[key] = entry

    def remove(self, entry: Entry) -> None:
        older, newer = entry.older, entry.newer
        if older is not None:
            older.newer = newer
        if newer is not None:
            newer.older = older
        else:
            key = entry.size >> self._shift
            self._newest[key] = older
            if older is None:
                self._present[key] = 0
        entry.older = entry.newer = None

    def largest(self, least: int, most: int, outside: OpenBin, born_after: int) -> Entry | None:
        """The largest entry of a size from `least` to `most` that is young enough and in another bin."""
        low, key = least >> self._shift, most >> self._shift
        skips = 0
        while key >= low:
            entry = self._newest[key]
            if entry is None:
                key = self._present.rfind(1, low, key)
                continue
            while entry is not None and entry.born > born_after:
                if entry.bin is not outside and least <= entry.size <= most:
                    return entry
                entry = entry.older
                skips += 1
                if skips > _MOST_SKIPS:
                    return None
            key -= 1
        return None
