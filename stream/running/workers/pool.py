"""The worker processes of one run, and the tasks on their way to them and back."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import Any

from stream.errors import DataError, SettingsError, Stopped
from stream.model.batches import Batch
from stream.model.positions import BatchPosition, InputPosition
from stream.running.children import Child, cannot_run, dumps
from stream.running.steps import Outcome
from stream.running.tokenizer import Identity
from stream.running.workers import worker
from stream.running.workers.slots import NUMBER_BYTES, Slot
from stream.running.workers.worker import Assignment, Report
from stream.threads import Job, Signal

log = logging.getLogger("stream")


@dataclass
class Task:
    """`positions` are those of its batches, which stay behind: each holds its raw records.

    It has `ended` when it `is_done`, or when a worker has died.
    """

    slot: int
    positions: list[BatchPosition | None]
    ended: Signal = field(default_factory=Signal)
    is_done: bool = False


class Pool:
    """One thread may `send` while another `receive`s. `accept` sees the tokenizer behind all results."""

    def __init__(self, accept: Callable[[Identity | None], None]) -> None:
        self._accept = accept
        self._held = ExitStack()
        self._free = deque[int]()
        self._tasks: dict[int, Task] = {}
        self._warned: set[str] = set()
        # Closing must not take a slot from under its user.
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._is_closed = self._is_broken = False

    def start(self, assignment: Assignment, count: int, variables: dict[str, str], most_tasks: int) -> Task:
        """No more than `most_tasks` may be under way. It sends the first, an empty one that shows a worker is ready."""
        with self._open(self._sending):
            *self._slots, shared = (self._held.enter_context(closing(Slot())) for _ in range(most_tasks + 1))
            try:
                shared.put(assignment)
            except OSError:
                raise
            except Exception as error:
                raise SettingsError(f"a function of yours cannot be sent to --workers: {error}") from error
            self._free += range(most_tasks)
            self._trials = assignment.trials()
            tasks, self._queue = os.pipe()
            self._held.callback(os.close, tasks)
            self._held.callback(os.close, self._queue)
            descriptors = [tasks, *(slot.descriptor for slot in (shared, *self._slots))]
            workers = [
                self._held.enter_context(closing(Child(worker.__name__, variables, descriptors))) for _ in range(count)
            ]
            for each in workers:
                each.send(dumps((tasks, shared, self._slots)))
            self._held.callback(Job("workers", lambda: self._watch(workers), holds_exit=False).join)
            self._held.callback(workers[0].kill)
        return self.send([Batch("")])

    def _watch(self, workers: list[Child]) -> None:
        """Until one of them ends, which ends them all."""
        with suppress(EOFError, OSError):
            while True:
                connection: Any
                for connection in wait([each.connection for each in workers]):
                    task = self._tasks[int.from_bytes(connection.recv_bytes())]
                    task.is_done = True
                    task.ended.set()
        self._is_broken = True
        for each in workers:
            each.kill()
        for task in list(self._tasks.values()):
            task.ended.set()

    def send(self, batches: list[Batch[Any]]) -> Task:
        sent = [batch.changed(progress=batch.progress and _STAND_IN) for batch in batches]
        expected = list(map(self._trials.expectation, sent))
        with self._open(self._sending):
            self._slots[number := self._free.popleft()].put(list(zip(sent, expected, strict=True)))
            task = self._tasks[number] = Task(number, [batch.progress for batch in batches])
            os.write(self._queue, number.to_bytes(NUMBER_BYTES))
        if self._is_broken:
            task.ended.set()
        return task

    def receive(self, task: Task) -> Outcome:
        """The results of a task that has ended, and the error that came after them."""
        with self._open(self._receiving):
            if not task.is_done:
                advice = "if memory ran out, lower --workers; a folder resumes from its last commit"
                raise DataError(f"a worker process was killed or crashed; {advice}")
            report: Report = self._slots[task.slot].get()
        del self._tasks[task.slot]
        self._free.append(task.slot)
        for warning in (each for each in report.warnings if each not in self._warned):
            self._warned.add(warning)
            log.warning("%s", warning)
        if report.results:
            self._accept(report.identity)
        placed = zip(task.positions, report.results, strict=False)
        return [_placed(position, result) for position, results in placed for result in results], report.error

    def close(self) -> None:
        self._is_closed = True
        with self._sending, self._receiving:
            self._held.close()

    @contextmanager
    def _open(self, lock: threading.Lock) -> Iterator[None]:
        with lock:
            if self._is_closed:
                raise Stopped
            try:
                yield
            except OSError as error:
                raise cannot_run(error) from error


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
