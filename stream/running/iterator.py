"""The iterator that `stream.pack` returns."""

import weakref
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from types import TracebackType
from typing import Any, Self

from anyio.lowlevel import current_token

from stream.errors import ResumeError, Stopped
from stream.formats import layout_for
from stream.model.bins import Bin, Bins
from stream.model.stats import Stats
from stream.planning.plan import make_plan, refuse_without_folder
from stream.planning.source import Earlier
from stream.reading.queues import cursor_of
from stream.running.chain import Chain, drive
from stream.running.host import Host
from stream.running.pump import AHEAD_BYTES, weight
from stream.running.run import Run
from stream.running.state import State
from stream.settings import Settings
from stream.storage.listing import patterns_of
from stream.stored.codec import decode_state, encode_state
from stream.stored.state import RunState
from stream.threads import Handoff, Turns


class _Producer:
    """The side of a PackRun that its threads hold. It has no reference back, so dropping the PackRun stops them."""

    def __init__(self, source: Any, settings: Settings) -> None:
        self._source = source
        self._settings = settings
        self.host = Host()
        self.bins = Handoff[Bins](AHEAD_BYTES, weight)
        self.state: State | None = None
        self.saved: RunState | None = None

    def produce(self) -> None:
        async def with_bins(chain: Chain) -> AsyncGenerator[Bins, None]:
            async with aclosing(chain.bins(state)) as runs:
                async for bins in runs:
                    if len(bins):
                        yield bins

        async def hand_over(chain: Chain) -> None:
            chain.on_stop(self.bins.close)
            await self.bins.pump(with_bins(chain))

        try:
            plan = make_plan(self._source, self._settings, earlier=Earlier(self.saved.ledger if self.saved else None))
            run = Run(plan, self.host, resumable=True)
            self.state = state = State(run, self.saved.buffers if self.saved else None, sources=True)
            drive(run, hand_over)
        except BaseException as error:
            self.bins.finish(error)


class PackRun:
    """The bins of one run, for `async for` or `for`. Work starts with the first bin asked for.

    Cancelling a wait for a bin loses nothing. The run's threads end when it is exhausted, closed or dropped.
    """

    def __init__(self, source: Any, settings: Settings) -> None:
        patterns_of(source)
        layout_for(settings)
        refuse_without_folder(settings)
        self._producer = _Producer(source, settings)
        self._host = self._producer.host
        self._in_hand: deque[Bin] = deque()
        self._turns = Turns()
        weakref.finalize(self, self._host.stop.set)

    @property
    def stats(self) -> Stats:
        """The counts so far. Until the run ends they are a little ahead of the bins handed out."""
        if self._producer.state is not None:
            return self._producer.state.counts()
        return self._producer.saved.ledger.stats if self._producer.saved else Stats()

    def state_dict(self) -> dict[str, Any]:
        """The position just after the last bin handed out, as plain JSON values. It is empty before any work."""
        live = self._producer.state
        state = live.snapshot()[0] if live is not None and live.has_begun else self._producer.saved
        return {} if state is None else encode_state(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict()` of a run with the same source and options. Call it before iterating."""
        if self._host.jobs:
            raise ResumeError("load_state_dict() must come before the first bin is asked for")
        self._producer.saved = None if state == {} else decode_state(state)

    @staticmethod
    def cursor_in(state: dict[str, Any]) -> Any:
        """The cursor up to which a queue may be acknowledged, once `state` is safely stored. None if there is none."""
        inputs = decode_state(state).ledger.inputs if state else []
        return cursor_of(inputs[0]) if inputs else None

    def _start(self) -> None:
        if not self._host.jobs and not self._host.stop.is_set:
            self._host.start("run", self._producer.produce)

    def _hand_out(self) -> Bin:
        assert self._producer.state
        self._producer.saved = None  # The run has begun, so its own state serves from now on.
        self._producer.state.delivered(1)
        return self._in_hand.popleft()

    def _hold(self, runs: list[Bins] | None) -> None:
        for bins in runs or ():
            self._in_hand += bins

    @property
    def _has_bin(self) -> bool:
        return bool(self._in_hand) and not self._host.stop.is_set

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Bin:
        if not self._host.jobs:
            self._host.loop_token = current_token()
            self._start()
        # Nothing is awaited once bins have been taken, so a cancellation cannot lose one.
        await self._turns.offer()
        if not (self._in_hand or self._host.stop.is_set):
            try:
                with suppress(Stopped):
                    self._hold(await self._producer.bins.receive())
            except Exception:
                await self._host.ended()
                raise
        if self._has_bin:
            return self._hand_out()
        await self._host.ended()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Stop, and wait until the run's threads have ended and its files are closed."""
        await self._host.stop_and_wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        await self.aclose()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Bin:
        self._start()
        if not (self._in_hand or self._host.stop.is_set):
            try:
                with suppress(Stopped):
                    self._hold(self._producer.bins.take())
            except Exception:
                self._host.join()
                raise
        if self._has_bin:
            return self._hand_out()
        self._host.join()
        raise StopIteration

    def close(self) -> None:
        """The synchronous `aclose`."""
        self._host.stop.set()
        self._host.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()
