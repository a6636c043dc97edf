"""The stages, in the order in which data flows. Each is a plain async generator that does its work in its own thread.

`chain.py` makes them overlap in a run, and `stream.stages` gives them to users one by one.
"""

from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, closing
from typing import TYPE_CHECKING, Any, Protocol

from stream.errors import Stopped
from stream.model.batches import Batch, Step
from stream.model.joined import Joined
from stream.model.records import Sequence
from stream.reading.packed import as_json
from stream.running.host import Host
from stream.running.pump import StageThread, Stream, has_waiting, with_waiting
from stream.running.run import Run
from stream.running.state import State
from stream.running.steps import Outcome, outcome_of, through
from stream.running.warnings import Warnings
from stream.settings import StageName
from stream.threads import Call

if TYPE_CHECKING:
    from stream.model.bins import Bins

Batches = Stream[Batch[Any]]


class Output(Protocol):
    """A file, stdout or a folder. It is a context, and one that is left without a `commit` is not complete."""

    def write(self, bins: "Bins") -> None: ...

    def commit(self) -> None: ...


async def read(run: Run, *, for_user: bool) -> AsyncGenerator[Batch[Any], None]:
    """Raw records. A user's stage expects them as JSON, even where they were packed rows."""
    batches = run.reader.batches
    async with StageThread("read", run.host) as thread:
        async for batch in thread.draw(as_json(batches) if for_user else batches, _is_idle):
            yield batch


def _is_idle(batch: Batch[Any]) -> bool:
    return not (batch.file or batch.lines or batch.origin)


def parse(batches: Batches, run: Run) -> Batches:
    return _applied("parse", lambda: [run.steps.prepare(), run.shapes, run.steps.parse()], batches, run)


def normalize(batches: Batches, run: Run) -> Batches:
    if not any(each.settings.normalize for each in run.plan.sources):
        return batches
    return _applied("normalize", lambda: [run.steps.normalize()], batches, run)


def tokenize(batches: Batches, run: Run) -> Batches:
    return _applied("tokenize", lambda: [run.steps.tokenize()], batches, run, opens=True)


def fit(batches: Batches, run: Run) -> Batches:
    return _applied("fit", lambda: [run.steps.fit()], batches, run)


# Each depends on its batch alone, so worker processes can stand in for any stretch of them.
PURE_STAGES: dict[StageName, Callable[[Batches, Run], Batches]] = {
    "parse": parse,
    "normalize": normalize,
    "tokenize": tokenize,
    "fit": fit,
}


async def _applied(
    name: str, make_steps: Callable[[], list[Step]], batches: Batches, run: Run, *, opens: bool = False
) -> AsyncGenerator[Batch[Any], None]:
    """One that `opens` begins with an empty batch, which shows that it is ready before any input has come."""
    async with aclosing(batches), StageThread(name, run.host) as thread:
        steps = await thread.call(make_steps)
        if opens:
            for result in await thread.call(lambda: list(through(steps, [Batch("")]))):
                yield result
        under_way: deque[Call[Outcome]] = deque()
        async for batch in batches:
            if not (batch.file or batch.lines or under_way):  # It only says that the source is idle.
                yield batch
                continue
            under_way.append(thread.begin(outcome_of, steps, with_waiting(batch, batches)))
            del batch
            # A batch that is waiting goes to the thread first, so that this never stands idle between two.
            while len(under_way) > has_waiting(batches):
                await under_way[0].ended.awaited()
                results, error = under_way.popleft().result()
                while results:
                    yield results.pop(0)
                if error is not None:
                    raise error


async def apart(batches: Batches) -> AsyncGenerator[Batch[Any], None]:
    """For all but `fit` and `pack`, which alone can take a batch that `tokenize` has joined."""
    async with aclosing(batches):
        async for batch in batches:
            for part in batch.apart() if isinstance(batch, Joined) else [batch]:
                yield part


async def pack(batches: Stream[Batch[Sequence]], run: Run, state: State) -> "AsyncGenerator[Bins, None]":
    """Complete bins, and an empty `Bins` where batches complete none. A stop takes effect here, between two of them."""
    stats, warnings = state.stats, Warnings(run.plan)

    def packed(fitted: list[Batch[Sequence]]) -> "Iterator[Bins]":
        given = [each for batch in fitted for each in state.as_taken(batch)]
        try:
            for batch in given:
                warnings.watch(batch)
                if state.feed(batch) or batch is given[-1] or stats.ended_by:
                    yield from until_stopped(state.gathered())
                if stats.ended_by:
                    return
                run.report(stats)
                raise_if_stopped()
        except Exception:
            yield from until_stopped(state.gathered(even_empty=False))
            raise

    def rest() -> "Iterator[Bins]":
        yield from until_stopped(state.finish())
        warnings.finish(stats)
        run.report(stats)

    def until_stopped(runs: "Iterator[Bins]") -> "Iterator[Bins]":
        for bins in runs:
            yield bins
            raise_if_stopped()

    def raise_if_stopped() -> None:
        if run.host.stop.is_set:
            raise Stopped

    async with StageThread("pack", run.host) as thread:
        await thread.enter(lambda: closing(state))
        async with aclosing(batches):
            async for batch in batches:
                async for bins in thread.draw(packed(with_waiting(batch, batches))):
                    yield bins
                if stats.ended_by:
                    break
        async for bins in thread.draw(rest()):
            yield bins


async def write(
    runs: "Stream[Bins]", open_output: Callable[[], AbstractContextManager[Output]], host: Host
) -> "AsyncGenerator[Bins, None]":
    """The same bins, once they are written."""

    def written(waiting: "list[Bins]") -> None:
        for bins in waiting:
            output.write(bins)

    async with aclosing(runs), StageThread("write", host) as thread:
        output = await thread.enter(open_output)
        async for first in runs:
            await thread.call(written, waiting := with_waiting(first, runs))
            for bins in waiting:
                yield bins
        await thread.call(output.commit)
