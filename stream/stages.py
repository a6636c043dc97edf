"""The stages as async generators over batches. Every run is a chain of these, and you can make your own:

    settings = stream.Settings(tokenizer="bytes", pack_size=2048)
    records = stages.parse(stages.read("data.jsonl.zst", settings), settings)
    sequences = stages.fit(stages.tokenize(stages.normalize(records, settings), settings), settings)
    async for bins in stages.pack(sequences, settings): ...

Each does its work in a thread, holds no cancel scope across a yield, and closes the stage before it. In a chain made by
hand they take turns. To put a generator of your own into a run that overlaps and resumes, use the option `after`.
"""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from anyio.lowlevel import current_token

from stream.errors import SettingsError
from stream.formats import layout_for
from stream.model.batches import Batch
from stream.model.bins import Bins
from stream.model.records import Sequence
from stream.model.stats import Stats
from stream.planning.plan import make_plan, refuse_without_folder
from stream.recipes import Recipe
from stream.running import stages
from stream.running.host import Host
from stream.running.run import Run
from stream.running.state import State
from stream.running.user_stages import RoundWait, checked
from stream.settings import PathLike, Settings, StageName
from stream.storage.paths import refuse_overwriting
from stream.threads import closing_async
from stream.writing.file import open_output, output_paths, with_format

__all__ = ["fit", "normalize", "pack", "parse", "read", "tokenize", "write"]

Batches = AsyncIterable[Batch[Any]]
Stage = AsyncGenerator[Batch[Any], None]


@dataclass(eq=False)
class _Reading:
    """Each batch has that of its `read`. Nothing else joins the stages of a chain by hand."""

    run: Run
    records: int = 0
    has_ended: bool = False


async def read(source: Any, settings: Settings) -> Stage:
    """Batches of raw JSON records. While the source is idle they are empty."""
    if isinstance(source, Recipe):  # Its sources' ends and faults are acted on only in `pack`.
        raise SettingsError("a chain made by hand cannot take a recipe; use stream.pack with the option after")
    async with _host() as host:
        planning = host.start("read", lambda: Run(make_plan(source, settings), host))
        await planning.joined()
        reading, wait = _Reading(run := planning.result()), RoundWait()
        async with aclosing(_then_users("read", stages.read(run, for_user=True), run)) as batches:
            async for batch in batches:
                wait.see(batch)
                reading.records += _records_in(batch)
                yield batch.changed(_reading=reading)
                if batch.origin and batch.origin.failure:  # It has come to no `pack`, which would have raised it.
                    raise batch.origin.failure
        reading.has_ended = True


def parse(batches: Batches, settings: Settings) -> Stage:
    """Records become `str`, `Completion`, `Chat` or `Tokens`, by their shape, between `prepare` and `transform`."""
    return _by_hand("parse", stages.parse, batches, settings)


def normalize(batches: Batches, settings: Settings) -> Stage:
    """Applies `settings.normalize` to each record's text."""
    return _by_hand("normalize", stages.normalize, batches, settings)


def tokenize(batches: Batches, settings: Settings) -> Stage:
    """Records become `Sequence`s."""
    return _by_hand("tokenize", stages.tokenize, batches, settings)


def fit(batches: Batches, settings: Settings) -> Stage:
    """Sequences longer than a bin are split, truncated or dropped."""
    return _by_hand("fit", stages.fit, batches, settings)


def pack(
    batches: AsyncIterable[Batch[Sequence]], settings: Settings, stats: Stats | None = None
) -> AsyncGenerator[Bins, None]:
    """Complete bins, several at a time; iterate over each `Bins` for single ones. The counts go into `stats`."""
    refuse_without_folder(settings)
    inputs: list[str] = []

    async def watched(fitted: Stage) -> Stage:
        """Notes the inputs for `write`, and sees that the generators on the way have let every record through."""
        known, arrived = {"", *inputs}, Counter[_Reading | None]()
        async with aclosing(fitted):
            async for batch in fitted:
                arrived[batch._reading] += _records_in(batch)
                if batch.file not in known:
                    known.add(batch.file)
                    inputs.append(batch.file)
                yield batch
        if any(each and not (each.has_ended and each.records == count) for each, count in arrived.items()):
            rule = "a stage must yield each batch that it gets, once, and changed only through .filter() and .map()"
            raise SettingsError(f"records were lost or repeated between `read` and `pack`; {rule}")

    async def packed(fitted: Stage, run: Run) -> AsyncGenerator[Bins, None]:
        inputs.extend(each.label for each in run.plan.schedule.listed if each.items is None)
        state = State(run, stats=stats, sources=True)
        async with aclosing(stages.pack(watched(fitted), run, state)) as runs:
            async for bins in runs:
                if len(bins):
                    yield replace(bins, inputs=inputs)
        if inputs and not state.stats.bins:  # `write` must still learn of them.
            yield replace(bins, inputs=inputs)

    return _by_hand("pack", packed, batches, settings)


async def write(runs: AsyncIterable[Bins], output: PathLike | None, settings: Settings) -> AsyncGenerator[Bins, None]:
    """Writes bins to a file, or to stdout for None, and passes them on. The file appears once they run out."""
    resolved = with_format(settings, output)
    if layout_for(resolved).shift != layout_for(settings).shift:
        raise SettingsError(f"this format counts slots differently, so give every stage format={resolved.format!r}")

    async def sparing_inputs() -> AsyncGenerator[Bins, None]:
        """A run knows its output when it makes its plan. Here the two meet only now."""
        paths, inputs, count = output_paths(output, resolved), list[str](), 0
        async with closing_async(runs):
            async for bins in runs:
                inputs = bins.inputs or inputs
                refuse_overwriting(unchecked := inputs[count:], paths)
                count += len(unchecked)
                yield bins
        refuse_overwriting(inputs[count:], paths)

    async with _host() as host:
        written = stages.write(sparing_inputs(), lambda: open_output(output, resolved, lambda: host.stop.is_set), host)
        async with aclosing(written):
            async for bins in written:
                yield bins


async def _by_hand(
    name: StageName, stage: Callable[[Any, Run], Any], batches: Batches, settings: Settings
) -> AsyncGenerator[Any, None]:
    """The stage of a run, under the plan that came with the first batch."""

    async def all_batches() -> Stage:
        if first is not None:
            yield first
            async for batch in given:
                yield batch

    async with _host() as host, closing_async(given := aiter(batches)):
        first = await anext(given, None)
        reading = first._reading if first else None
        if reading:
            run = Run(reading.run.plan.with_settings(settings), host, reader=reading.run.reader)
        else:
            run = Run(make_plan([], settings), host)
        async with aclosing(_then_users(name, stage(all_batches(), run), run)) as results:
            async for result in results:
                # The batch with which a stage opens has come from nowhere.
                yield result.changed(_reading=reading) if _is_opening(result) else result


def _is_opening(item: Any) -> bool:
    return isinstance(item, Batch) and not (item.file or item._reading)


def _then_users(name: StageName, items: Any, run: Run) -> Any:
    stage = (run.settings.after or {}).get(name)
    return items if stage is None else checked(stage, name)(items)


def _records_in(batch: Batch[Any]) -> int:
    return len({*batch.lines, *(reject.line for reject in batch.rejects)})


def _host() -> Host:
    """Leaving it waits until a stage's threads have ended and its files are closed."""
    return Host(loop_token=current_token())
