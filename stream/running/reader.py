"""Reads the sources of a plan, and tells each batch what the plan has decided for it."""

from contextlib import closing
from typing import Any

from stream.parsing.prepare import first_opening
from stream.planning.first_record import frame_source
from stream.planning.plan import Plan
from stream.planning.source import SourcePlan
from stream.reading.mixing import Demand, Lane, MixReader, batch_bytes_for
from stream.reading.reader import Reader
from stream.reading.tracking import Batches


class PlanReader:
    """Nothing is opened until `batches` is drawn from. Without `checksums`, no run can resume from their positions."""

    def __init__(self, plan: Plan, loop_token: Any, *, checksums: bool) -> None:
        self._plan = plan
        self._loop_token = loop_token
        self._checksums = checksums
        # A finished run only checks its inputs, and has no mix to ask for them.
        self.demand = Demand([2**40] * len(plan.sources) if plan.schedule.is_finished else plan.shares)
        lanes, first_index = [], 0
        for source, share in zip(plan.sources, plan.shares, strict=True):
            count = len(source.schedule.starts)
            lanes.append(Lane(*self._opened(source, share), first_index, count // source.source.epochs))
            first_index += count
        mixed = MixReader(lanes, self.demand) if plan.recipe else None
        # It counts the bytes.
        self.meter = mixed or lanes[0].reader
        self.batches = mixed.batches() if mixed else lanes[0].batches

    def _opened(self, source: SourcePlan, share: float) -> tuple[Reader, Batches]:
        settings, opening = source.settings, source.opening

        def look(records: list[Any]) -> None:
            """Shards that share a stream all see its first record, though only one of them packs it."""
            nonlocal opening
            if opening is None and settings.share[1] > 1:
                opening = first_opening(records, settings)

        def batches() -> Batches:
            with closing(reader.batches()) as own:
                for batch in own:
                    yield self._plan.inheritance.handed_to(batch.changed(**opening._asdict()) if opening else batch)

        frames = frame_source(settings, self._loop_token, batch_bytes_for(share))
        reader = Reader(source.schedule, settings, frames, self._plan, look, checksums=self._checksums)
        return reader, batches()
