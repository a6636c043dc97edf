"""Fills a folder with a run's bins: what is committed however the run ends, and who is told."""

import inspect
from collections.abc import Awaitable, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import anyio.from_thread

from stream.errors import DataError, SettingsError, Stopped
from stream.reading.queues import cursor_of
from stream.running.run import Run
from stream.storage.inputs import QUEUE
from stream.writing.claim import ClaimedFolder
from stream.writing.folder import PartWriter

if TYPE_CHECKING:
    from stream.model.bins import Bins


def fill(folder: ClaimedFolder, packed: "Iterator[Bins]", run: Run) -> None:
    schedule = run.plan.schedule
    with closing(PartWriter(folder, run.settings, run, is_finished=schedule.is_finished)) as parts:
        acknowledge = _Acknowledger(parts, run)
        bins = next(packed)  # There is always one, once the tokenizer has loaded.
        parts.begin()
        run.packer.forget(parts.committed)
        try:
            while True:
                parts.write(bins)
                acknowledge()
                if (following := _next_bins(packed, parts, run)) is None:
                    break
                bins = following
            if not schedule.is_finished:
                parts.finish()
        except Stopped:
            acknowledge()
            raise
        except DataError as error:
            if not schedule.is_finished:
                parts.record_failed_input(error)
            raise
        acknowledge()


def _next_bins(packed: "Iterator[Bins]", parts: PartWriter, run: Run) -> "Bins | None":
    """A stop checkpoints. So does a failure in a feed, whose files may be deleted before they can be read again."""
    schedule = run.plan.schedule
    try:
        return next(packed, None)
    except Stopped:
        if not schedule.is_finished:
            parts.suspend()
        raise
    except Exception:
        if schedule.growing and not schedule.is_finished:
            with suppress(Exception):  # The first error is the one to report.
                parts.suspend()
        raise


class _Acknowledger:
    """Tells the host each cursor that is committed. The first may be an earlier run's, which died before telling."""

    def __init__(self, parts: PartWriter, run: Run) -> None:
        self._parts = parts
        self._host = run.host
        self._index = next((index for index, each in run.plan.schedule.unread.items() if each.name == QUEUE), None)
        self._told: str | None = None

    def __call__(self) -> None:
        committed = self._parts.committed
        if self._host.on_commit is None or self._index is None or self._index >= len(committed):
            return
        if (position := committed[self._index]).cursor != self._told:
            self._told = position.cursor
            if inspect.isawaitable(result := self._host.on_commit(cursor_of(position))):
                self._await(result)

    def _await(self, result: Awaitable[object]) -> None:
        async def awaited() -> None:
            await result

        if self._host.loop_token is None:
            getattr(result, "close", lambda: None)()
            raise SettingsError("an async on_commit needs `await pack_to_folder`")
        anyio.from_thread.run(awaited, token=self._host.loop_token)
