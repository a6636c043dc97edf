"""When to try a store or a server again, and when to stop waiting for one."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from stream.errors import Stopped, printable
from stream.storage.failures import Busy, Refused, os_errors
from stream.storage.local import IDLE
from stream.threads import TICK, run_is_stopping

log = logging.getLogger("stream")

Result = TypeVar("Result")

# Seconds to wait after each failure in a row.
_PAUSES = (0.5, 1, 2, 4, 8, 16, 32)
# The longest pause that a server may ask for.
_LONGEST_PAUSE = 300
# How often a host that may be mistyped is tried again.
_PAUSES_FOR_STRANGERS = 2


class Patience:
    """Runs out when the run is being stopped and the store has not answered for `seconds`.

    It never comes back. Work that was cut off at an unknown point must not be followed by a commit.
    """

    def __init__(self, stopping: Callable[[], bool] | None = None, seconds: float = 0) -> None:
        self.stopping = stopping or run_is_stopping.get()
        self._seconds = seconds
        self._silent_since: float | None = None
        self._has_run_out = False

    def check(self) -> None:
        if self.stopping():
            self._silent_since = self._silent_since or time.monotonic()
            if time.monotonic() - self._silent_since >= self._seconds:
                self._has_run_out = True
        if self._has_run_out:
            raise Stopped

    def answered(self) -> None:
        self._silent_since = None


class Retries:
    """Counts the failures in a row of one piece of work on `name`.

    At a `first_contact`, a host that gives no answer is soon given up, since its name may be mistyped.
    """

    def __init__(self, name: str, *, first_contact: bool = False) -> None:
        self._name = name
        self._first_contact = first_contact
        self.failures = 0

    def pause(self, error: OSError, place: str = "") -> Iterator[bytes]:
        """Idle until the next attempt is due, or raise if there is to be none."""
        if isinstance(error, Refused | FileNotFoundError):
            raise error
        asked = 0.0
        if isinstance(error, Busy):
            asked, self._first_contact = min(error.seconds, _LONGEST_PAUSE), False
        if self.failures >= (_PAUSES_FOR_STRANGERS if self._first_contact else len(_PAUSES)):
            raise OSError(f"{error}{place}, {self.failures + 1} times in a row") from None
        seconds = max(_PAUSES[self.failures], asked)
        log.info("%s: trying again in %.3g s%s: %s", printable(self._name), seconds, place, printable(str(error)))
        due = time.monotonic() + seconds
        while time.monotonic() < due:
            time.sleep(TICK)
            yield IDLE
        self.failures += 1


def ask(
    name: str, request: Callable[[], Result], patience: Patience | None = None, *, first_contact: bool = False
) -> Result:
    """The answer to a `request` about `name` that changes nothing, with the usual retries."""
    return retried(lambda: in_thread(request), Retries(name, first_contact=first_contact), patience or Patience())


def retried(
    begin: Callable[[], Future[Result]],
    retries: Retries,
    patience: Patience,
    watch: Callable[[float], None] = lambda seconds: None,
) -> Result:
    """The result of the first attempt that succeeds, or an OSError, or Stopped.

    `begin` starts an attempt elsewhere, so that this thread stays free to give it up. `watch` is told at each tick how
    long the attempt has taken, and may fail it.
    """
    while True:
        patience.check()
        try:
            with os_errors():
                result = _awaited(begin(), patience, watch)
        except (Refused, FileNotFoundError):
            patience.answered()
            raise
        except OSError as error:
            for _ in retries.pause(error):
                patience.check()
        else:
            patience.answered()
            return result


def _awaited(attempt: Future[Result], patience: Patience, watch: Callable[[float], None]) -> Result:
    began = time.monotonic()
    try:
        while not wait([attempt], TICK).done:
            watch(time.monotonic() - began)
            patience.check()
        return attempt.result()
    finally:
        attempt.cancel()


def in_thread(work: Callable[[], Result]) -> Future[Result]:
    """Begin work that is harmless if it ends late. Unlike an executor's thread, no exit waits for it."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="streampack-ask", daemon=True).start()
    return future
