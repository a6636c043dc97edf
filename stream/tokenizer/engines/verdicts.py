"""Remembers what the probe found, in the user's cache. Whatever is wrong with that cache only costs time."""

import fcntl
import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import msgspec

from stream.storage.paths import cache_folder

# A process that holds the lock may have been suspended.
_MOST_WAIT_SECONDS = 30.0
_POLL_SECONDS = 0.02
_SEAL_BYTES = 64


class IdFacts(msgspec.Struct, frozen=True):
    """The ids that a tokenizer puts before and after any text, and the largest of its model."""

    prefix: list[int]
    suffix: list[int]
    largest_model_id: int


# What tokenizers says of a definition on which an engine passed, or why that failed.
Verdict = IdFacts | str


class VerdictFile:
    """The place of one verdict. `key` is a digest of all that it depends on."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._path = cache_folder() / "probes" / key

    def read(self) -> Verdict | None:
        with suppress(OSError, ValueError):
            sealed = self._path.read_bytes()
            if sealed == self._sealed(body := sealed[_SEAL_BYTES:]):
                verdict: Verdict = msgspec.json.decode(body, type=Verdict)
                return verdict
        return None

    def read_or_reach(self, reach: Callable[[], Verdict]) -> Verdict:
        """Of the processes that ask together, one calls `reach`, and the others wait for its verdict."""
        with self._turn():
            if (verdict := self.read()) is None:
                verdict = reach()
                with suppress(OSError):
                    self._path.write_bytes(self._sealed(msgspec.json.encode(verdict)))
            return verdict

    def _sealed(self, body: bytes) -> bytes:
        """A verdict holds ids that go into the output, so one that is half written or damaged must count as none."""
        return hashlib.sha256(self._key.encode() + body).hexdigest().encode() + body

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
