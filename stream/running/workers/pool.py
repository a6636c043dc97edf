"""The worker processes of one run, and the tasks on their way to them and back."""

import logging
import multiprocessing.resource_tracker
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import loky
import loky.backend.resource_tracker

from stream.errors import DataError, SettingsError, Stopped, speaks_of_flags
from stream.model.batches import Batch
from stream.model.positions import BatchPosition, InputPosition
from stream.running.children import Lifeline, signals_held
from stream.running.steps import Outcome
from stream.running.tokenizer import Identity
from stream.running.workers import worker
from stream.running.workers.slots import Slot
from stream.running.workers.worker import Assignment, Report
from stream.threads import Signal

log = logging.getLogger("stream")


@dataclass(frozen=True)
class Task:
    """`positions` are those of its batches, which stay behind: each holds its raw records."""

    slot: int
    positions: list[BatchPosition | None]
    done: "Future[None]"
    ended: Signal


class Pool:
    """One thread may `send` while another `receive`s. `accept` sees the tokenizer behind all results."""

    def __init__(self, accept: Callable[[Identity | None], None]) -> None:
        self._accept = accept
        self._executor: Any = None
        self._slots: list[Slot] = []
        self._lifeline: Lifeline | None = None
        self._free = deque[int]()
        self._warned: set[str] = set()
        # Closing must not take a slot from under its user.
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._is_closed = False

    def start(self, assignment: Assignment, count: int, threads: dict[str, str], most_tasks: int) -> Task:
        """No more than `most_tasks` may be under way. It sends the first, an empty one that shows a worker is ready."""
        if multiprocessing.current_process().daemon:
            raise SettingsError("a daemon process, such as a DataLoader's worker, cannot start any; set --workers to 0")
        with self._open(self._sending), _os_errors():
            self._slots.extend(Slot() for _ in range(most_tasks + 1))
            *slots, shared = self._slots
            try:
                shared.put(assignment)
            except OSError:
                raise
            except Exception as error:
                raise SettingsError(f"a function of yours cannot be sent to --workers: {error}") from error
            self._free += range(most_tasks)
            self._trials = assignment.trials()
            self._lifeline = Lifeline()
            # loky would take a worker whose function loads a model for one that leaks, and start it anew.
            variables = {"PYTHONSAFEPATH": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
            _start_trackers()
            self._executor = loky.ProcessPoolExecutor(
                count,
                initializer=worker.start,
                initargs=(os.getpid(), self._lifeline.descriptor, shared, slots, speaks_of_flags()),
                env=variables | threads,
            )
        with signals_held():  # Workers start with the first task.
            return self.send([Batch("")])

    def send(self, batches: list[Batch[Any]]) -> Task:
        sent = [batch.changed(progress=batch.progress and _STAND_IN) for batch in batches]
        expected = list(map(self._trials.expectation, sent))
        with self._open(self._sending), _os_errors():
            self._slots[number := self._free.popleft()].put(list(zip(sent, expected, strict=True)))
            done = self._executor.submit(worker.work, number)
        task = Task(number, [batch.progress for batch in batches], done, Signal())
        done.add_done_callback(lambda _, ended=task.ended: ended.set())
        return task

    def receive(self, task: Task) -> Outcome:
        """The results of a task that has ended, and the error that came after them."""
        with self._open(self._receiving), _os_errors():
            task.done.result()
            report: Report = self._slots[task.slot].get()
        self._free.append(task.slot)
        for warning in (each for each in report.warnings if each not in self._warned):
            self._warned.add(warning)
            log.warning("%s", warning)
        if report.results:
            self._accept(report.identity)
        placed = zip(task.positions, report.results, strict=False)
        return [_placed(position, result) for position, results in placed for result in results], report.error

    def close(self) -> None:
        """Workers hold nothing that is needed, so they are killed."""
        self._is_closed = True
        with self._sending, self._receiving:
            if self._executor is not None:
                self._executor.shutdown(kill_workers=True)
            while self._slots:
                self._slots.pop().close()
            if self._lifeline is not None:
                self._lifeline.close()
            self._executor = self._lifeline = None

    @contextmanager
    def _open(self, lock: threading.Lock) -> Iterator[None]:
        with lock:
            if self._is_closed:
                raise Stopped
            yield


def _start_trackers() -> None:
    """loky has two small processes that remove its semaphores after a kill, and that inherit this environment.

    Like the workers, they must not import a `tokenize.py` in the current folder in place of Python's own.
    """
    variables = {"PYTHONSAFEPATH": "1", "PYTHONWARNINGS": "ignore"}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        multiprocessing.resource_tracker.ensure_running()
        loky.backend.resource_tracker.ensure_running()
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _os_errors() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor as error:
        advice = "if memory ran out, lower --workers; a folder resumes from its last commit"
        raise DataError(f"a worker process was killed or crashed; {advice}") from error
    except (OSError, NotImplementedError) as error:
        advice = "lower --workers, or set it to 0 where there is no /dev/shm"
        raise DataError(
            f"cannot run the worker processes: {getattr(error, 'strerror', None) or error}; {advice}"
        ) from error


def _cut_before(line: int) -> InputPosition:
    return InputPosition("", line=line)


# In a worker, a position only records the line before which its batch was cut short, or 0.
_STAND_IN = BatchPosition(0, _cut_before(0), _cut_before)


def _placed(position: BatchPosition | None, result: Batch[Any]) -> Batch[Any]:
    if position is None or result.progress is None:
        return result
    if (line := result.progress.after.line) and position.before is not None:
        position = replace(position, after=position.before(line))
    return result.changed(progress=position)
