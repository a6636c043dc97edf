"""Where a folder's files live. Names are relative to the folder, and errors are OSErrors."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

from stream.errors import ResumeError
from stream.settings import PathLike
from stream.storage.paths import is_url


class Store(Protocol):
    def sizes(self, folder: str = "") -> dict[str, int]:
        """The entries directly in `folder`, subfolders included, by their last name. Empty if it does not exist."""

    def names(self) -> list[str]:
        """Those of `sizes()`, which takes longer on a disk."""

    def read(self, name: str) -> bytes | None:
        """A small file's content, or None if there is no such file."""

    def fetched(self, names: list[str]) -> AbstractContextManager[list[Path]]:
        """The files on a local disk, side by side under their last names."""

    def claim(self, private: str) -> AbstractContextManager[Path]:
        """Become the only writer of the folder `private`, or raise ResumeError. Gives a local folder to write in."""

    def replace(self, name: str, content: bytes) -> None:
        """Durably put a small file in place, whole or not at all."""

    def stage(self, file: Path, name: str) -> None:
        """Make a finished file in the claimed folder durable, to become `name`."""

    def reveal(self, name: str) -> None:
        """Make a staged file visible, if it is not yet."""

    def remove(self, name: str) -> None: ...

    def remove_claimed(self) -> None:
        """Remove the claimed folder with all that it holds, which ends the claim."""


def open_store(location: PathLike, stopping: Callable[[], bool] = lambda: False) -> Store:
    """Once `stopping` is true, a store that does not answer raises Stopped, and so does every later call."""
    if is_url(os.fspath(location)):
        from stream.storage.remote_store import RemoteStore

        return RemoteStore(os.fspath(location), stopping)
    return LocalStore(Path(location))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalStore:
    """Files are staged in the private folder and revealed by renaming, so a visible part is always a committed one."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._private = root

    def sizes(self, folder: str = "") -> dict[str, int]:
        try:
            with os.scandir(self._root / folder) as entries:
                return {entry.name: size for entry in entries if (size := _size(entry)) is not None}
        except FileNotFoundError:
            return {}

    def names(self) -> list[str]:
        try:
            return os.listdir(self._root)
        except FileNotFoundError:
            return []

    def read(self, name: str) -> bytes | None:
        try:
            return (self._root / name).read_bytes()
        except FileNotFoundError:
            return None

    def fetched(self, names: list[str]) -> AbstractContextManager[list[Path]]:
        return nullcontext([self._root / name for name in names])

    @contextmanager
    def claim(self, private: str) -> Iterator[Path]:
        self._private = self._root / private
        self._private.mkdir(parents=True, exist_ok=True)
        # The kernel drops the lock with its process, so a killed run leaves none behind.
        with (self._private / "lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ResumeError(f"{self._root}: another process is writing to this folder") from None
            yield self._private

    def replace(self, name: str, content: bytes) -> None:
        draft, target = self._private / "draft", self._root / name
        draft.write_bytes(content)
        _sync(draft)
        target.parent.mkdir(exist_ok=True)
        os.replace(draft, target)
        _sync(target.parent)

    def stage(self, file: Path, name: str) -> None:
        _sync(file)

    def reveal(self, name: str) -> None:
        if (staged := self._private / Path(name).name).exists():
            (target := self._root / name).parent.mkdir(exist_ok=True)
            os.replace(staged, target)
            if target.parent != self._root:  # That one is synced with the manifest.
                _sync(target.parent)

    def remove(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def remove_claimed(self) -> None:
        shutil.rmtree(self._private)


def _size(entry: os.DirEntry[str]) -> int | None:
    try:
        return entry.stat().st_size
    except FileNotFoundError:  # Another shard moved it meanwhile.
        return None
