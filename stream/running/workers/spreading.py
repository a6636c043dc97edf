"""The stage that stands for all those which run in workers, and the moment at which `auto` changes to it."""

import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from stream.model.batches import Batch
from stream.reading.packed import PackedSequence
from stream.running.run import Run
from stream.running.steps import Step, through
from stream.running.wiring import QUEUE_BYTES, queue
from stream.running.workers.sizing import Pace, affordable, free_memory, usable_cores
from stream.threads import Channel, Job

if TYPE_CHECKING:
    from stream.running.workers.pool import Task

log = logging.getLogger("stream")

Stage = AsyncGenerator[Batch[Any], None]

# Tasks are bounded by their slots. This bounds the empty batches between them.
_MOST_WAITING = 256


class Workers:
    """`count` processes that run the steps `names`."""

    def __init__(self, run: Run, names: tuple[str, ...], count: int) -> None:
        from stream.running.workers.pool import Pool

        self._run, self._names, self._count = run, names, count
        self._pool = Pool(run.accept)
        run.at_end.callback(self._pool.close)
        self._starting = Job("load", self._start)
        run.host.jobs.append(self._starting)

    @property
    def are_ready(self) -> bool:
        return self._starting.has_ended and (self._starting.error is not None or self._starting.result().done.done())

    def _start(self) -> "Task":
        from stream.running.workers.worker import Assignment

        run = self._run
        # What the workers do not run may be impossible to pickle.
        left_out: dict[str, Any] = {"prepare": "prepare", "transform": "parse", "normalize": "normalize"}
        changes = {option: None for option, step in left_out.items() if step not in self._names}
        files, engine = run.tokenizer_for_workers()
        own = partial(replace, tokenizer=files, engine=engine, after=None, **changes)
        assignment = Assignment(self._names, own(run.settings), {name: own(each) for name, each in run.sources.items()})
        if run.plan.mix:
            run.plan.mix.demand.widen(2 * self._count)
        # Other shards may be on the same machine.
        threads = max(1, usable_cores() // self._count) if run.settings.share[1] == 1 else 1
        return self._pool.start(assignment, self._count, threads)

    def stage(self, batches: Stage) -> Stage:
        inbox, wiring = queue(), self._run.wiring
        tasks = wiring.in_thread(
            "send", batches, lambda _: self._sent(inbox), inbox, Channel(_MOST_WAITING, lambda _: 1)
        )
        return wiring.in_thread("receive", tasks, self._received, Channel(_MOST_WAITING, lambda _: 1))

    def _sent(self, inbox: Channel[Batch[Any]]) -> Iterator["Task | Batch[Any]"]:
        """Small batches that are waiting go as one task. Those that are idle need none."""
        yield self._starting.result()
        steps = self._steps_before()
        for waiting in inbox.in_groups():
            group: list[Batch[Any]] = []
            weight = 0
            try:
                for batch in through(steps, waiting):
                    if not (batch.records or group):
                        yield batch
                        continue
                    group.append(batch)
                    if (weight := weight + batch.weight) >= QUEUE_BYTES:
                        full, group, weight = group, [], 0
                        yield self._pool.send(full)
            except Exception:  # What came before the fault is packed before it is reported.
                yield from [self._pool.send(group)] if group else []
                raise
            if group:
                yield self._pool.send(group)

    def _steps_before(self) -> list[Step]:
        run = self._run
        if "prepare" in self._names:
            return [partial(run.shapes, is_prepared=False)]
        return [run.steps.prepare(), run.shapes] if "parse" in self._names else []

    def _received(self, tasks: Iterator["Task | Batch[Any]"]) -> Iterator[Batch[Any]]:
        for task in tasks:
            yield from [task] if isinstance(task, Batch) else self._pool.receive(task)


async def when_they_pay(batches: Stage, run: Run, names: tuple[str, ...], alone: Callable[[Stage], Stage]) -> Stage:
    """Begins with the stages `alone`, and keeps to them while any workers start. So a short run costs nothing more."""
    began, pace = time.monotonic(), None
    workers: Workers | None = None
    is_decided = has_changed = False

    async def until_ready() -> Stage:
        nonlocal pace, workers, is_decided, has_changed
        try:
            async for batch in batches:
                yield batch
                if has_changed := bool(workers and workers.are_ready):
                    return
                if is_decided or not (run.packer.has_begun and any(run.shapes.known) and run.reader and batch.records):
                    continue
                pace = pace or Pace(time.monotonic() - began)
                if is_decided := pace.has_long_to_go(run.reader.bytes_read, run.reader.bytes_total):
                    count = _count(run, batch, pace.cores_used)
                    workers = Workers(run, names, count) if count else None
        finally:
            if not has_changed:
                await batches.aclose()

    async with aclosing(alone(until_ready())) as results:
        async for result in results:
            yield result
    if workers and has_changed:
        async with aclosing(workers.stage(batches)) as results:
            async for result in results:
                yield result


def _count(run: Run, batch: Batch[Any], cores_used: float) -> int:
    import multiprocessing

    if multiprocessing.current_process().daemon:  # Python lets it start none.
        return 0
    cores, tokenizer = usable_cores(), run.tokenizer()
    # Packed rows are taken apart as they are read, which leaves little to do.
    if cores_used > 0.9 * cores or isinstance(batch.records[0], PackedSequence):
        return 0
    is_text = all(shape in ("text", None) for shape in run.shapes.known)
    size = len(tokenizer.files.definition) if tokenizer else 0
    if count := affordable(cores, free_memory(), size, is_text=is_text):
        log.info("starting %d workers", count)
    return count
