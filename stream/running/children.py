"""The processes that a run starts, as workers or for shards. None acts on a signal, or outlives the run."""

import fcntl
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from io import BytesIO
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

import cloudpickle

from stream.errors import DataError, Stopped, StreamError, speak_of_flags, speaks_of_flags
from stream.running.tuning import tune_process

# A terminal or a scheduler sends these to all of a job's processes. Only the run acts on them.
_RUNS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ORPHAN_SECONDS = 0.2
# It imports from where the run does, and never imports the run's main script.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[5:]; from {__name__} import _serve; _serve(*sys.argv[1:5])"


class Child:
    """A Python that calls `main` of `module` with its end of `connection`. It shares these `descriptors`.

    It holds nothing that is needed, so it is ended by a kill.
    """

    def __init__(self, module: str, variables: dict[str, str], descriptors: Iterable[int]) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            self.connection, their_connection = Pipe()
            ours.enter_context(self.connection)
            theirs.enter_context(their_connection)
            their_lifeline, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, their_lifeline)
            passed = {*descriptors, their_connection.fileno(), their_lifeline}
            arguments = module, their_connection.fileno(), os.getpid(), int(speaks_of_flags()), *sys.path
            # It inherits this thread's mask, until it has set its handlers.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RUNS_SIGNALS)
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, arguments)],
                stdin=None if 0 in passed else subprocess.DEVNULL,
                env=os.environ | variables,
                pass_fds=passed,
            )
            _kill_at_end_of(their_lifeline, self._process.pid)
            self._held = ours.pop_all()

    def send(self, message: bytes) -> None:
        with suppress(OSError):  # If it has died, the next attempt to receive shows that.
            self.connection.send_bytes(message)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._held.close()


def cannot_run(error: OSError) -> DataError:
    return DataError(f"cannot run the worker processes: {error.strerror or error}; lower --workers, or set it to 0")


def _kill_at_end_of(pipe: int, process: int) -> None:
    """Linux then kills it when we die, even while a regex holds its GIL and no thread of its own can act."""
    if hasattr(fcntl, "F_SETSIG"):
        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETOWN, process)
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _serve(module: str, descriptor: str, parent: str, has_flags: str) -> None:
    threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    for number in _RUNS_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _RUNS_SIGNALS)
    # Neither a program that it starts nor a fork of it may hide its death.
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    os.register_at_fork(after_in_child=connection.close)
    if int(has_flags):
        speak_of_flags()
    tune_process()
    with suppress(EOFError, ConnectionError):  # The run has died.
        importlib.import_module(module).main(connection)
    os._exit(0)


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
