"""The threads that let stages overlap. Nothing here owns a cancel scope, so `break` cannot corrupt one."""

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")

# No wait is longer than this, which bounds how late a stop or a deadline is noticed.
TICK = 0.05

# The engines that were loaded before this process was forked. A fork copies a thread pool without its threads, and
# work sent to such a pool never returns.
forked_engines: set[str] = set()
os.register_at_fork(after_in_child=lambda: forked_engines.update(sys.modules.keys() & {"fastokens", "tokenizers"}))


class Channel(Generic[Item]):
    """A queue from one producer to one consumer, bounded by the weight of what it holds."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._weight = 0
        self._items: deque[tuple[Item, int]] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._finished = False
        self.closed = False

    def has_room(self) -> bool:
        return self.closed or self._weight < self._capacity

    def put(self, item: Item, weight: int = 1) -> None:
        with self._changed:
            self._changed.wait_for(self.has_room)
            if not self.closed:
                self._items.append((item, weight))
                self._weight += weight
                self._changed.notify()

    def finish(self, error: BaseException | None = None) -> None:
        """End the stream. The consumer meets `error` after the items that came before it."""
        with self._changed:
            self._finished, self._error = True, error
            self._changed.notify()

    def close(self) -> None:
        """Tell the producer that nothing more is wanted."""
        with self._changed:
            self.closed = True
            self._items.clear()
            self._changed.notify_all()

    def fill(self, items: Iterable[Item | None], weigh: Callable[[Item], int] = lambda item: 1) -> None:
        """Be the producer: put all of `items`, then finish. A None is only a chance to notice a close."""
        try:
            iterator = iter(items)
            try:
                for item in iterator:
                    if item is not None:
                        self.put(item, weigh(item))
                    if self.closed:
                        break
            finally:
                getattr(iterator, "close", lambda: None)()
        except BaseException as error:
            self.finish(error)
        else:
            self.finish()

    def takes(self, most: int = 1) -> Iterator[list[Item]]:
        """Be the consumer: yield up to `most` items as soon as there are any, or none after a tick.

        It does not end on a close, which must never look like the end of the input.
        """
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._items or self._finished or self.closed, TICK)
                taken = [self._items.popleft() for _ in range(min(most, len(self._items)))]
                self._weight -= sum(weight for _, weight in taken)
                self._changed.notify()
                if self._finished and not taken and not self.closed:
                    break
            yield [item for item, _ in taken]
        if self._error is not None:
            raise self._error


_running: "weakref.WeakKeyDictionary[threading.Thread, Callable[[], None]]" = weakref.WeakKeyDictionary()


def start_thread(name: str, work: Callable[[], object], stop: Callable[[], None]) -> threading.Thread:
    """Run `work` in a daemon thread, since it may be stuck in a user's iterator. `stop` must make it end soon."""

    def run() -> None:
        try:
            work()
        finally:
            _running.pop(thread, None)

    thread = threading.Thread(target=run, name=f"streampack-{name}", daemon=True)
    _running[thread] = stop
    thread.start()
    return thread


@atexit.register
def _stop_threads() -> None:
    """A daemon thread that is still inside a native library would abort the interpreter's exit."""
    running = list(_running.items())
    for _, stop in running:
        stop()
    deadline = time.monotonic() + 5
    for thread, _ in running:
        if thread.name != "streampack-source":
            thread.join(max(0, deadline - time.monotonic()))


async def until(ready: Callable[[], object]) -> None:
    """Wait for something that a thread brings about. Polling holds no resource, so cancelling leaves none behind."""
    import anyio

    delay = 0.0
    while True:
        await anyio.sleep(delay)
        if ready():
            return
        delay = min(delay + 0.001, 0.02)
