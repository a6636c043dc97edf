"""A folder's large files, and their checksums."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from stream.errors import DataError, io_errors
from stream.formats.reading import BLOCK_BYTES, read_runs
from stream.settings import FormatName
from stream.storage.store import Store
from stream.stored.manifest import SPLIT_FOLDER, Part, StoredFile

if TYPE_CHECKING:
    from stream.model.bins import Bin, Bins


_STEP_BYTES = 2 << 20


class Digest:
    """The checksum of a file that is only appended to. Taken while it is written, it keeps a commit short."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._size = 0

    def catch_up(self, path: Path) -> None:
        if (start := self._size) + _STEP_BYTES <= path.stat().st_size:
            with path.open("rb", 0) as file:
                self._read(file)
                _begin_sync(file, start, self._size)

    def describe(self, path: Path) -> StoredFile:
        """The finished file."""
        with path.open("rb", 0) as file:
            self._read(file)
        return StoredFile(path.name, self._size, self._hash.hexdigest())

    def _read(self, file: IO[bytes]) -> None:
        file.seek(self._size)
        while data := file.read(_STEP_BYTES):
            self._hash.update(data)
            self._size += len(data)


class EarlySync:
    """The same head start on its sync for a file that has no checksum."""

    def __init__(self) -> None:
        self._size = 0

    def catch_up(self, path: Path) -> None:
        if self._size + _STEP_BYTES <= (size := path.stat().st_size):
            with path.open("rb", 0) as file:
                _begin_sync(file, self._size, size)
            self._size = size


def _begin_sync(file: IO[bytes], start: int, end: int) -> None:
    """Starts writing these bytes to the disk, so that little is left for the sync."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)


def visible_sizes(store: Store) -> dict[str, int]:
    """The entries of a folder wherever parts may lie, by the names that a manifest would give them."""
    sizes = store.sizes()
    if SPLIT_FOLDER in sizes:
        with suppress(NotADirectoryError):
            sizes |= {f"{SPLIT_FOLDER}/{name}": size for name, size in store.sizes(SPLIT_FOLDER).items()}
    return sizes


@contextmanager
def checked_files(store: Store, location: str, files: list[StoredFile], folder: str = "") -> Iterator[list[Path]]:
    """The files on a local disk, once their checksums have been seen to hold."""
    names = [folder + file.name for file in files]
    with io_errors(f"{location}/{names[0]}", "read it"), store.fetched(names) as paths:
        for name, path, stored in zip(names, paths, files, strict=True):
            with io_errors(f"{location}/{name}", "read it"):
                if Digest().describe(path).sha256 != stored.sha256:
                    raise DataError("its checksum is not the one recorded", f"{location}/{name}")
        yield paths


def read_part(
    store: Store, location: str, format: FormatName, part: Part, folder: str = "", most_bytes: int = BLOCK_BYTES
) -> Iterator["Bin | Bins"]:
    with checked_files(store, location, part.files, folder) as paths:
        yield from read_runs(format, paths[0], f"{location}/{folder}{part.files[0].name}", most_bytes)
