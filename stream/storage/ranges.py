"""Any stretch of a file or an object. Nothing stays open between reads, so these may be shared, forked and pickled."""

import os
import stat
from dataclasses import dataclass
from typing import Protocol

from stream.storage.paths import is_url

CHANGED = "it has changed since it was opened"
CUT_SHORT = "it is cut short"


class Ranges(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def is_remote(self) -> bool: ...

    def read(self, start: int, end: int) -> bytes:
        """All of those bytes, or an OSError."""


def require_within(size: int, start: int, end: int) -> None:
    """A damaged offset must not become a request for terabytes."""
    if not 0 <= start <= end <= size:
        raise OSError(f"{CUT_SHORT} or damaged")


def read_at(descriptor: int, start: int, end: int) -> bytes:
    data = os.pread(descriptor, end - start, start)
    while len(data) < end - start:  # One call gives 2 GB at most.
        if not (more := os.pread(descriptor, end - start - len(data), start + len(data))):
            raise OSError(CUT_SHORT)
        data += more
    return data


@dataclass(frozen=True)
class LocalFile:
    """With a `stamp`, it is read only while it stays the file that it was."""

    path: str
    size: int
    stamp: tuple[int, int, int] | None = None
    is_remote = False

    def read(self, start: int, end: int) -> bytes:
        require_within(self.size, start, end)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            data = read_at(descriptor, start, end)
            if self.stamp is not None and _stamp(os.fstat(descriptor)) != self.stamp:
                raise OSError(CHANGED)
            return data
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class InMemory:
    content: bytes
    is_remote = False

    @property
    def size(self) -> int:
        return len(self.content)

    def read(self, start: int, end: int) -> bytes:
        require_within(self.size, start, end)
        return self.content[start:end]


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def ranges_of(name: str, size: int) -> Ranges:
    """Whatever is at `name` at each read, for a reader that has checksums. This makes no request."""
    if is_url(name):
        from stream.storage.remote_ranges import RemoteRanges

        return RemoteRanges(name, size)
    return LocalFile(name, size)


def pinned_ranges(name: str) -> Ranges:
    """The file as it is now. Once it has changed, each read fails."""
    if is_url(name):
        from stream.storage.remote_ranges import PinnedRanges

        return PinnedRanges.of(name)
    if not stat.S_ISREG((status := os.stat(name)).st_mode):
        raise OSError("it is not a regular file")
    return LocalFile(os.path.abspath(name), status.st_size, _stamp(status))
