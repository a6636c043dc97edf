"""Reads bins back from any output: one file, or a folder of any number of shards."""

import logging
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from stream.dataset.folder import Folder
from stream.errors import DataError, SettingsError, io_errors
from stream.formats import count_bins, files_of, format_of, open_blocks, read_errors, read_file
from stream.model.bins import Bin
from stream.settings import FormatName, PathLike
from stream.storage.paths import STDIN, is_regular_or_new, is_url
from stream.storage.ranges import pinned_ranges
from stream.storage.store import open_store

log = logging.getLogger("stream")


def is_folder(location: PathLike) -> bool:
    name = os.fspath(location)
    return format_of(name) is None if is_url(name) else os.path.isdir(name)


def read_single(location: PathLike) -> Iterator[Bin]:
    """The bins of one file, of a Megatron prefix, or of JSONL on stdin for "-"."""
    with on_disk(os.fspath(location)) as (format, path):
        yield from read_file(format, path, os.fspath(location))


def single_files(name: str) -> tuple[FormatName, list[str]]:
    """The format of an output that is no folder, and the paths or URLs of its files."""
    format = format_of(name) or ("megatron" if os.path.exists(f"{name}.idx") else "jsonl")
    folder, slash, base = name.rpartition("/")
    return format, [folder + slash + file.name for file in files_of(format, Path(base))]


def _count_single(name: str) -> int:
    """`list` asks for this before it iterates, so it comes from the index wherever there is one."""
    format, names = single_files(name)
    if name == "-" or not (is_url(name) or is_regular_or_new(Path(name))):
        raise TypeError("the bins on stdin or in a pipe cannot be counted")
    with suppress(DataError), read_errors(format, name):  # Reading it says what is wrong.
        if blocks := open_blocks(format, [pinned_ranges(each) for each in names]):
            return blocks.bins
    with on_disk(name) as (format, path):
        return count_bins(format, path, name)


@contextmanager
def on_disk(name: str) -> Iterator[tuple[FormatName, Path]]:
    format, _ = single_files(name)
    if not is_url(name):
        yield format, Path(STDIN if name == "-" else name)
        return
    folder, _, base = name.rpartition("/")
    names = [file.name for file in files_of(format, Path(base))]
    with io_errors(name, "read it"), open_store(folder).fetched(names) as paths:
        yield format, paths[0]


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
        self._location = location
        self._rank, self._world_size, self._seed = rank, world_size, seed
        self._folder = Folder.open(location) if is_folder(location) else None
        self._sizes: list[int] | None = None
        self._parts = self._folder.parts(split) if self._folder else []
        if self._folder is None and split != "train":
            raise SettingsError(f"only a folder can have a split {split!r}")
        if self._folder is not None:
            if not allow_unfinished:
                self._folder.require_finished()
            self._sizes = [part.bins for _, part in self._parts]
        if world_size > 1 and self.left_over and rank == 0:
            log.warning(
                "%d bins are left over, so that each of %d ranks gets %d", self.left_over, world_size, len(self)
            )

    def _part_sizes(self) -> list[int]:
        if self._sizes is None:
            self._sizes = [_count_single(os.fspath(self._location))]
        return self._sizes

    def __len__(self) -> int:
        return sum(self._part_sizes()) // self._world_size

    @property
    def left_over(self) -> int:
        """The bins that go to no rank."""
        return sum(self._part_sizes()) % self._world_size

    def __iter__(self) -> Iterator[Bin]:
        if self._folder is None and self._world_size == 1 and self._seed is None:
            return read_single(self._location)
        return self.portion(0, 1)

    def portion(self, worker: int, workers: int) -> Iterator[Bin]:
        """One of `workers` disjoint stretches of this rank's share. Each is as long on every rank."""
        sizes, share = self._part_sizes(), len(self)
        start, end = (self._rank * share + share * edge // workers for edge in (worker, worker + 1))
        for number in self._order(len(sizes), "parts"):
            first, last = max(start, 0), min(end, sizes[number])
            if first < last:
                bins = self._folder.read(*self._parts[number]) if self._folder else read_single(self._location)
                if self._seed is None:
                    yield from islice(bins, first, last)
                else:
                    wanted = self._order(sizes[number], number)[first:last]
                    chosen = set(wanted)
                    held = {place: packed for place, packed in enumerate(bins) if place in chosen}
                    yield from map(held.pop, wanted)
            start, end = start - sizes[number], end - sizes[number]

    def _order(self, count: int, of: object) -> list[int]:
        if self._seed is None:
            return list(range(count))
        draw = random.Random(f"{self._seed}/{self.epoch}/{of}").random
        return sorted(range(count), key=lambda _: draw())
