"""The bins of an output in order, or one rank's share of them."""

import logging
import random
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from stream.dataset.outputs import bin_files
from stream.errors import SettingsError
from stream.model.bins import Bin
from stream.settings import PathLike

log = logging.getLogger("stream")


class BinReader:
    """The bins of an output, or one rank's share of them. It can be iterated any number of times.

    Every rank gets `len(reader)` bins, and `left_over` bins go to none. With a `seed`, the parts and the bins within
    each are shuffled anew for each `epoch`, which holds one part in memory. One file counts as one part.
    """

    def __init__(
        self,
        location: PathLike,
        *,
        split: str = "train",
        rank: int = 0,
        world_size: int = 1,
        seed: int | None = None,
        epoch: int = 0,
        allow_unfinished: bool = False,
    ) -> None:
        if not 0 <= rank < world_size:
            raise SettingsError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}")
        if allow_unfinished and world_size > 1:
            raise SettingsError("ranks could see different parts of an unfinished folder, so world_size must be 1")
        self.epoch = epoch
        self._rank, self._world_size, self._seed = rank, world_size, seed
        self._files = bin_files(location, split, allow_unfinished=allow_unfinished)
        if world_size > 1 and self.left_over and rank == 0:
            log.warning(
                "%d bins are left over, so that each of %d ranks gets %d", self.left_over, world_size, len(self)
            )

    @cached_property
    def _sizes(self) -> list[int]:
        return [file.count() for file in self._files]

    def __len__(self) -> int:
        return sum(self._sizes) // self._world_size

    @property
    def left_over(self) -> int:
        """The bins that go to no rank."""
        return sum(self._sizes) % self._world_size

    def __iter__(self) -> Iterator[Bin]:
        if self._world_size == 1 and self._seed is None:  # This needs no count, which a pipe cannot give.
            return (packed for file in self._files for packed in file.read())
        return self._own_share()

    def _own_share(self) -> Iterator[Bin]:
        start, end = self._rank * len(self), (self._rank + 1) * len(self)
        for number in self._order(len(self._files), "parts"):
            size = self._sizes[number]
            first, last = max(start, 0), min(end, size)
            if first < last:
                bins = self._files[number].read()
                if self._seed is None:
                    yield from islice(bins, first, last)
                else:
                    yield from _picked(bins, self._order(size, number)[first:last])
            start, end = start - size, end - size

    def _order(self, count: int, of: object) -> list[int]:
        if self._seed is None:
            return list(range(count))
        draw = random.Random(f"{self._seed}/{self.epoch}/{of}").random
        return sorted(range(count), key=lambda _: draw())


def _picked(bins: Iterator[Bin], places: list[int]) -> Iterator[Bin]:
    """The bins at these places, in this order. Only they are held."""
    wanted = set(places)
    held = {place: packed for place, packed in enumerate(bins) if place in wanted}
    return map(held.pop, places)
