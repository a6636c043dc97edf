"""Tokenizes records only to learn their lengths."""

from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from stream.model.batches import Batch
from stream.recipes import Recipe
from stream.running import stages
from stream.running.host import Host
from stream.running.plan import make_plan
from stream.running.run import Run
from stream.settings import Settings


@dataclass
class Lengths:
    """How many records have each length in tokens, and how many have none for each reason."""

    counts: Counter[int] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    # How many have each first token with a loss. Cut before it, a record is lost whole.
    first_trained: Counter[int] = field(default_factory=Counter)
    is_sample: bool = False

    def add(self, batch: Batch[Any]) -> None:
        self.counts.update(batch.columns.lengths.tolist())
        self.dropped.update(reject.reason for reject in batch.rejects)
        if batch.columns.mask is not None:
            self.first_trained.update(each.mask.find(1, 1) for each in batch.records if each.mask)


def measure(source: Any, settings: Settings, host: Host, sample: int) -> dict[str, Lengths]:
    """Those of each source of a recipe, or under the name "" of plain inputs. Each is read once, up to `sample`."""
    unused: dict[str, Any] = dict.fromkeys(("rejects", "max_tokens", "validation"))
    settings = replace(settings, pack_size=1 << 30, follow=False, append=False, **unused)
    if not isinstance(source, Recipe):
        return {"": _measured(source, settings, host, sample)}
    return {each.name: _measured(each.inputs, each.settings(settings), host, sample) for each in source.mix}


def _measured(source: Any, settings: Settings, host: Host, sample: int) -> Lengths:
    run, lengths = Run(make_plan(source, settings, host.protected_paths), settings, host), Lengths()

    async def consume() -> None:
        async with aclosing(stages.sequences(run)) as batches:
            async for batch in batches:
                room = sample - run.stats.records_read
                if sample and len(batch.lines) > room:
                    batch, lengths.is_sample = batch.before(batch.lines[room]), True
                run.stats.records_read += len(batch.lines)
                run.stats.tokens_in += int(batch.columns.lengths.sum())
                lengths.add(batch)
                run.report()
                if lengths.is_sample:
                    return

    run.drive(consume)
    return lengths
