"""Tries a user's functions on samples, both in the run and in a worker, whose copies must agree.

One that drops repeats would miss most of them in workers, and one in a module that was changed since its import would
lose the change. A sample cannot prove that a function is free of such state.
"""

import hashlib
from collections import Counter
from typing import Any

from stream.errors import SettingsError
from stream.model.batches import Batch, source_number
from stream.running.steps import Steps, through
from stream.settings import Settings

_SAMPLE_RECORDS = 32
# After so many batches of a source, the gaps between its samples double.
_FIRST_BATCHES = 8


class Trials:
    """For the steps `names`. No user's function sees tokens, so no tokenizer is loaded."""

    def __init__(self, names: tuple[str, ...], settings: Settings, sources: dict[str, Settings]) -> None:
        self._has_functions = [bool(each.functions) for each in sources.values()]
        tried = [name for name in names if name not in ("tokenize", "fit")] if any(self._has_functions) else []
        maker = Steps(settings, sources, lambda: None)
        self._steps = [getattr(maker, name)() for name in tried]
        # By source, the batches since a sample first kept a record. One that kept none shows nothing.
        self._counts = Counter[int]()

    def expectation(self, batch: Batch[Any]) -> bytes | None:
        """In the run: what a worker must get for the batch's sample, if one is due."""
        source = source_number(batch)
        if not (self._has_functions[source] and batch.records):
            return None
        count = self._counts[source]
        digest, has_kept = self._tried(batch) if count < _FIRST_BATCHES or count.bit_count() == 1 else (None, True)
        self._counts[source] += has_kept
        return digest

    def require(self, batch: Batch[Any], expected: bytes | None) -> None:
        """In a worker. It tries twice, since a filter of duplicates lets a record through once."""
        if expected is not None and any(self._tried(batch)[0] not in (None, expected) for _ in range(2)):
            cause = "a function of yours gave other results for the same records, so they would depend on --workers"
            why = "it may remember records, or use a module that was changed after its import"
            raise SettingsError(f"{cause}: {why}; leave --workers at auto or 0, where one process calls it")

    def _tried(self, batch: Batch[Any]) -> tuple[bytes | None, bool]:
        """A digest of the sample's results, and whether there are any. None after a fault, which will come again."""
        sample = batch.before(batch.lines[_SAMPLE_RECORDS]) if len(batch.lines) > _SAMPLE_RECORDS else batch
        try:
            results = list(through(self._steps, [sample]))
        except (Exception, SystemExit):
            return None, False
        if any(each.origin and each.origin.failure for each in results):
            return None, False
        kept = [(each.lines, each.records) for each in results if each.records]
        return hashlib.sha256(repr(kept).encode()).digest(), bool(kept)
