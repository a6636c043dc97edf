"""A folder's large files, and their checksums."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from stream.errors import DataError, io_errors
from stream.formats import read_file
from stream.settings import FormatName
from stream.storage.store import Store
from stream.stored.manifest import Part, StoredFile

if TYPE_CHECKING:
    from stream.model.bins import Bin


def described(path: Path) -> StoredFile:
    with path.open("rb") as file:
        return StoredFile(path.name, path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


@contextmanager
def checked_files(store: Store, location: str, files: list[StoredFile], folder: str = "") -> Iterator[list[Path]]:
    """The files on a local disk, once their checksums have been seen to hold."""
    names = [folder + file.name for file in files]
    with io_errors(f"{location}/{names[0]}", "read it"), store.fetched(names) as paths:
        for name, path, stored in zip(names, paths, files, strict=True):
            with io_errors(f"{location}/{name}", "read it"):
                if described(path).sha256 != stored.sha256:
                    raise DataError("its checksum is not the one recorded", f"{location}/{name}")
        yield paths


def read_part(store: Store, location: str, format: FormatName, part: Part, folder: str = "") -> Iterator["Bin"]:
    with checked_files(store, location, part.files, folder) as paths:
        yield from read_file(format, paths[0], f"{location}/{folder}{part.files[0].name}")
