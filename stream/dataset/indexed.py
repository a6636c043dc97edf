"""Any bin of an output, by its number."""

import logging
import operator
import os
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, SupportsIndex, TypeVar

from stream.dataset.cache import DiskCache
from stream.dataset.outputs import SingleFile, bin_files, rows_of_source
from stream.dataset.random_access import IndexedFile, IndexedPart, Piece, checksum_of
from stream.errors import DataError, SettingsError
from stream.formats.reading import Block, Blocks, read_errors
from stream.model.bins import Bin
from stream.settings import PathLike
from stream.storage.paths import cache_folder, is_url

log = logging.getLogger("stream")

Result = TypeVar("Result")

# The memory for the indexes of parts, in each process, and what each takes however small it is.
_INDEX_BYTES = 256 << 20
_LEAST_WEIGHT = 2048


class BinDataset:
    """`len(data)` and `data[i]` over one split of a folder, or over one file. Each read is checked for damage.

    It holds no file open, and may be shared by threads, forked and pickled. An output without an index is read through
    once, and what comes of that is kept in `cache_dir`, up to `cache_bytes`. Of the validation split of a recipe's
    folder, one `source` can be chosen.
    """

    # The datasets of a mix divide the memory for indexes.
    _memory_share = 1.0

    def __init__(
        self,
        location: PathLike,
        *,
        split: str = "train",
        source: str | None = None,
        allow_unfinished: bool = False,
        cache_dir: PathLike | None = None,
        cache_bytes: int = 20_000_000_000,
    ) -> None:
        if (name := os.fspath(location)) == "-":
            raise SettingsError("the bins on stdin can be read only in order, with BinReader")
        if cache_bytes < 0:
            raise SettingsError(f"cache_bytes must be at least 0, not {cache_bytes}")
        name = lasting_name(name)
        self._cache = DiskCache(Path(cache_dir or cache_folder() / "parts").expanduser().absolute(), cache_bytes)
        self._source = source
        self._held = _Held()
        self._pieces: list[Piece] = []
        sizes = []
        for file in (files := bin_files(name, split, allow_unfinished=allow_unfinished)):
            if isinstance(file, SingleFile):
                self._pieces.append(IndexedFile(file))
                sizes.append(self._use(0, None, lambda blocks: blocks.bins))
            else:
                self._pieces.append(IndexedPart(file))
                sizes.append(file.count())
        _warn_of_small_cache(name, self._pieces, cache_bytes)
        # Each is a piece's number and some of its rows.
        self._stretches = list(enumerate(map(range, sizes))) if source is None else rows_of_source(files, source, name)
        self._starts = [0, *accumulate(len(rows) for _, rows in self._stretches)]

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def fingerprint(self) -> str | None:
        """What a sampler's state knows these bins by. None for a single file that has no checksums."""
        checksum = checksum_of(self._pieces)
        return checksum if self._source is None else f"{checksum} {self._source}"

    def __iter__(self) -> Iterator[Bin]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: SupportsIndex) -> Bin:
        if not -len(self) <= (place := operator.index(index)) < len(self):
            raise IndexError(f"there is no bin {place} among {len(self)}")
        return self._bin(place % len(self))

    def _bin(self, place: int) -> Bin:
        number, rows = self._stretches[stretch := bisect_right(self._starts, place) - 1]
        row, last = rows[place - self._starts[stretch]], self._held.last
        if last is None or last[0] != number or row not in last[1].rows:
            last = self._held.last = number, self._use(number, row + 1, lambda blocks: next(blocks.from_row(row, 0)))
        try:
            return last[1].decode(row - last[1].rows.start)
        except Exception:  # A `with` around each bin would slow the reading of short ones.
            with read_errors(self._pieces[number].format, self._pieces[number].name, row + 1):
                raise

    def _use(self, number: int, row: int | None, use: Callable[[Blocks], Result], *, again: bool = True) -> Result:
        if self._held.process != os.getpid():  # Another thread may have had its lock at the fork.
            self._held = _Held()
        piece = self._pieces[number]
        try:
            with read_errors(piece.format, piece.name, row):
                room = _INDEX_BYTES * self._memory_share
                return use(self._held.get(number) or self._held.add(number, piece.open(self._cache), room))
        except DataError:
            self._held.drop(number)
            # The damage may be to what is in the cache.
            if not (again and piece.cache_key and self._cache.discard(piece.cache_key)):
                raise
        return self._use(number, row, use, again=False)


def lasting_name(location: PathLike) -> str:
    """A trainer may change its working directory later."""
    return name if is_url(name := os.fspath(location)) else os.fspath(Path(name).absolute())


class _Held:
    """What one process keeps in memory: the parts that it used last, and the last block. A pickle leaves it behind."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.last: tuple[int, Block] | None = None
        self._opened: OrderedDict[int, Blocks] = OrderedDict()
        self._weight = 0
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, ()

    def get(self, number: int) -> Blocks | None:
        with self._lock:
            if number in self._opened:
                self._opened.move_to_end(number)
            return self._opened.get(number)

    def add(self, number: int, blocks: Blocks, room: float) -> Blocks:
        with self._lock:
            self.drop(number)
            self._weight += blocks.weight + _LEAST_WEIGHT
            while self._weight > room and self._opened:
                self.drop(next(iter(self._opened)))
            self._opened[number] = blocks
        return blocks

    def drop(self, number: int) -> None:
        with self._lock:
            if blocks := self._opened.pop(number, None):
                self._weight -= blocks.weight + _LEAST_WEIGHT


def _warn_of_small_cache(location: str, pieces: list[Piece], cache_bytes: int) -> None:
    # A token takes a little over a byte in a copy.
    needed = sum(each.file.part.tokens * 1.2 for each in pieces if isinstance(each, IndexedPart) and each.needs_copy)
    if needed > cache_bytes and len(pieces) > 1:
        log.warning(
            "%s: its parts have no index, and their copies take about %.3g GB, more than cache_bytes, so a shuffled "
            "order will be very slow; raise that, or pack the folder into a new one",
            location,
            needed / 1e9,
        )
