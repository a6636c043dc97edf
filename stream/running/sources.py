"""Reads a plan's sources."""

from contextlib import closing
from typing import Any

from stream.model.batches import Batch
from stream.parsing.parser import Opening
from stream.parsing.preparing import first_opening
from stream.reading.framing import Raw
from stream.reading.mixing import Demand, Lane, MixReader, batch_bytes_for
from stream.reading.packed import PackedSequence
from stream.reading.reader import Reader
from stream.reading.schedule import Schedule
from stream.reading.tracking import Batches
from stream.running.inheriting import Inheritance
from stream.running.peeking import frame_source
from stream.running.plan import Plan
from stream.settings import Settings
from stream.storage.local import CHUNK_BYTES


def open_reader(plan: Plan, loop_token: Any, *, checksums: bool) -> tuple[Reader | MixReader, Batches]:
    def opened(schedule: Schedule, settings: Settings, opening: Opening | None, size: int) -> tuple[Reader, Batches]:
        def look(records: list[Any]) -> None:
            """Shards that share a stream all see its first record, though only one of them packs it."""
            nonlocal opening
            if opening is None and settings.share[1] > 1:
                opening = first_opening(records, settings)

        def batches() -> Batches:
            with closing(reader.batches()) as own:
                for batch in own:
                    yield _inheriting(batch.changed(**opening._asdict()) if opening else batch, plan.inheritance)

        reader = Reader(schedule, settings, frame_source(settings, loop_token, size), plan, look, checksums=checksums)
        return reader, batches()

    if plan.mix is None:
        return opened(plan.schedule, plan.settings, plan.opening, CHUNK_BYTES)
    lanes, first_index = [], 0
    for each in plan.mix.sources:
        count = len(each.schedule.starts)
        reader, batches = opened(each.schedule, each.settings, each.opening, batch_bytes_for(each.share))
        lanes.append(Lane(reader, batches, first_index, count // each.source.epochs))
        first_index += count
    # A finished run only checks its inputs, and has no mix to ask for them.
    mixed = MixReader(lanes, Demand([2**40] * len(lanes)) if plan.schedule.is_finished else plan.mix.demand)
    return mixed, mixed.batches()


def _inheriting(batch: Batch[Raw], inheritance: Inheritance) -> Batch[Raw]:
    first = batch.records[0] if batch.records else None
    if inheritance.masked or (batch.masked is None and isinstance(first, PackedSequence) and first.masked):
        batch = batch.changed(masked=True)
    return batch.changed(vocabulary=inheritance.vocabulary) if inheritance.vocabulary else batch
