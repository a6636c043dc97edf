"""Reads bins back from any output: one file, or a folder of any number of shards."""

import hashlib
import logging
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from stream.errors import DataError, ResumeError, SettingsError, StreamError, io_errors
from stream.folder.manifest import Manifest, Names, Part
from stream.folder.store import Store, open_store
from stream.formats import files_of, format_of, read_file
from stream.packing.bins import Bin
from stream.reading.inputs import is_url
from stream.settings import FormatName, PathLike
from stream.state import load

log = logging.getLogger("stream")


def _checked_rows(format: FormatName, path: Path, name: str) -> Iterator[Bin]:
    row = 1
    try:
        with io_errors(name, "read it"):
            for packed in read_file(format, path):
                yield packed
                row += 1
    except StreamError:
        raise
    except Exception as error:  # Each format's library has its own ways to fail on a damaged file.
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise DataError(f"not a packed {format} row: {cause}", name, row, "row") from error


def read_part(store: Store, location: str, format: FormatName, part: Part, folder: str = "") -> Iterator[Bin]:
    """The bins of a part, once its checksums have been seen to hold."""
    names = [folder + file.name for file in part.files]
    with io_errors(f"{location}/{names[0]}", "read it"), store.fetched(names) as paths:
        for name, path, stored in zip(names, paths, part.files, strict=True):
            with io_errors(f"{location}/{name}", "read it"), path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != stored.sha256:
                    raise DataError("its checksum is not the one recorded", f"{location}/{name}")
        yield from _checked_rows(format, paths[0], f"{location}/{names[0]}")


@dataclass(frozen=True)
class Folder:
    """The shards of a folder as one dataset. `problems` names each shard that is missing, unfinished or astray."""

    location: str
    store: Store
    manifests: list[Manifest]
    problems: list[str]

    @classmethod
    def open(cls, location: PathLike) -> "Folder":
        location, manifests = os.fspath(location), {}
        with io_errors(location, "read it"):
            store = open_store(location)
            for name in sorted(store.sizes()):
                if (names := Names.of_manifest(name)) and (stored := store.read(name)) is not None:
                    try:
                        manifests[names] = load(stored, Manifest, f"{location}/{name}")
                    except ResumeError as error:
                        raise DataError(str(error)) from error
        if not manifests:
            raise DataError("no manifest.json here, so this is not a folder that streampack wrote", location)
        (first, reference), *_ = manifests.items()
        missing = [str(shard) for shard in range(first.shards) if (shard, first.shards) not in manifests]
        problems = [f"of {first.shards} shards, these are missing: {', '.join(missing)}"] if missing else []
        for names, manifest in manifests.items():
            who = f"shard {names.shard}/{names.shards}" if names.shards > 1 else "the run"
            if not manifest.complete:
                problems.append(f"{who} is unfinished")
            if differences := reference.differences(manifest):
                problems.append(f"{who} does not match shard {first.shard}/{first.shards}: {differences}")
        readings: dict[str, tuple[int, int]] = {}
        for mark in (mark for manifest in manifests.values() for mark in manifest.inputs if mark.done):
            if readings.setdefault(mark.name, (mark.line, mark.crc)) != (mark.line, mark.crc):
                problems.append(f"the shards did not read the same records from {mark.name}")
        return cls(location, store, list(manifests.values()), problems)

    def parts(self) -> list[tuple[Manifest, Part]]:
        return [(manifest, part) for manifest in self.manifests for part in manifest.parts]

    def read(self, manifest: Manifest, part: Part) -> Iterator[Bin]:
        return read_part(self.store, self.location, manifest.settings["format"], part)


def is_folder(location: PathLike) -> bool:
    name = os.fspath(location)
    return format_of(name) is None if is_url(name) else os.path.isdir(name)


def read_single(location: PathLike) -> Iterator[Bin]:
    """The bins of one file, of a Megatron prefix, or of JSONL on stdin for "-"."""
    name = os.fspath(location)
    format = format_of(name) or ("megatron" if os.path.exists(f"{name}.idx") else "jsonl")
    if not is_url(name):
        yield from _checked_rows(format, Path("<stdin>" if name == "-" else name), name)
        return
    folder, _, base = name.rpartition("/")
    names = [file.name for file in files_of(format, Path(base))]
    with io_errors(name, "read it"), open_store(folder).fetched(names) as paths:
        yield from _checked_rows(format, paths[0], name)


class BinReader:
    """The bins of an output, or one rank's share of them. It can be iterated any number of times.

    Every rank gets `len(reader)` bins, and `left_over` bins go to none. With a `seed`, the parts and the bins within
    each are shuffled anew for each `epoch`, which holds one part in memory. One file counts as one part.
    """

    def __init__(
        self,
        location: PathLike,
        *,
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
        if self._folder is not None:
            if self._folder.problems and not allow_unfinished:
                problems = "; ".join(self._folder.problems[:8])
                raise DataError(f"{problems} (allow_unfinished=True reads what there is)", os.fspath(location))
            self._sizes = [part.bins for _, part in self._folder.parts()]
        if world_size > 1 and self.left_over and rank == 0:
            log.warning(
                "%d bins are left over, so that each of %d ranks gets %d", self.left_over, world_size, len(self)
            )

    def _part_sizes(self) -> list[int]:
        if self._sizes is None:
            if self._location == "-":
                raise TypeError("the bins on stdin cannot be counted")
            self._sizes = [sum(1 for _ in read_single(self._location))]
        return self._sizes

    def __len__(self) -> int:
        return sum(self._part_sizes()) // self._world_size

    @property
    def left_over(self) -> int:
        return sum(self._part_sizes()) % self._world_size

    def __iter__(self) -> Iterator[Bin]:
        if self._folder is None and self._world_size == 1 and self._seed is None:
            return read_single(self._location)
        return self.portion(0, 1)

    def portion(self, worker: int, workers: int) -> Iterator[Bin]:
        """One of `workers` disjoint stretches of this rank's share. Each is as long on every rank."""
        sizes, share = self._part_sizes(), len(self)
        parts = self._folder.parts() if self._folder else []
        start, end = (self._rank * share + share * edge // workers for edge in (worker, worker + 1))
        for number in self._order(len(sizes), "parts"):
            first, last = max(start, 0), min(end, sizes[number])
            if first < last:
                bins = self._folder.read(*parts[number]) if self._folder else read_single(self._location)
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
