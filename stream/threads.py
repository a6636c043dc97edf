"""Threads, and queues that a thread or a coroutine on any event loop can wait on."""

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar

from stream.errors import DataError, Stopped

Item = TypeVar("Item")

# A source with nothing to give says so this often, with an empty item: no bytes, no frames or no records.
# That is the chance for whatever reads it to notice a stop or a deadline.
TICK = 0.05
# Each turn of an event loop gives up the GIL, and getting it back from the stages costs more than many bins.
_YIELD_SECONDS = 0.005
_DRAIN_BYTES = 256 << 10

# The engines that were loaded before this process was forked. A fork copies a thread pool without its threads, and
# work sent to such a pool never returns.
forked_engines: set[str] = set()
os.register_at_fork(after_in_child=lambda: forked_engines.update(sys.modules.keys() & {"fastokens", "tokenizers"}))

# Whether the run that this thread works for is being stopped. A Job takes it over from the thread that starts it.
run_is_stopping: ContextVar[Callable[[], bool]] = ContextVar("stopping", default=lambda: False)


@contextmanager
def stopped_by(stopping: Callable[[], bool]) -> Iterator[None]:
    """Once `stopping` is true, whatever is being listed or read at a URL raises Stopped."""
    token = run_is_stopping.set(stopping)
    try:
        yield
    finally:
        run_is_stopping.reset(token)


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Changes:
    """A condition variable for threads and coroutines alike. A coroutine that waits on it can be cancelled freely."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._wakers: list[Callable[[], None]] = []

    def announce(self) -> None:
        """Call it with the lock held."""
        self.lock.notify_all()
        while self._wakers:
            self._wakers.pop()()

    async def until(self, ready: Callable[[], object]) -> None:
        while True:
            with self.lock:
                if ready():
                    return
                event, wake = _event_and_waker()
                self._wakers.append(wake)
            try:
                await event.wait()
            finally:
                with self.lock, suppress(ValueError):
                    self._wakers.remove(wake)


def _event_and_waker() -> tuple[Any, Callable[[], None]]:
    """anyio's own `from_thread` would make the waking thread wait for this loop, which may be busy for long."""
    import anyio.lowlevel

    event, loop = anyio.Event(), anyio.lowlevel.current_token().native_token
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon  # type: ignore[attr-defined]

    def wake() -> None:
        with suppress(RuntimeError):  # The loop has ended.
            schedule(event.set)

    return event, wake


