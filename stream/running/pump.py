"""What makes plain async generators overlap: a thread for each one's work, and a task that draws from it ahead.

    stage --(task)--> queue --> next stage --(task)--> queue --> ...

The tasks belong to the run's one task group, so no generator yields inside a cancel scope, and `break` is safe.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, aclosing
from functools import partial
from types import TracebackType
from typing import Any, Generic, Protocol, Self, TypeVar

import anyio
from anyio.abc import TaskGroup

from stream.errors import Stopped
from stream.model.batches import Batch
from stream.running.host import Host
from stream.threads import Call, Handoff

Item = TypeVar("Item")
Given = TypeVar("Given", covariant=True)

# Items are handed over until so many bytes are waiting: one whole batch, or many small ones.
AHEAD_BYTES = 1 << 20


class Stream(Protocol[Given]):
    """What a stage takes and gives: an async generator, or one that is drawn from ahead."""

    def __aiter__(self) -> AsyncIterator[Given]: ...

    async def aclose(self) -> None: ...


def weight(item: Any) -> int:
    """About the bytes that a Batch or Bins holds. Anything else is small."""
    if isinstance(item, Batch):
        return 4096 + max(item.weight, 64 * len(item.lines))
    return 4096 + (item.input_ids.nbytes if hasattr(item, "input_ids") else 0)


class Ahead(Generic[Item]):
    """The items of a stage, drawn by a task of `group` while fewer than `capacity` bytes of them are waiting.

    A failure comes after the items that came before it. After `close` comes Stopped, since a stream that was cut short
    must never look complete.
    """

    def __init__(self, group: TaskGroup, items: Stream[Item], capacity: int) -> None:
        self._waiting: deque[tuple[Item, int]] = deque()
        self._room = capacity
        # Only one side can be waiting for the other, so one event serves both.
        self._change: anyio.Event | None = None
        self._has_ended = False
        self._error: BaseException | None = None
        self._scope = anyio.CancelScope()
        group.start_soon(self._pump, items)

    async def _pump(self, items: Stream[Item]) -> None:
        with self._scope:
            try:
                async with aclosing(items):
                    async for item in items:
                        self._waiting.append((item, size := weight(item)))
                        self._room -= size
                        del item  # Or it would be held while the next is made.
                        self._notify()
                        while self._room <= 0:
                            await self._changed()
            except BaseException as error:  # It reaches the consumer as itself, and not within a group.
                self._error = error
        self._has_ended = True
        self._notify()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        while not (self._waiting or self._has_ended or self._scope.cancel_called):
            await self._changed()
        if self._scope.cancel_called:
            raise Stopped
        if self._waiting:
            return self._take()
        raise StopAsyncIteration if self._error is None else self._error

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting) and not self._scope.cancel_called

    def with_waiting(self, first: Item) -> list[Item]:
        items, enough = [first], self._room + AHEAD_BYTES - weight(first)
        while self._room < enough and self.has_waiting:
            items.append(self._take())
        return items

    def _take(self) -> Item:
        item, size = self._waiting.popleft()
        self._room += size
        self._notify()
        return item

    async def _changed(self) -> None:
        self._change = self._change or anyio.Event()
        await self._change.wait()

    def _notify(self) -> None:
        if self._change:
            self._change.set()
            self._change = None

    def close(self) -> None:
        """Cancels the task, which closes the stage."""
        self._scope.cancel()
        self._waiting.clear()
        self._notify()

    async def aclose(self) -> None:
        self.close()


def with_waiting(first: Item, items: Stream[Item]) -> list[Item]:
    """Going to a thread and back costs more than a small file does, so small items that are waiting go together."""
    return items.with_waiting(first) if isinstance(items, Ahead) else [first]


def has_waiting(items: Stream[Item]) -> bool:
    return isinstance(items, Ahead) and items.has_waiting


class StageThread:
    """Does one stage's work, in order. A cancelled stage does not wait for it: the host does.

    anyio's pool would move the work from thread to thread, while users' functions and engines keep things for each.
    """

    def __init__(self, name: str, host: Host) -> None:
        self._is_lent = name in host.lent_threads
        self._calls = host.lent_threads[name] if self._is_lent else host.start_thread(name)
        self._entered = ExitStack()
        self._drawn: Handoff[Any] | None = None

    def begin(self, work: Callable[..., Item], *arguments: Any) -> Call[Item]:
        self._calls.put(call := Call(partial(work, *arguments)))
        return call

    async def call(self, work: Callable[..., Item], *arguments: Any) -> Item:
        call = self.begin(work, *arguments)
        await call.ended.awaited()
        return call.result()

    async def enter(self, make: Callable[[], AbstractContextManager[Item]]) -> Item:
        """It is left in this thread too, when the stage ends."""
        return await self.call(lambda: self._entered.enter_context(make()))

    def draw(self, items: Iterable[Item], is_pause: Callable[[Item], bool] | None = None) -> AsyncIterator[Item]:
        """The items of a generator that may be endless, as they come. If the stage ends first, that is closed."""
        self._drawn = handoff = Handoff[Item](AHEAD_BYTES, weight, is_pause)
        self._calls.put(Call(partial(handoff.fill, items), handoff.close))
        return handoff

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._drawn:
            self._drawn.close()
        leaving = self.begin(self._entered.__exit__, kind, error, trace)
        if not self._is_lent:
            self._calls.put(None)
        await leaving.ended.awaited()
        leaving.result()
