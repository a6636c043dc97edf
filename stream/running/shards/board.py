"""The news of all shards, as that of one run."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from stream.errors import Stopped
from stream.model.stats import Stats
from stream.running.host import Host
from stream.running.outputs import Ended
from stream.running.progress import Progress
from stream.running.shards.task import REPORT_SECONDS, News, ShardedJob
from stream.running.warnings import ABOUT_ALL_RECORDS
from stream.stored.manifest import Manifest
from stream.threads import Pacer

log = logging.getLogger("stream")

# Adding up a thousand shards takes a while.
_SUMMING_SHARE = 0.005


class Board:
    """`begun` are the manifests that the shards had before. The first shard to fail has the others stop."""

    def __init__(self, job: ShardedJob, host: Host, begun: Mapping[int, Manifest]) -> None:
        self._job = job
        self._host = host
        sizes = [each.size for listed in (job.listings or {}).values() for each in listed]
        self._size = None if None in sizes else sum(filter(None, sizes)) or None
        self._readings = {shard: self._as_begun(each) for shard, each in begun.items() if not each.is_false_start}
        self._summing = Pacer(_SUMMING_SHARE, REPORT_SECONDS)
        self._results: dict[int, Ended] = {}
        self._failure: BaseException | None = None

    def _as_begun(self, manifest: Manifest) -> Progress:
        sizes = [(each.size or 0, each.done and not self._job.settings.append) for each in manifest.inputs]
        done = sum(size for size, is_done in sizes if is_done)
        return Progress(manifest.stats, done, done, sum(size for size, _ in sizes))

    @property
    def is_stopping(self) -> bool:
        return self._host.stop.is_set or self._failure is not None

    def post(self, news: News) -> None:
        for warning in news.warnings:
            log.warning("%s", warning)
        if isinstance(news.outcome, Ended):
            self._results[news.shard] = news.outcome
        elif news.outcome is not None and (self._failure is None or isinstance(self._failure, Stopped)):
            self._failure = news.outcome
        known = self._readings.get(news.shard)
        # A finished shard counts from nothing while it is checked, or while a part is made again.
        if news.progress and (known is None or news.progress.stats.records_read >= known.stats.records_read):
            self._readings[news.shard] = news.progress
        if self._summing.is_due:
            self._show()

    def total(self) -> Ended:
        """Once no shard is running."""
        self._show()
        if self._failure is not None or len(self._results) < self._job.count:
            raise self._failure or Stopped
        results = [self._results[shard] for shard in range(self._job.count)]
        pack_size, before = self._job.settings.pack_size, [each.before for each in results if each.before]
        return Ended(
            Stats.total([each.stats for each in results], pack_size),
            Stats.total(before, pack_size) if len(before) == self._job.count else None,
            all(each.is_idle for each in results),
            {name: reject for each in reversed(results) for name, reject in each.first_rejects.items()},
        )

    def _show(self) -> None:
        with self._summing.timed():
            if readings := list(self._readings.values()):
                self._host.watch(combined(readings, self._job.count, self._size, self._job.settings.pack_size))


def combined(readings: list[Progress], shards: int, size: int | None, pack_size: int | None) -> Progress:
    """Shards may read the same file, and some have not begun, so each counts for an equal share of the input."""
    read = skipped = 0.0
    for each in readings:
        weight = size / shards / each.bytes_total if size and each.bytes_total else 1
        read, skipped = read + each.bytes_read * weight, skipped + each.bytes_skipped * weight
    return Progress(Stats.total([each.stats for each in readings], pack_size), round(read), round(skipped), size)


@contextmanager
def as_one_run(shards: int) -> Iterator[None]:
    """Shards have the same to say of their options, but only all of them together have seen the records."""
    counts = Counter[str]()

    def is_due(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        counts[message := record.getMessage()] += 1
        return counts[message] == (shards if message.endswith(ABOUT_ALL_RECORDS) else 1)

    log.addFilter(is_due)
    try:
        yield
    finally:
        log.removeFilter(is_due)
