"""Reads the sources of a plan, and tells each batch what the plan has decided for it."""

import copy
import math
from contextlib import closing
from typing import Any

from stream.model.batches import Batch
from stream.parsing.prepare import first_opening
from stream.planning.first_record import frame_source
from stream.planning.plan import Plan
from stream.planning.source import SourcePlan
from stream.reading.mixing import UNBOUNDED, Demand, Lane, Meter, MixReader, batch_bytes_for
from stream.reading.reader import Reader
from stream.reading.tracking import Batches


class PlanReader:
    """Nothing is opened until `batches` is drawn from. Without `checksums`, no run can resume from their positions."""

    def __init__(self, plan: Plan, loop_token: Any, *, checksums: bool) -> None:
        self._plan = plan
        self._loop_token = loop_token
        self._checksums = checksums
        # The mix moves these on, and the readers follow.
        self.samples = {each.source.name: copy.copy(each.sample) for each in plan.sources if each.sample}
        # A finished run only checks its inputs, and has no mix to ask for them.
        is_paced = plan.recipe and not plan.schedule.is_finished
        self.demand = Demand(plan.shares if is_paced else [UNBOUNDED] * len(plan.sources))
        lanes, first_index = [], 0
        for source, share in zip(plan.sources, plan.shares, strict=True):
            count = len(source.schedule.starts)
            lanes.append(Lane(*self._opened(source, share), first_index, count // math.ceil(source.source.epochs)))
            first_index += count
        mixed = MixReader(lanes, self.demand) if plan.recipe or self.samples else None
        self.meter: Meter = mixed or lanes[0].reader
        self.batches = mixed.batches() if mixed else lanes[0].batches

    def _opened(self, source: SourcePlan, share: float) -> tuple[Meter, Batches]:
        settings, opening = source.settings, source.opening

        def look(records: list[Any]) -> None:
            """Shards that share a stream all see its first record, though only one of them packs it."""
            nonlocal opening
            if opening is None and settings.share[1] > 1:
                opening = first_opening(records, settings)

        def told(batch: Batch[Any]) -> Batch[Any]:
            return self._plan.inheritance.handed_to(batch.changed(**opening._asdict()) if opening else batch)

        def batches(own: Batches) -> Batches:
            """No name holds the last batch, which in a recipe would be one more for each source."""
            with closing(own):
                yield from map(told, own)

        frames = frame_source(settings, self._loop_token, batch_bytes_for(share))
        if sample := self.samples.get(name := source.source.name):
            from stream.reading.sampling import SampleReader  # With NumPy, which reading otherwise does not wait for.

            epochs, seed = source.source.epochs, f"{settings.seed} {settings.share[0]} {name}"
            sampled = SampleReader(source.schedule, sample, epochs, seed, frames, share, checksums=self._checksums)
            return sampled, batches(sampled.batches())
        reader = Reader(source.schedule, settings, frames, self._plan, look, checksums=self._checksums)
        return reader, batches(reader.batches())
