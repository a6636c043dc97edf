"""Keeps what is slow to work out in the user's cache. Whatever is wrong with that cache only costs time."""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Generic, TypeVar

import msgspec

from stream.storage.paths import cache_folder

Value = TypeVar("Value")

# A process that holds the lock may have been suspended.
_MOST_WAIT_SECONDS = 30.0
_POLL_SECONDS = 0.02
_SEAL_BYTES = 32


class Kept(Generic[Value]):
    """The place of one value of this `kind`. `key` is all that it depends on."""

    def __init__(self, folder: str, key: object, kind: Any) -> None:
        # Machines of several kinds may share a home folder.
        self._key = hashlib.sha256(msgspec.json.encode((key, os.uname().sysname, os.uname().machine))).hexdigest()
        self._path = cache_folder() / folder / self._key
        self._kind = kind

    def read(self) -> Value | None:
        with suppress(OSError, ValueError):
            sealed = memoryview(self._path.read_bytes())
            if sealed[:_SEAL_BYTES] == self._seal(body := sealed[_SEAL_BYTES:]):
                value: Value = msgspec.msgpack.decode(body, type=self._kind)
                return value
        return None

    def read_or_make(self, make: Callable[[], Value]) -> Value:
        """Of the processes that ask together, one calls `make`, and the others wait for its value."""
        if (value := self.read()) is not None:
            return value
        with self._turn():
            if (value := self.read()) is None:
                body = msgspec.msgpack.encode(value := make())
                with suppress(OSError):
                    self._path.write_bytes(self._seal(body) + body)
            return value

    def _seal(self, body: bytes | memoryview) -> bytes:
        """A value decides ids that go into the output, so one that is half written or damaged must count as none."""
        digest = hashlib.sha256(self._key.encode())
        digest.update(body)
        return digest.digest()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                file = stack.enter_context(self._path.open("ab"))
                if _locked_in_time(file.fileno()):
                    # Closing the file would not unlock it if a child was forked meanwhile.
                    stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
            yield


def _locked_in_time(descriptor: int) -> bool:
    deadline = time.monotonic() + _MOST_WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(_POLL_SECONDS)
    return False
