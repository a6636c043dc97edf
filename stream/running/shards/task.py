"""Packing the shards of a job, one after another, in whichever process is given them."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from stream.errors import Stopped, StreamError
from stream.planning.shard_count import Listings
from stream.running.host import Host
from stream.running.outputs import Ended, run_shard
from stream.running.progress import Progress
from stream.settings import PathLike, Settings
from stream.stored.manifest import Names
from stream.threads import Job, stopped_by
from stream.tokenizer.engines.choice import return_free_memory
from stream.writing.rejects import piece_of

log = logging.getLogger("stream")

REPORT_SECONDS = 0.25

# A shard's counts, or why it has none.
Outcome = Ended | BaseException


@dataclass(frozen=True)
class ShardedJob:
    """All that a process needs to pack any shard. Without `listings`, each shard lists the inputs itself."""

    source: object
    settings: Settings
    location: str
    count: int
    listings: Listings | None
    protected_paths: tuple[PathLike, ...]
    # For chat templates, so that shards begun around midnight agree.
    date: str

    def settings_of(self, shard: int) -> Settings:
        rejects = self.settings.rejects and piece_of(self.settings.rejects, Names(shard, self.count))
        return replace(self.settings, shard=(shard, self.count) if self.count > 1 else None, rejects=rejects)


class News(NamedTuple):
    shard: int
    progress: Progress | None = None
    warnings: tuple[str, ...] = ()
    outcome: Outcome | None = None


class ShardPacker:
    """Its tokenizer is loaded once for all shards. Each may use so many `cores` for workers of its own."""

    def __init__(self, job: ShardedJob, cores: int | None = None, host: Host | None = None) -> None:
        self._job = job
        self._cores = cores
        owner = host or Host()
        self._loading = owner.tokenizer or Job("load", lambda: owner.load_tokenizer(job.settings))
        owner.jobs.append(self._loading)
        self._tokenizing = owner.start_thread("tokenize")

    def close(self) -> None:
        self._tokenizing.put(None)

    def pack(self, shard: int, host: Host) -> Outcome:
        """An error that a user can cause is returned, so that Ray neither retries it nor wraps it in a traceback."""
        job = self._job
        own = replace(host, tokenizer=self._loading, has_driver=job.count > 1, cores=self._cores, jobs=[], loaded=[])
        own.protected_paths, own.date, own.lent_threads = job.protected_paths, job.date, {"tokenize": self._tokenizing}
        try:
            with stopped_by(lambda: host.stop.is_set):
                ended = run_shard(job.source, job.settings_of(shard), job.location, own, job.listings)
            own.join()
            return_free_memory()
            return ended
        except BaseException as error:
            host.jobs += own.jobs
            host.loaded += own.loaded
            if isinstance(error, StreamError | Stopped | OSError | MemoryError):
                return error
            raise

    def pack_and_report(self, shard: int, post: Callable[[News], bool]) -> Outcome:
        """For a process of its own. `post` takes the news to the driver, and tells whether to stop.

        It is called from another thread, so that a shard which waits for a silent store still learns of a stop.
        """
        news, ended = _Collector(shard), threading.Event()
        host = Host(watch=news.watch)

        def keep_posting() -> None:
            while not ended.wait(REPORT_SECONDS):
                if post(news.take()):
                    host.stop.set()

        log.addHandler(news)
        poster = Job("report", keep_posting, ended.set)
        try:
            return self.pack(shard, host)
        finally:
            ended.set()
            poster.join()
            log.removeHandler(news)
            post(news.take())


class _Collector(logging.Handler):
    def __init__(self, shard: int) -> None:
        super().__init__(logging.WARNING)
        self._shard = shard
        self._progress: Progress | None = None
        self._warnings: deque[str] = deque()

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(record.getMessage())

    def watch(self, progress: Progress) -> None:
        self._progress = progress

    def take(self) -> News:
        return News(self._shard, self._progress, tuple(self._warnings.popleft() for _ in range(len(self._warnings))))
