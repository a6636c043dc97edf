"""A folder of files that can be made again, bounded in size and shared by any number of processes."""

import fcntl
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from stream.errors import io_errors
from stream.storage.ranges import read_at, require_within

Make = Callable[[IO[bytes]], None]

# The folder may be one in which the user keeps other things.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(cached|draft)")


@dataclass(frozen=True)
class DiskCache:
    """Keys are SHA-256s. What was used longest ago goes first, and the newest entry stays whatever its size."""

    folder: Path
    limit: int

    def open(self, key: str, make: Make) -> IO[bytes]:
        path = self._path(key)
        with suppress(OSError):  # Any other fault comes again below, where it is laid to the cache and not to the part.
            return _touched(path)
        with io_errors(self.folder, "keep a cache here (cache_dir= names another place)"):
            self.folder.mkdir(parents=True, exist_ok=True)
            # Keys share 256 locks, since removing one could let two processes hold it.
            with (self.folder / f"{key[:2]}.lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    with suppress(FileNotFoundError):
                        return _touched(path)
                    return self._made(path, make)
                finally:
                    fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would leave it with any child that was forked meanwhile.

    def discard(self, key: str) -> bool:
        with suppress(OSError):
            self._path(key).unlink()
            return True
        return False

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.cached"

    def _made(self, path: Path, make: Make) -> IO[bytes]:
        """It stays open, so it can be read even if another process evicts it at once."""
        file = (draft := path.with_suffix(".draft")).open("w+b")
        try:
            make(file)
            file.flush()
            with suppress(FileNotFoundError):
                draft.replace(path)
            self._evict(path.name)
        except BaseException:
            draft.unlink(missing_ok=True)
            file.close()
            raise
        return file

    def _evict(self, newest: str) -> None:
        entries = []
        for name in filter(_OWN_NAME.fullmatch, os.listdir(self.folder)):
            with suppress(FileNotFoundError):
                status = (self.folder / name).stat()
                entries.append((status.st_mtime_ns, name, status.st_size))
        excess = sum(size for *_, size in entries) - self.limit
        for _, name, size in sorted(entries):
            if excess > 0 and name != newest:
                (self.folder / name).unlink(missing_ok=True)
                excess -= size


def _touched(path: Path) -> IO[bytes]:
    file = path.open("rb", 0)
    with suppress(OSError):  # It may be another user's.
        os.utime(file.fileno())
    return file


class CachedFile:
    """The ranges of an entry, which is made again whenever it has been evicted."""

    is_remote = False

    def __init__(self, cache: DiskCache, key: str, make: Make) -> None:
        self._entry = cache, key, make
        with cache.open(key, make) as file:
            self.size = os.fstat(file.fileno()).st_size

    def read(self, start: int, end: int) -> bytes:
        require_within(self.size, start, end)
        cache, key, make = self._entry
        with cache.open(key, make) as file:
            return read_at(file.fileno(), start, end)
