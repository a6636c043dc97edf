"""What an output consists of: the parts of a folder, or a single file. Every reader of bins begins here."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from stream.dataset.folder import Folder
from stream.errors import DataError, SettingsError, io_errors
from stream.formats import files_of, format_of, sums_of
from stream.formats.reading import (
    BLOCK_BYTES,
    bins_in,
    count_bins,
    count_of,
    open_blocks,
    read_errors,
    read_runs,
    stored_layout,
)
from stream.model.layout import RowLayout
from stream.settings import FormatName, PathLike
from stream.storage.paths import STDIN, is_regular_or_new, is_url
from stream.storage.ranges import Ranges, pinned_ranges
from stream.storage.store import open_store
from stream.stored.manifest import Manifest, Part
from stream.stored.parts import read_part

if TYPE_CHECKING:
    from stream.model.bins import Bin, Bins


@dataclass(frozen=True, slots=True)
class FolderPart:
    location: str
    format: FormatName
    part: Part

    @classmethod
    def of(cls, folder: Folder, manifest: Manifest, part: Part) -> "FolderPart":
        return cls(folder.location.rstrip("/") or "/", manifest.settings["format"], part)

    @property
    def name(self) -> str:
        return f"{self.location}/{self.part.files[0].name}"

    def count(self) -> int:
        return self.part.bins

    def read(self) -> Generator["Bin", None, None]:
        return bins_in(self.runs())

    def runs(self, most_bytes: int = BLOCK_BYTES) -> Generator["Bin | Bins", None, None]:
        """Its bins in order, once the checksums of its whole files have been seen to hold."""
        found = 0
        for run in read_part(open_store(self.location), self.location, self.format, self.part, most_bytes=most_bytes):
            found += count_of(run)
            yield run
        self.require_count(found)

    def require_count(self, found: int) -> None:
        if found != self.part.bins:
            raise DataError(f"the manifest gives bins as {self.part.bins}, but it is {found}", self.name)


@dataclass(frozen=True)
class SingleFile:
    """A path or URL, the prefix of Megatron's pair of files, or "-" for JSONL on stdin."""

    name: str
    format: FormatName

    @classmethod
    def named(cls, name: str) -> "SingleFile":
        return cls(name, format_of(name) or ("megatron" if os.path.exists(f"{name}.idx") else "jsonl"))

    @cached_property
    def file_names(self) -> list[str]:
        folder, slash, base = self.name.rpartition("/")
        files, sums = (
            [folder + slash + file.name for file in of(self.format, Path(base))] for of in (files_of, sums_of)
        )
        return files + list(filter(_exists, sums))

    def count(self) -> int:
        if is_url(self.name):
            # `list` counts before it iterates, which would download the file twice.
            with suppress(DataError), read_errors(self.format, self.name):
                if blocks := open_blocks(self.format, self.pinned()):
                    return blocks.bins
        elif self.name == "-" or not is_regular_or_new(self.name):
            raise TypeError("the bins on stdin or in a pipe cannot be counted")
        with self.on_disk() as path:
            return count_bins(self.format, path, self.name)

    def read(self) -> Generator["Bin", None, None]:
        return bins_in(self.runs())

    def runs(self, most_bytes: int = BLOCK_BYTES) -> Generator["Bin | Bins", None, None]:
        """Its bins in order."""
        with self.on_disk() as path:
            yield from read_runs(self.format, path, self.name, most_bytes)

    def layout(self) -> RowLayout | None:
        """What a local file records of its rows."""
        return stored_layout(self.format, Path(self.name)) if format_of(self.file_names[0]) else None

    def pinned(self) -> list[Ranges]:
        return [pinned_ranges(name) for name in self.file_names]

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        if not is_url(self.name):
            yield Path(STDIN if self.name == "-" else self.name)
            return
        folder, names = self.name.rpartition("/")[0], [name.rpartition("/")[2] for name in self.file_names]
        with io_errors(self.name, "read it"), open_store(folder).fetched(names) as paths:
            yield paths[0]


def _exists(name: str) -> bool:
    """A server may deny a file that it does not have."""
    with suppress(OSError, DataError):
        return pinned_ranges(name) is not None
    return False


BinFile = FolderPart | SingleFile


def is_folder(location: PathLike) -> bool:
    name = os.fspath(location)
    return format_of(name) is None if is_url(name) else os.path.isdir(name)


def bin_files(location: PathLike, split: str, *, allow_unfinished: bool) -> list[BinFile]:
    """The files that hold one split of an output, in order. This reads only a folder's manifests."""
    if not is_folder(location):
        if split != "train":
            raise SettingsError(f"only a folder can have a split {split!r}")
        return [SingleFile.named(os.fspath(location))]
    folder = Folder.open(location)
    parts = parts_of(folder, split)
    if not allow_unfinished:
        folder.require_finished()
    return parts


def rows_of_source(files: list[BinFile], source: str, location: str) -> list[tuple[int, range]]:
    """Where the validation bins of one source of a recipe are: a file's number, and some of its rows."""
    found: dict[str, list[tuple[int, range]]] = {}
    for number, file in enumerate(files):
        start = 0
        for name, bins in (isinstance(file, FolderPart) and file.part.by_source) or [("", 0)]:
            found.setdefault(name, []).append((number, range(start, start := start + bins)))
    if "" in found:
        cause = (
            "only the validation split of a recipe's folder keeps its sources apart, unless an earlier release began it"
        )
        raise SettingsError(cause, f"{location}: ")
    if source not in found:
        raise SettingsError(f"no bin of {source!r} was held out, but of {', '.join(found) or 'none'}", f"{location}: ")
    return found[source]


def parts_of(folder: Folder, split: str) -> list[BinFile]:
    return [FolderPart.of(folder, manifest, part) for manifest, part in folder.parts(split)]
