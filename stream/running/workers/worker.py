"""What runs in a worker process."""

import logging
import os
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from typing import Any

from stream.model.batches import Batch, Step
from stream.running.children import note_traceback
from stream.running.steps import Steps, through
from stream.running.tokenizer import Identity, identity_of
from stream.running.workers.slots import NUMBER_BYTES, Slot
from stream.running.workers.trials import Trials
from stream.settings import Settings
from stream.tokenizer.loading import begin_loading


@dataclass(frozen=True)
class Assignment:
    """The steps that each worker runs, and all that it needs to make them."""

    names: tuple[str, ...]
    settings: Settings
    sources: dict[str, Settings]

    def trials(self) -> Trials:
        return Trials(self.names, self.settings, self.sources)


@dataclass
class Report:
    """For each batch of a task, the batches that came of it. An `error` came after the last of them."""

    results: list[list[Batch[Any]]] = field(default_factory=list)
    error: BaseException | None = None
    identity: Identity | None = None
    warnings: list[str] = field(default_factory=list)


class _Worker:
    def __init__(self, assignment: Slot, slots: list[Slot]) -> None:
        self._slots = slots
        self._logged = BufferingHandler(2**31)
        logging.getLogger("stream").addHandler(self._logged)
        self._identity: Identity | None = None
        self._failure: BaseException | None = None
        try:
            self._begin(assignment.copy())
        except BaseException as error:  # The pool would only say that a worker has died.
            self._failure = error

    def _begin(self, given: Assignment) -> None:
        loading = begin_loading(given.settings)
        maker = Steps(given.settings, given.sources, loading.result)
        self._steps: list[Step] = [getattr(maker, name)() for name in given.names]
        self._identity = identity_of(loading.result(), given.settings)
        self._trials = given.trials()

    def work(self, number: int) -> None:
        report, slot = Report(identity=self._identity), self._slots[number]
        try:
            if self._failure:
                raise self._failure
            for batch, expected in slot.get():
                self._trials.require(batch, expected)
                report.results.append([])
                report.results[-1].extend(through(self._steps, [batch]))
        except BaseException as error:
            report.error = error
        failures = [each.origin.failure for results in report.results for each in results if each.origin]
        for failure in (report.error, *failures):
            note_traceback(failure)
        report.warnings = [record.getMessage() for record in self._logged.buffer]
        self._logged.flush()
        slot.put(report)


def main(run: Connection) -> None:
    """All workers take the numbers of slots from one pipe. Each replaces a slot's batches by their Report."""
    os.dup2(2, 1)  # The run's stdout may be its bins.
    tasks, assignment, slots = run.recv()
    worker = _Worker(assignment, slots)
    while number := os.read(tasks, NUMBER_BYTES):
        worker.work(int.from_bytes(number))
        run.send_bytes(number)
