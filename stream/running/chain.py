"""Joins the stages of a run so that they all work at once, and owns every task that it takes."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import current_token

from stream.running import stages
from stream.running.pump import AHEAD_BYTES, Ahead, Stream
from stream.running.run import Run
from stream.running.stages import PURE_STAGES, Batches
from stream.running.state import State
from stream.running.user_stages import checked, on_loop
from stream.running.workers.stage import Workers, with_workers_once_they_pay
from stream.settings import StageName

if TYPE_CHECKING:
    from stream.model.bins import Bins

Item = TypeVar("Item")

# Two whole batches, so that the slowest stage waits neither for its next one nor for its last result to be taken.
_AROUND_TOKENIZER_BYTES = 2 << 20


def drive(run: Run, consume: Callable[["Chain"], Awaitable[None]]) -> None:
    """Run `consume` on an event loop of its own in this thread. When it ends, so do all stages."""

    async def own(at_end: ExitStack) -> BaseException | None:
        async with anyio.create_task_group() as group:
            try:
                await consume(Chain(run, group, at_end))
            except BaseException as error:  # Raised as itself below, and not within a group.
                return error
            finally:
                group.cancel_scope.cancel()
        return None

    with ExitStack() as at_end:
        error = anyio.run(own, at_end)
    if error is not None:
        raise error


class Chain:
    """`at_end` is what must be undone once the stages have ended, however they did."""

    def __init__(self, run: Run, group: TaskGroup, at_end: ExitStack) -> None:
        self._run = run
        self._group = group
        self._at_end = at_end
        self._after = run.settings.after or {}

    def bins(self, state: State, lookahead: int = AHEAD_BYTES) -> "Stream[Bins]":
        """All the stages up to the bins. So many bytes of input may wait to be packed."""
        fitted = self._ahead(self._fitted(), lookahead)
        self.on_stop(fitted.close)
        return self._ahead(self._then_users("pack", stages.pack(fitted, self._run, state)))

    def sequences(self) -> Batches:
        """The stages from reading to fitting."""
        return stages.apart(self._fitted())

    def _fitted(self) -> Batches:
        run, workers = self._run, self._workers()
        if workers in (0, "auto"):  # With a set number, this process needs no tokenizer of its own.
            run.tokenizer.begin_loading()
        raw = self._then_users("read", stages.read(run, for_user="read" in self._after))
        if workers == 0:
            fitted = self._through(PURE_STAGES, raw)
        else:
            fitted = self._with_auto_workers(raw) if workers == "auto" else self._with_workers(raw, workers)
        return self._then_users("fit", fitted)

    def on_stop(self, action: Callable[[], None]) -> None:
        async def watch() -> None:
            await self._run.host.stop.awaited()
            action()

        self._group.start_soon(watch)

    def _ahead(self, items: Stream[Item], capacity: int = AHEAD_BYTES) -> Ahead[Item]:
        return items if isinstance(items, Ahead) else Ahead(self._group, items, capacity)

    def _through(self, names: Iterable[StageName], batches: Batches) -> Batches:
        """A user's stage after `fit` is left out: it must stay one generator when workers take over."""
        for name in names:
            waiting = self._ahead(batches, AHEAD_BYTES if name == "parse" else _AROUND_TOKENIZER_BYTES)
            batches = PURE_STAGES[name](waiting, self._run)
            batches = batches if name == "fit" else self._then_users(name, batches)
        return batches

    def _then_users(self, name: StageName, items: Stream[Item]) -> Stream[Item]:
        """Through the user's stage that comes after the stage `name`, if there is one."""
        if (stage := self._after.get(name)) is None:
            return items
        token = self._run.host.loop_token or current_token()
        given = items if name == "pack" else stages.apart(items)  # type: ignore[arg-type]
        results: Ahead[Any] = self._ahead(on_loop(token, checked(stage, name), given, self._group))
        if name == "pack":  # No later stage would notice a stop while this one stalls.
            self.on_stop(results.close)
        return results

    def _workers(self) -> int | Literal["auto"]:
        """`auto` is 0 where other processes may have the cores, or a user's code in the middle may keep state."""
        settings = self._run.settings
        if settings.workers != "auto":
            return int(settings.workers or 0)
        has_stage = any(name in self._after for name in list(PURE_STAGES)[:-1])
        has_function = any(set(each.settings.functions) - {"prepare"} for each in self._run.plan.sources)
        has_neighbours = settings.shard is not None and not self._run.host.cores
        return 0 if has_neighbours or has_stage or has_function else "auto"

    def _with_workers(self, raw: Batches, count: int) -> Batches:
        """Workers take an unbroken stretch of stages around `tokenize`, which has none of a user's within it."""
        here: list[StageName] = []
        theirs = list(PURE_STAGES)
        while any(name in self._after for name in theirs[: theirs.index("tokenize")]):
            here.append(theirs.pop(0))
        if "tokenize" in self._after:
            theirs.remove("fit")
        workers = Workers(self._run, theirs if here else ["prepare", *theirs], count, self._at_end)
        done = self._in_workers(workers, self._through(here, raw))
        return done if "fit" in theirs else self._through(["fit"], self._then_users("tokenize", done))

    def _with_auto_workers(self, raw: Batches) -> Batches:
        """`prepare` stays in this process, since the function may remember what it has seen."""
        return with_workers_once_they_pay(
            self._ahead(raw),
            self._run,
            here=partial(self._through, PURE_STAGES),
            start=partial(Workers, self._run, list(PURE_STAGES), at_end=self._at_end),
            there=self._in_workers,
        )

    def _in_workers(self, workers: Workers, batches: Batches) -> Batches:
        return workers.receive(self._ahead(workers.send(self._ahead(batches))))
