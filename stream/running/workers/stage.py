"""The two stages that stand for all those which run in workers, and the moment at which `auto` changes to them."""

import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from stream.model.batches import Batch, Step
from stream.reading.packed import PackedSequence
from stream.running.pump import StageThread, Stream, with_waiting
from stream.running.run import Run
from stream.running.sizing import Pace, affordable, free_memory, thread_variables, usable_cores
from stream.running.steps import outcome_of
from stream.threads import Job

if TYPE_CHECKING:
    from stream.running.workers.pool import Task

log = logging.getLogger("stream")

Batches = Stream[Batch[Any]]

# One task for a worker to work on, and one for it to go on with.
_TASKS_EACH = 2
_SMALL_BYTES, _MANY_INPUTS = 64 << 10, 100


class Workers:
    """`count` processes that run the steps `names`. They start at once, and are ended by `at_end`."""

    def __init__(self, run: Run, names: Iterable[str], count: int, at_end: ExitStack) -> None:
        from stream.running.workers.pool import Pool

        self._run, self._names, self._count = run, tuple(names), count
        self._pool = Pool(run.tokenizer.accept)
        at_end.callback(self._pool.close)
        # The first task, which only shows that a worker is ready, is already under way.
        self._room = anyio.Semaphore(_TASKS_EACH * count - 1)
        self._starting = Job("load", self._start)
        run.host.jobs.append(self._starting)

    @property
    def are_ready(self) -> bool:
        """Never, if they could not start. The run then goes on without them."""
        starting = self._starting
        return starting.ended.is_set and starting.error is None and starting.result().is_done

    def _start(self) -> "Task":
        from stream.running.workers.worker import Assignment

        run = self._run
        # What the workers do not run may be impossible to pickle.
        left_out: dict[str, Any] = {"prepare": "prepare", "transform": "parse", "normalize": "normalize"}
        changes = {option: None for option, step in left_out.items() if step not in self._names}
        files, engine = run.tokenizer.for_workers()
        own = partial(replace, tokenizer=files, engine=engine, after=None, **changes)
        sources = {name: own(each) for name, each in run.steps.sources.items()}
        run.reader.demand.widen(_TASKS_EACH * self._count)
        # Other shards may be on the same machine.
        cores = run.host.cores or (usable_cores() if run.settings.share[1] == 1 else 1)
        threads = thread_variables(max(1, cores // self._count), overrides=bool(run.host.cores))
        assignment = Assignment(self._names, own(run.settings), sources)
        return self._pool.start(assignment, self._count, threads, _TASKS_EACH * self._count)

    async def send(self, batches: Batches) -> AsyncGenerator["Task | Batch[Any]", None]:
        """Small batches that are waiting go as one task. Those without records need none."""
        async with aclosing(batches), StageThread("send", self._run.host) as thread:
            await self._starting.joined()
            yield self._starting.result()
            steps = await thread.call(self._steps_before)
            async for first in batches:
                waiting = with_waiting(first, batches)
                if not any(batch.records for batch in waiting):
                    for batch in waiting:
                        yield batch
                    continue
                ready, error = await thread.call(outcome_of, steps, waiting)
                await self._room.acquire()
                yield await thread.call(self._pool.send, ready)
                if error is not None:
                    raise error

    def _steps_before(self) -> list[Step]:
        run = self._run
        if "prepare" in self._names:
            return [partial(run.shapes, is_prepared=False)]
        return [run.steps.prepare(), run.shapes] if "parse" in self._names else []

    async def receive(self, tasks: Stream["Task | Batch[Any]"]) -> AsyncGenerator[Batch[Any], None]:
        async with aclosing(tasks), StageThread("receive", self._run.host) as thread:
            async for task in tasks:
                if isinstance(task, Batch):
                    yield task
                    continue
                await task.ended.awaited()
                results, error = await thread.call(self._pool.receive, task)
                self._room.release()
                for result in results:
                    yield result
                if error is not None:
                    raise error


async def with_workers_once_they_pay(
    raw: Batches,
    run: Run,
    here: Callable[[Batches], Batches],
    start: Callable[[int], Workers],
    there: Callable[[Workers, Batches], Batches],
) -> AsyncGenerator[Batch[Any], None]:
    """Begins with the stages `here`, and keeps to them while any workers start. So a short run costs nothing more."""
    switch = _Switch(run, start)
    async with aclosing(raw):
        async with aclosing(here(switch.until_ready(raw))) as results:
            async for result in results:
                switch.has_results = True
                yield result
        if switch.ready_workers:
            async with aclosing(there(switch.ready_workers, raw)) as results:
                async for result in results:
                    yield result


class _Switch:
    """Watches the raw batches go by, and starts workers if the run has long to go."""

    def __init__(self, run: Run, start: Callable[[int], Workers]) -> None:
        self._run = run
        self._start = start
        self._began = time.monotonic()
        self._pace: Pace | None = None
        self._is_decided = False
        # So the tokenizer has loaded.
        self.has_results = False
        self.ready_workers: Workers | None = None

    async def until_ready(self, raw: Batches) -> AsyncGenerator[Batch[Any], None]:
        workers = None
        async for batch in raw:
            yield batch
            workers = workers or self._started(batch)
            if workers and workers.are_ready:
                self.ready_workers = workers
                return

    def _started(self, batch: Batch[Any]) -> Workers | None:
        run = self._run
        if self._is_decided or not (self.has_results and any(run.shapes.known) and batch.records):
            return None
        # This process joins the small batches of many texts, which costs it less than sending each would.
        if _is_text(run) and batch.weight < _SMALL_BYTES and len(run.plan.schedule.listed) > _MANY_INPUTS:
            return None
        self._pace = self._pace or Pace(time.monotonic() - self._began)
        self._is_decided = self._pace.has_long_to_go(run.reader.meter.bytes_read, run.reader.meter.bytes_total)
        count = _count(run, batch, self._pace.cores_used) if self._is_decided else 0
        return self._start(count) if count else None


def _is_text(run: Run) -> bool:
    return all(shape in ("text", None) for shape in run.shapes.known)


def _count(run: Run, batch: Batch[Any], cores_used: float) -> int:
    import multiprocessing

    if multiprocessing.current_process().daemon:  # Such as a DataLoader's worker, which has others beside it.
        return 0
    cores, tokenizer = run.host.cores or usable_cores(), run.tokenizer.get()
    # Packed rows are taken apart as they are read, which leaves little to do.
    if cores_used > 0.9 * cores or isinstance(batch.records[0], PackedSequence):
        return 0
    size = len(tokenizer.files.definition) if tokenizer else 0
    if count := affordable(cores, free_memory(), size, is_text=_is_text(run)):
        log.info("starting %d workers", count)
    return count
