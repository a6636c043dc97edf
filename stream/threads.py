"""What crosses between threads: a signal, a call, and a stream of items. Each can be awaited on any event loop.

anyio has no such things that a plain thread can wait for, or that a signal's handler may set. Within a run's own loop,
stages hand over through an `Ahead` instead: see `running/pump.py`.
"""

import atexit
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext, suppress
from contextvars import Context, ContextVar
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, Self, TypeVar

from stream.errors import DataError, Stopped

Item = TypeVar("Item")

# A source with nothing to give says so this often, with an empty item: no bytes, no frames or no records.
# That is the chance for whatever reads it to notice a stop or a deadline.
TICK = 0.05
# Each turn of an event loop gives up the GIL, and getting it back from the stages costs more than many bins.
_TURN_SECONDS = 0.005
_GROUP_SECONDS = 0.02
_EXIT_SECONDS = 5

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


class Signal:
    """An event for threads and coroutines alike. It has no lock, so a finalizer or a signal's handler may set it."""

    def __init__(self) -> None:
        self.is_set = False
        self._wakers: set[Callable[[], object]] = set()

    def set(self) -> None:
        self.is_set = True
        for wake in self._wakers.copy():
            wake()

    def clear(self) -> None:
        self.is_set = False

    def wait(self, seconds: float | None = None) -> None:
        """It looks up now and then, since a Ctrl-C that comes just as a thread goes to sleep does not wake it."""
        woken, deadline = SimpleQueue[None](), time.monotonic() + (math.inf if seconds is None else seconds)
        with self._waking(partial(woken.put, None)):
            while not self.is_set and (left := deadline - time.monotonic()) > 0:
                with suppress(Empty):
                    woken.get(timeout=min(left, 4 * TICK))

    async def awaited(self) -> None:
        """anyio's own `from_thread` would make the setting thread wait for this loop, which may be busy for long."""
        import anyio.lowlevel

        event, loop = anyio.Event(), anyio.lowlevel.current_token().native_token
        schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon  # type: ignore[attr-defined]

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has ended.
                schedule(event.set)

        with self._waking(wake):
            if not self.is_set:
                await event.wait()

    @contextmanager
    def _waking(self, wake: Callable[[], object]) -> Iterator[None]:
        self._wakers.add(wake)
        try:
            yield
        finally:
            self._wakers.discard(wake)


class Call(Generic[Item]):
    """Work that one thread does and others wait for.

    An exit of the interpreter would abort if it found a thread inside a native library. So for work that `holds_exit`,
    it calls `stop` and waits a little.
    """

    def __init__(
        self, work: Callable[[], Item], stop: Callable[[], None] = lambda: None, *, holds_exit: bool = True
    ) -> None:
        self.stop = stop
        self._holds_exit = holds_exit
        self.ended = Signal()
        self.error: BaseException | None = None
        self._work = work

    def run(self) -> None:
        if self._holds_exit:
            _under_way.add(self)
        try:
            self._result = self._work()
        except BaseException as error:
            self.error = error
        del self._work
        _under_way.discard(self)
        self.ended.set()

    def result(self) -> Item:
        self.ended.wait()
        if self.error is not None:
            raise self.error
        return self._result


_under_way: set[Call[Any]] = set()
os.register_at_fork(after_in_child=_under_way.clear)


@atexit.register
def _stop_calls() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    while (calls := _under_way.copy()) and time.monotonic() < deadline:
        for call in calls:
            call.stop()
        calls.pop().ended.wait(TICK)


class Job(Call[Item]):
    """A call in a thread of its own. That is a daemon, since it may be stuck in a user's code."""

    def __init__(
        self, name: str, work: Callable[[], Item], stop: Callable[[], None] = lambda: None, *, holds_exit: bool = True
    ) -> None:
        super().__init__(work, stop, holds_exit=holds_exit)
        (context := Context()).run(run_is_stopping.set, run_is_stopping.get())
        self._thread = threading.Thread(target=partial(context.run, self.run), name=f"streampack-{name}", daemon=True)
        self._thread.start()

    def join(self, seconds: float | None = None) -> None:
        # Not Thread.join alone: once Ctrl-C has interrupted that, it takes the thread for ended.
        self.ended.wait(seconds)
        if self.ended.is_set:
            self._thread.join()

    async def joined(self) -> None:
        await self.ended.awaited()
        self.join()


