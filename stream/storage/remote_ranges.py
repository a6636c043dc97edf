"""Any stretch of an object at a URL: as a seekable file, and as `Ranges`."""

import hashlib
import tempfile
from dataclasses import dataclass
from functools import partial
from typing import IO, cast

from fsspec.spec import AbstractBufferedFile

from stream.errors import io_errors
from stream.storage import buckets
from stream.storage.clients import filesystem_of
from stream.storage.failures import REPLACED, Refused, os_errors
from stream.storage.inputs import Input
from stream.storage.ranges import CUT_SHORT, require_within
from stream.storage.remote import download, read_range, remote_input
from stream.storage.retry import Patience, ask
from stream.storage.web import UnsureRange, WebInput


def open_remote(each: Input) -> IO[bytes]:
    """A seekable file. Where a server's ranges cannot be relied on, that is a temporary copy."""
    if isinstance(each, WebInput) and not each.can_seek:
        return _copy_of(each)
    return cast(IO[bytes], _SeekableObject(each))


def _copy_of(each: Input) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        copy.writelines(download(each, Patience()))
        copy.seek(0)
    except BaseException:
        copy.close()
        raise
    return copy


class _SeekableObject(AbstractBufferedFile):  # type: ignore[misc]
    """If a range comes from another mirror, it goes on from a whole copy, which must hold all that was read before."""

    def __init__(self, each: Input) -> None:
        self._input = each
        self._digests: set[tuple[int, int, bytes]] = set()
        self._copy: IO[bytes] | None = None
        # Several blocks are kept, since the columns of a Parquet file are read side by side.
        cache = {"block_size": buckets.BLOCK_BYTES // 4, "cache_type": "blockcache", "cache_options": {"maxblocks": 8}}
        super().__init__(None, each.name, size=each.size, **cache)

    def _fetch_range(self, start: int, end: int) -> bytes:
        with io_errors(self._input.name, "read it"):  # An OSError would be taken for damage to the file.
            if self._copy is None:
                try:
                    block = read_range(self._input, start, end)
                except UnsureRange:
                    self._copy = self._checked_copy()
                else:
                    if isinstance(self._input, WebInput):
                        self._digests.add((start, end, hashlib.sha256(block).digest()))
                    return block
            return _slice(self._copy, start, end)

    def _checked_copy(self) -> IO[bytes]:
        copy = _copy_of(self._input)
        if any(hashlib.sha256(_slice(copy, start, end)).digest() != digest for start, end, digest in self._digests):
            copy.close()
            raise Refused(REPLACED)
        return copy

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()
        super().close()


@dataclass(frozen=True)
class RemoteRanges:
    """Each read is one request, of whatever version is there."""

    url: str
    size: int
    is_remote = True

    def read(self, start: int, end: int) -> bytes:
        require_within(self.size, start, end)
        if start == end:
            return b""
        with os_errors():
            ranges = filesystem_of(self.url, "ranges")
        data = ask(self.url, partial(buckets.one_range, ranges, self.url, start, end))
        if len(data) != end - start:
            raise OSError(CUT_SHORT)
        return data


@dataclass(frozen=True)
class PinnedRanges:
    """Of one version of an object."""

    stored: Input
    size: int
    is_remote = True

    @classmethod
    def of(cls, url: str) -> "PinnedRanges":
        with os_errors():
            stored = remote_input(url, Patience())
        if stored.size is None or (isinstance(stored, WebInput) and not stored.can_seek):
            raise Refused("its server does not give ranges of one version; download it first")
        return cls(stored, stored.size)

    def read(self, start: int, end: int) -> bytes:
        require_within(self.size, start, end)
        return read_range(self.stored, start, end)


def _slice(file: IO[bytes], start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)
