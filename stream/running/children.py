"""What all processes that a run starts have in common. None acts on a signal, or outlives the run."""

import fcntl
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import IO, Any, Self

import cloudpickle

from stream.errors import Stopped, StreamError, speak_of_flags
from stream.running.host import tune_process

# A terminal or a scheduler sends these to all of a job's processes. Only the run acts on them.
_RUNS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ORPHAN_SECONDS = 0.2


class Lifeline:
    """The end of a pipe that is never written to, and that children watch for this process's death."""

    def __init__(self) -> None:
        unused, self.descriptor = os.pipe()
        os.close(unused)

    def close(self) -> None:
        os.close(self.descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def signals_held() -> Iterator[None]:
    """A child that starts within the block inherits this thread's mask, until it has set its handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _RUNS_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def become_child(parent: int, lifeline: int, speaks_of_flags: bool) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    _be_killed_with(parent, lifeline)
    for number in _RUNS_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _RUNS_SIGNALS)
    os.dup2(2, 1)  # The run's stdout may be its bins.
    if speaks_of_flags:
        speak_of_flags()
    tune_process()


def _be_killed_with(parent: int, lifeline: int) -> None:
    """Linux kills it once the run's end of that pipe closes. A thread cannot act while a regex holds the GIL."""
    if hasattr(fcntl, "F_SETSIG"):
        with suppress(OSError):
            pipe = os.open(f"/proc/{parent}/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK)
            fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def note_traceback(error: BaseException | None) -> None:
    """That of a bug, ours or a user's, would be lost on its way to the run."""
    if error is not None and not isinstance(error, StreamError | Stopped):
        error.add_note("In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip())


def dump(value: object, file: IO[bytes]) -> None:
    """Pickle anything, a user's function or exception included."""
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)


def dumps(value: object) -> bytes:
    dump(value, file := BytesIO())
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Python would call an exception's class with its `args`, which few classes with an `__init__` can take."""
        if isinstance(value, BaseException) and type(value).__module__ != "builtins":
            state = {name: each for name, each in vars(value).items() if _can_travel(each)}
            # Such a base keeps facts outside `vars`, as OSError does its number.
            base: Any = next(kind for kind in type(value).__mro__ if kind.__module__ == "builtins")
            given = tuple(each if _can_travel(each) else repr(each) for each in base.__reduce__(value)[1])
            return _exception, (type(value), base, given), state
        return super().reducer_override(value)


def _exception(kind: type[BaseException], base: type[BaseException], given: tuple[Any, ...]) -> BaseException:
    error = base.__new__(kind, *given)
    base.__init__(error, *given)
    return error


def _can_travel(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