class Handoff(Generic[Item]):
    """Items on their way from one producer to one consumer, who takes all that are waiting. It is bounded by weight.

    The producer ends it with `finish`. Anyone may `close` it, and the consumer then gets Stopped, since a stream that
    was cut short must never look complete. If it is told which item `is_pause`, an async consumer gets the items in
    groups: at a pause, once they fill it, or `_GROUP_SECONDS` after the last group.
    """

    def __init__(
        self, capacity: int, weigh: Callable[[Item], int], is_pause: Callable[[Item], bool] | None = None
    ) -> None:
        self._is_pause = is_pause
        self._next_take = 0.0
        self._capacity = capacity
        self._weigh = weigh
        self._lock = threading.Lock()
        self._items: list[Item] = []
        self._weight = 0
        self._in_hand: deque[Item] = deque()
        self._is_finished = False
        self._error: BaseException | None = None
        self._news, self._urgent, self._room, self._closed = Signal(), Signal(), Signal(), Signal()

    def fill(self, items: Iterable[Item]) -> None:
        """Be the producer, and close `items` at the end."""
        try:
            iterator = iter(items)
            try:
                for item in iterator:
                    while self._is_full():
                        self._room.wait()
                    if not self._add(item):
                        break
            finally:
                getattr(iterator, "close", lambda: None)()
        except BaseException as error:
            self.finish(error)
        self.finish()

    async def pump(self, items: AsyncIterable[Item]) -> None:
        """The async `fill`. Closing the handoff cancels it, wherever in `items` it is waiting."""
        import anyio

        async def cancel_when_closed() -> None:
            await self._closed.awaited()
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(cancel_when_closed)
            try:
                await self._draw(aiter(items))
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                self.finish(error)
            self.finish()
            group.cancel_scope.cancel()

    async def _draw(self, items: Any) -> None:
        import anyio

        turns = Turns()
        try:
            async for item in items:
                while self._is_full():
                    await self._room.awaited()
                self._add(item)
                await turns.offer()
        finally:
            if hasattr(items, "aclose"):
                with anyio.CancelScope(shield=True):
                    await items.aclose()

    def finish(self, error: BaseException | None = None) -> None:
        """Only the first call counts. The consumer meets `error` after the items that came before it."""
        if isinstance(error, StopIteration | StopAsyncIteration):  # From a user's code. It would pass for the end.
            cause, error = error, RuntimeError(f"a function of yours raised {type(error).__name__}")
            error.__cause__ = cause
        with self._lock:
            if not self._is_finished:
                self._is_finished, self._error = True, error
        self._urgent.set()
        self._news.set()

    def close(self) -> None:
        for signal in (self._closed, self._urgent, self._news, self._room):
            signal.set()

    def take(self, seconds: float | None = None) -> list[Item] | None:
        """The items that are waiting, once there are any or `seconds` have passed. None at the end."""
        while (items := self._taken()) == []:
            self._news.wait(seconds)
            if not self._news.is_set:
                break
        return items

    async def receive(self) -> list[Item] | None:
        """The async `take`. Nothing is awaited once items have been taken, so a cancellation cannot lose one."""
        import anyio

        if not (self._is_finished or self._closed.is_set) and (early := self._next_take - time.monotonic()) > 0:
            with anyio.move_on_after(early):
                await self._urgent.awaited()
        while (items := self._taken()) == []:
            await self._news.awaited()
        self._next_take = time.monotonic() + _GROUP_SECONDS if self._is_pause else 0
        return items

    def in_groups(self) -> Iterator[list[Item]]:
        """Be the consumer: yield all the items that there are, or none after a tick."""
        while (items := self.take(TICK)) is not None:
            yield items

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        """Be the consumer, item by item."""
        if not self._in_hand:
            self._in_hand += await self.receive() or ()
        if not self._in_hand:
            raise StopAsyncIteration
        return self._in_hand.popleft()

    # Each side clears its signal before it looks, so that no change goes unnoticed.

    def _is_full(self) -> bool:
        self._room.clear()
        return self._weight >= self._capacity and not self._closed.is_set

    def _add(self, item: Item) -> bool:
        with self._lock:
            self._items.append(item)
            self._weight += self._weigh(item)
        if self._is_pause and (self._weight >= self._capacity or self._is_pause(item)):
            self._urgent.set()
        if not self._news.is_set:
            self._news.set()
        return not self._closed.is_set

    def _taken(self) -> list[Item] | None:
        self._news.clear()
        self._urgent.clear()
        if self._closed.is_set:
            raise Stopped
        with self._lock:
            items, self._items, self._weight, is_finished = self._items, [], 0, self._is_finished
        self._room.set()
        if items or not is_finished:
            return items
        if self._error is not None:
            raise self._error
        return None


def pump_on_loop(loop_token: Any, items: Callable[[], AsyncIterable[Item]], handoff: Handoff[Item]) -> Job[None]:
    """Fill `handoff` from a task of its own on another thread's event loop, outside all of that loop's scopes."""
    import anyio.from_thread

    async def pump() -> None:
        # Only the end of the loop cancels this task, and asyncio would log that as an unhandled error.
        with suppress(anyio.get_cancelled_exc_class()):
            await handoff.pump(items())

    def wait_for_task() -> None:
        with suppress(BaseException):
            anyio.from_thread.run(pump, token=loop_token)
        handoff.finish(DataError("your source or stage was cancelled, or its event loop has ended"))

    return Job("user", wait_for_task, holds_exit=False)


def closing_async(items: Any) -> AbstractAsyncContextManager[Any]:
    return aclosing(items) if hasattr(items, "aclose") else nullcontext()


class Turns:
    """For a coroutine on a user's loop that may never have to wait."""

    def __init__(self) -> None:
        self._due = 0.0

    async def offer(self) -> None:
        """Notice a cancellation, and now and then let the loop's other tasks run."""
        import anyio.lowlevel

        if time.monotonic() < self._due:
            await anyio.lowlevel.checkpoint_if_cancelled()
        else:
            await anyio.lowlevel.checkpoint()
            self._due = time.monotonic() + _TURN_SECONDS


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