class Channel(Generic[Item]):
    """A queue from one producer to one consumer, bounded by the weight of what it holds.

    The producer ends it with `finish`. Anyone may `close` it, and the consumer then gets Stopped, since a stream that
    was cut short must never look complete.
    """

    def __init__(self, capacity: int, weigh: Callable[[Item], int]) -> None:
        self._capacity = capacity
        # Waking the producer for each small item would cost more than the item, so a full queue drains a little first.
        self._low_water = capacity - min(capacity // 4, _DRAIN_BYTES)
        self._is_full = False
        self._weigh = weigh
        self._weight = 0
        self._items: deque[tuple[Item, int]] = deque()
        self._changes = _Changes()
        self._closing = _Changes()  # Apart, so that what waits only for a close is not woken by every item.
        self._error: BaseException | None = None
        self._yield_due = 0.0
        self.finished = False
        self.closed = False

    def put(self, item: Item) -> None:
        """Add an item, then wait for room, so that a producer never holds a finished item beside a full queue."""
        with self._changes.lock:
            self._add(item)
            self._changes.lock.wait_for(self._has_room)

    async def send(self, item: Item) -> None:
        with self._changes.lock:
            self._add(item)
        await self._wait(self._has_room)

    def finish(self, error: BaseException | None = None) -> None:
        """End the stream. The consumer meets `error` after the items that came before it."""
        if isinstance(error, StopIteration | StopAsyncIteration):  # From a user's code. It would pass for the end.
            cause, error = error, RuntimeError(f"a function of yours raised {type(error).__name__}")
            error.__cause__ = cause
        with self._changes.lock:
            if not self.finished:
                self.finished, self._error = True, error
            self._changes.announce()

    def close(self) -> None:
        """Safe in a finalizer or a signal handler, which may interrupt any other method."""
        with self._changes.lock:
            self.closed = True
            self._changes.announce()
        with self._closing.lock:
            self._closing.announce()

    def fill(self, items: Iterable[Item]) -> None:
        """Be the producer: put all of `items`, then finish."""
        try:
            iterator = iter(items)
            try:
                for item in iterator:
                    self.put(item)
                    if self.closed:
                        break
            finally:
                getattr(iterator, "close", lambda: None)()
        except BaseException as error:
            self.finish(error)
        else:
            self.finish()

    async def pump(self, items: AsyncIterable[Item]) -> None:
        """The async `fill`. Closing the channel cancels it, wherever in `items` it is waiting."""
        import anyio

        async def cancel_when_closed() -> None:
            await self._closing.until(lambda: self.closed)
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(cancel_when_closed)
            try:
                iterator = aiter(items)
                try:
                    async for item in iterator:
                        await self.send(item)
                finally:
                    with anyio.CancelScope(shield=True):
                        await getattr(iterator, "aclose", anyio.lowlevel.checkpoint)()
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                self.finish(error)
            else:
                self.finish()
            finally:
                group.cancel_scope.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        with self._changes.lock:
            self._changes.lock.wait_for(self._has_news)
            return self._take(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        """Nothing is awaited once an item has been taken, so a cancellation cannot lose one."""
        await self._wait(self._has_news)
        with self._changes.lock:
            return self._take(StopAsyncIteration)

    def in_groups(self) -> Iterator[list[Item]]:
        """Be the consumer: yield all the items that there are, or none after a tick."""
        while True:
            with self._changes.lock:
                self._changes.lock.wait_for(self._has_news, TICK)
                items = [self._take(StopIteration) for _ in range(len(self._items))]
                if self.closed:
                    raise Stopped
                if not items and self.finished:
                    break
            yield items
        if self._error is not None:
            raise self._error

    @property
    def has_ended(self) -> bool:
        return self.closed or (self.finished and not self._items)

    def _has_news(self) -> bool:
        return bool(self._items) or self.finished or self.closed

    def _has_room(self) -> bool:
        return self.closed or not self._is_full

    async def _wait(self, ready: Callable[[], object]) -> None:
        if ready():
            await self.share_loop()
        await self._changes.until(ready)

    async def share_loop(self) -> None:
        """Notice a cancellation, and now and then let the loop's other tasks run."""
        import anyio.lowlevel

        if time.monotonic() < self._yield_due:
            await anyio.lowlevel.checkpoint_if_cancelled()
        else:
            await anyio.lowlevel.checkpoint()
            self._yield_due = time.monotonic() + _YIELD_SECONDS

    def _add(self, item: Item) -> None:
        if not self.closed:
            self._items.append((item, weight := self._weigh(item)))
            self._weight += weight
            self._is_full |= self._weight >= self._capacity
            self._changes.announce()

    def _take(self, end: type[Exception]) -> Item:
        if self.closed:
            raise Stopped
        if not self._items:
            raise end if self._error is None else self._error
        item, weight = self._items.popleft()
        self._weight -= weight
        if self._is_full and self._weight < self._low_water:
            self._is_full = False
            self._changes.announce()
        return item


class Pacer:
    """Spaces out a chore, so that it takes at most `share` of the time however long it comes to take."""

    def __init__(self, share: float, least_seconds: float = 0) -> None:
        self._share = share
        self._least_seconds = least_seconds
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._due = began + max(self._least_seconds, (time.monotonic() - began) / self._share)


def closing_async(items: Any) -> AbstractAsyncContextManager[Any]:
    return aclosing(items) if hasattr(items, "aclose") else nullcontext()


_running: "set[Job[Any]]" = set()


class Job(Generic[Item]):
    """Runs `work` in a daemon thread, since it may be stuck in a user's code, and hands over its result or exception.

    `stop` must make it end soon. It is called if the interpreter exits first.
    """

    def __init__(self, name: str, work: Callable[[], Item], stop: Callable[[], None] = lambda: None) -> None:
        self.stop = stop
        self.error: BaseException | None = None
        self._results: list[Item] = []
        self._changes = _Changes()
        self._thread = threading.Thread(
            target=self._run, args=([work], run_is_stopping.get()), name=f"streampack-{name}", daemon=True
        )
        _running.add(self)
        self._thread.start()

    def _run(self, work: list[Callable[[], Item]], stopping: Callable[[], bool]) -> None:
        run_is_stopping.set(stopping)
        try:
            self._results.append(work.pop()())
        except BaseException as error:
            self.error = error
        _running.discard(self)
        with self._changes.lock:
            self._changes.announce()

    def join(self, seconds: float | None = None) -> None:
        # Not Thread.join alone: once Ctrl-C has interrupted that, it takes the thread for ended.
        with self._changes.lock:
            has_ended = self._changes.lock.wait_for(lambda: self.has_ended, seconds)
        if has_ended:
            self._thread.join()

    @property
    def has_ended(self) -> bool:
        return bool(self._results) or self.error is not None

    async def ended(self) -> None:
        await self._changes.until(lambda: self.has_ended)
        self.join()

    def result(self) -> Item:
        self.join()
        if self.error is not None:
            raise self.error
        return self._results[0]


def pump_on_loop(loop_token: Any, items: Callable[[], AsyncIterable[Item]], channel: Channel[Item]) -> Job[None]:
    """Fill `channel` from a task of its own on another thread's event loop, outside all of that loop's scopes."""
    import anyio.from_thread

    async def pump() -> None:
        # Only the end of the loop cancels this task, and asyncio would log that as an unhandled error.
        with suppress(anyio.get_cancelled_exc_class()):
            await channel.pump(items())

    def wait_for_task() -> None:
        with suppress(BaseException):
            anyio.from_thread.run(pump, token=loop_token)
        channel.finish(DataError("your source or stage was cancelled, or its event loop has ended"))

    return Job("user", wait_for_task, channel.close)


@atexit.register
def _stop_threads() -> None:
    """A daemon thread that is still inside a native library would abort the interpreter's exit."""
    jobs = list(_running)
    for job in jobs:
        job.stop()
    deadline = time.monotonic() + 5
    for job in jobs:
        if job._thread.name != "streampack-user":
            job.join(max(0, deadline - time.monotonic()))


os.register_at_fork(after_in_child=_running.clear)
