"""Any bin of an output, by its number."""

import operator
from bisect import bisect_right
from itertools import accumulate
from typing import SupportsIndex

from stream.dataset.reader import BinReader, read_single
from stream.model.bins import Bin
from stream.settings import PathLike


class BinDataset:
    """`len(data)` and `data[i]` over one split of a folder, or over one file."""

    def __init__(self, location: PathLike, *, split: str = "train", allow_unfinished: bool = False) -> None:
        self._reader = BinReader(location, split=split, allow_unfinished=allow_unfinished)
        self._starts = [0, *accumulate(self._reader._part_sizes())]
        self._held: tuple[int, list[Bin]] = (-1, [])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: SupportsIndex) -> Bin:
        if not -len(self) <= (place := operator.index(index)) < len(self):
            raise IndexError(f"there is no bin {place} among {len(self)}")
        place %= len(self)
        part, held, reader = bisect_right(self._starts, place) - 1, self._held, self._reader
        if held[0] != part:
            bins = reader._folder.read(*reader._parts[part]) if reader._folder else read_single(reader._location)
            held = self._held = (part, list(bins))
        return held[1][place - self._starts[part]]
