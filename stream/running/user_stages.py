"""Holds a user's own stage to the rules on which accounting and resuming rest."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from typing import Any

from stream.errors import SettingsError
from stream.model.batches import Batch
from stream.settings import UserStage
from stream.threads import closing_async


def transformed(batch: Batch[Any], transform: Any) -> Batch[Any]:
    if transform is None or not batch.records:
        return batch
    count, changed = len(batch.records) + len(batch.rejects), transform(batch)
    if not isinstance(changed, Batch) or len(changed.records) + len(changed.rejects) != count:
        raise SettingsError("transform must return its batch, changed only through .filter() and .map()")
    return changed.changed(progress=batch.progress)


def checked(stage: UserStage, after: str) -> UserStage:
    """`stage`, but it fails if it loses, repeats or reorders anything. It may hold back as many items as it likes."""
    advice = (
        "changed only through .filter() and .map()"
        if after != "pack"
        else "with the same lengths, sources and number of trained tokens"
    )
    broken = f"a stage after {after!r} must yield each item that it gets, even an empty one, in order and {advice}"

    async def run(items: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        owed: deque[tuple[Any, ...]] = deque()
        has_ended = False

        async def given() -> AsyncGenerator[Any, None]:
            nonlocal has_ended
            async for item in items:
                owed.append(_identity(item))
                yield item
            has_ended = True

        async with aclosing(given()) as ours:
            results: Any = stage(ours)
            if not isinstance(results, AsyncIterable):
                getattr(results, "close", lambda: None)()
                raise SettingsError(f"a stage after {after!r} must be an async generator function")
            async with closing_async(results):
                async for result in results:
                    if not owed or _identity(result) != owed.popleft():
                        raise SettingsError(broken)
                    yield result
        if owed or not has_ended:
            raise SettingsError(broken)

    return run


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
        return *sizes, list(item.sources or ()), item.layout, item.flushed, item.held_out
    return (None,)
