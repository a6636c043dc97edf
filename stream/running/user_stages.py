"""A user's own stage: the rules on which accounting and resuming rest, and the loop on which it runs."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import aclosing
from typing import Any

import anyio
from anyio.abc import TaskGroup

from stream.errors import SettingsError
from stream.model.batches import Batch
from stream.running.pump import AHEAD_BYTES, Stream, weight
from stream.settings import UserStage
from stream.threads import TICK, Handoff, closing_async, pump_on_loop

_MOST_IDLE_BATCHES = 200


class RoundWait:
    """After a round of a sample only empty batches come, until `pack` has had all before them. That may be never."""

    def __init__(self) -> None:
        self._idle: int | None = None

    def see(self, batch: Batch[Any]) -> None:
        if batch.origin and batch.origin.ends_round:
            self._idle = 0
        elif batch.progress:
            self._idle = None
        elif self._idle is not None:
            self._idle += 1
            if self._idle > _MOST_IDLE_BATCHES:
                cause = "a sample goes on only once `pack` has had every batch so far, even the empty ones"
                raise SettingsError(f"{cause}; let all through when an empty one comes, or pass --take start")

    def restart(self) -> None:
        """A batch has been let through."""
        self._idle = self._idle and 0


def checked(stage: UserStage, after: str) -> Callable[[Any], AsyncGenerator[Any, None]]:
    """`stage`, but it fails if it loses, repeats or reorders anything. It may hold items back for a while."""
    advice = (
        "changed only through .filter() and .map()"
        if after != "pack"
        else "with the same lengths, sources and number of trained tokens"
    )
    broken = f"a stage after {after!r} must yield each item that it gets, even an empty one, in order and {advice}"

    async def run(items: AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
        owed: deque[tuple[Any, ...]] = deque()
        has_ended, wait = False, RoundWait()

        async def given() -> AsyncGenerator[Any, None]:
            nonlocal has_ended
            async for item in items:
                owed.append(_identity(item))
                if isinstance(item, Batch):
                    wait.see(item)
                yield item
            has_ended = True

        async with closing_async(items), aclosing(given()) as ours:
            results: Any = stage(ours)
            if not isinstance(results, AsyncIterable):
                getattr(results, "close", lambda: None)()
                raise SettingsError(f"a stage after {after!r} must be an async generator function")
            async with closing_async(results):
                async for result in results:
                    if not owed or _identity(result) != owed.popleft():
                        raise SettingsError(broken)
                    wait.restart()
                    yield result
        if owed or not has_ended:
            raise SettingsError(broken)

    return run


async def on_loop(
    loop_token: Any, stage: Callable[[Any], AsyncIterable[Any]], items: Stream[Any], group: TaskGroup
) -> AsyncGenerator[Any, None]:
    """What `stage` makes of `items`, in a task on another loop. A task of `group` draws them for it."""
    inbox, outbox = Handoff[Any](AHEAD_BYTES, weight), Handoff[Any](AHEAD_BYTES, weight)
    group.start_soon(inbox.pump, items)
    job = pump_on_loop(loop_token, lambda: stage(inbox), outbox)
    try:
        async for result in outbox:
            yield result
    finally:
        outbox.close()
        inbox.close()
        # The user's loop may be blocked in waiting for this very run to end.
        with anyio.move_on_after(10 * TICK, shield=True):
            await job.joined()


def _identity(item: Any) -> tuple[Any, ...]:
    """What no stage may change."""
    if isinstance(item, Batch):
        return (
            item.progress,
            item.origin,
            item.held_out,
            item.file,
            sorted([*item.lines, *(reject.line for reject in item.rejects)]),
            len(item.lines) - len(item.records),
        )
    if hasattr(item, "seq_lengths") and hasattr(item, "bounds"):
        trained = None if item.loss_mask is None else int(item.loss_mask.sum())
        sizes = list(item.bounds), item.seq_lengths.tolist(), len(item.input_ids), trained
        return *sizes, list(item.sources or ()), item.layout, item.flushed, item.held_out, item.held_out_of
    return (None,)
