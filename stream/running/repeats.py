"""Refuses a user's function that remembers records, in a run that cannot show it each of them once and in order.

One that drops duplicates would let through all those whose first copy an earlier run or another shard has had, and
would drop the whole of a second epoch. So some records are shown to it again, before any of their batch is packed.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from stream.errors import BadRecord, SettingsError
from stream.model.batches import Batch, Step

_SAMPLE_RECORDS = 16


def checked_by_repeats(step: Step, make_twin: Callable[[], Step], option: str, occasion: str) -> Step:
    """`step`, which calls the function of `option`. Where its twin has a fresh copy of that, more is noticed."""
    make_twin, batches_with_results = cache(make_twin), 0

    def checked(batch: Batch[Any]) -> Iterator[Batch[Any]]:
        nonlocal batches_with_results
        for result in step(batch):
            # The gaps between samples double, but not before a record has been kept.
            if batch.records and batches_with_results.bit_count() <= 1 and _differs(result, batch, make_twin()):
                cause = f"the function of {option} gave two results for one record, so it remembers or draws lots"
                advice = "make it depend on the record alone, and remove duplicates before packing"
                raise SettingsError(f"{cause}, and {occasion} would give other records than one whole pass; {advice}")
            batches_with_results += any(not isinstance(each, BadRecord) for each in result.records)
            yield result

    return checked


def _differs(result: Batch[Any], given: Batch[Any], twin: Step) -> bool:
    found = _outcomes([result])
    dropped = [line for line, outcome in found.items() if outcome is None][-_SAMPLE_RECORDS:]
    kept = [line for line, outcome in found.items() if outcome is not None][:_SAMPLE_RECORDS]
    # A fresh filter keeps what was dropped as a repeat, and drops what it has kept once.
    for lines in filter(None, (dropped, kept, kept)):
        if any(found.get(line, again) != again for line, again in _repeated(given, lines, twin).items()):
            return True
    return False


def _repeated(given: Batch[Any], lines: list[int], twin: Step) -> dict[int, str | None]:
    records = dict(zip(given.lines, given.records, strict=True))
    lines = sorted(records.keys() & lines)
    try:
        return _outcomes(twin(given.holding([records[line] for line in lines], lines=lines, rejects=[])))
    except Exception:  # A service that the function calls may fail now and then, which shows no memory.
        return {}


def _outcomes(results: Iterable[Batch[Any]]) -> dict[int, str | None]:
    """By line, with None for a record that was dropped. Those that failed are left out."""
    outcomes: dict[int, str | None] = {}
    for result in results:
        outcomes |= dict.fromkeys(reject.line for reject in result.rejects)
        for line, record in zip(result.lines, result.records, strict=True):
            if not (isinstance(record, BadRecord) and record.fault):
                outcomes[line] = None if isinstance(record, BadRecord) else repr(record)
    return outcomes
