"""How sequences take up room in a bin, and what a writer must know before the first row."""

from collections.abc import Iterable

import msgspec


class RowLayout(msgspec.Struct, frozen=True):
    """What all the rows of an output have in common."""

    pack_size: int
    align: int = 1
    pad: bool = False
    # 1 for trainers that shift each sequence themselves, so that n tokens take n - 1 slots.
    shift: int = 0
    sources: bool = False
    pad_id: int = 0
    # Every row has a mask, so that all rows have the same columns.
    masked: bool = False
    vocab_size: int | None = None
    # Each record is a bin of its own, and `pack_size` is only the most that the format can hold.
    whole_records: bool = False
    # Each source has the fields of `--keep`.
    keeps: bool = False
    # Sequences come two by two, a chosen one and then its rejected one, and each pair has a margin.
    pairs: bool = False
    # Every row has a weight for each token.
    weighted: bool = False

    @property
    def pads(self) -> bool:
        return self.pad or self.align > 1

    @property
    def longest(self) -> int:
        """The most tokens that one sequence can have."""
        return self.pack_size // self.align * self.align + self.shift

    def slots_of(self, lengths: Iterable[int]) -> int:
        """The room that sequences of these lengths take side by side."""
        return sum(-(-(length - self.shift) // self.align) * self.align for length in lengths)

    @property
    def run_bins(self) -> int:
        """How many bins to gather at once: a bounded size however much is padding, and one that fits a cache."""
        return 256 if self.whole_records else max(1, (1 << 18) // self.pack_size)
