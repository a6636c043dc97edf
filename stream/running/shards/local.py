"""Runs the shards of a job on this machine: in as many processes as it allows, or in this one."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from multiprocessing.connection import wait

from stream.errors import DataError
from stream.recipes import sources_of
from stream.running.children import Child, cannot_run, dumps
from stream.running.host import Host
from stream.running.progress import Progress
from stream.running.shards.board import Board
from stream.running.shards.task import REPORT_SECONDS, News, ShardedJob, ShardPacker
from stream.running.sizing import free_memory, process_bytes, thread_variables, usable_cores
from stream.running.tokenizer import files_for_others

log = logging.getLogger("stream")

# Open bins and the shuffle buffer are held once more while they are saved, and a token has an id and a mask.
_BYTES_PER_HELD_TOKEN = 10
_USUAL_SEQUENCE_TOKENS = 1024


def run_locally(job: ShardedJob, board: Board, host: Host) -> None:
    """`--workers` says how many processes there may be in all."""
    settings = job.settings
    if settings.workers in (None, 0):
        return _run_here(job, board, host)
    files = files_for_others(settings, [each.settings(settings) for each in sources_of(job.source)])
    cores = usable_cores()
    if settings.workers == "auto":
        pack_size = settings.pack_size or _USUAL_SEQUENCE_TOKENS
        held = settings.open_bins * pack_size + settings.shuffle * min(pack_size, _USUAL_SEQUENCE_TOKENS)
        each = process_bytes(len(files.definition) if files else 0) + _BYTES_PER_HELD_TOKEN * held
        most = min(cores, free_memory() // 2 // each)
    else:
        most = int(settings.workers or 0)
    job = replace(job, settings=replace(settings, tokenizer=files))
    if most < 2 and settings.workers == "auto":
        return _run_here(job, board, host)
    count = min(most, job.count)
    log.info("packing %d shards in %d process%s", job.count, count, "es" * (count > 1))
    _run_in_processes(job, board, count, threads=max(cores // count, 1), cores=min(most, cores) // count)


def _run_here(job: ShardedJob, board: Board, host: Host) -> None:
    log.info("packing %d shards, one after another", job.count)
    with closing(ShardPacker(job, host=host)) as packer:
        for shard in range(job.count):

            def watch(progress: Progress, shard: int = shard) -> None:
                board.post(News(shard, progress))

            if not board.is_stopping:
                board.post(News(shard, outcome=packer.pack(shard, replace(host, watch=watch))))


def _run_in_processes(job: ShardedJob, board: Board, count: int, threads: int, cores: int) -> None:
    """With fewer shards than cores, each process has several `cores`, and may start workers for them."""
    has_workers = cores > 1
    job = replace(job, settings=replace(job.settings, workers="auto" if has_workers else 0))
    assignment, waiting = dumps((job, cores if has_workers else None)), iter(range(job.count))
    with ExitStack() as stack:
        try:
            processes = [stack.enter_context(closing(_Process(threads))) for _ in range(count)]
        except OSError as error:
            raise cannot_run(error) from error
        for process in processes:
            process.send(assignment)
            process.go_on(waiting)
        while busy := [process for process in processes if process.shard is not None]:
            ready = wait([process.connection for process in busy], REPORT_SECONDS)
            for process in (process for process in busy if process.connection in ready):
                board.post(news := process.news())
                if news.outcome is not None:
                    process.go_on(iter(()) if board.is_stopping else waiting)
            for process in busy if board.is_stopping else ():
                process.stop()


class _Process(Child):
    """The driver's side of `process.py`."""

    def __init__(self, threads: int) -> None:
        super().__init__("stream.running.shards.process", thread_variables(threads), _inherited())
        self.shard: int | None = None
        self._is_stopped = False

    def go_on(self, waiting: Iterator[int]) -> None:
        self.shard = next(waiting, None)
        if self.shard is None:
            self.kill()
        else:
            self.send(dumps(self.shard))

    def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            self.send(dumps(None))

    def news(self) -> News:
        assert self.shard is not None
        try:
            return self.connection.recv()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            advice = "if memory ran out, lower --workers; the folder resumes from its last commits"
            failure = DataError(f"the process of shard {self.shard} was killed or crashed; {advice}")
            return News(self.shard, outcome=failure)


def _inherited() -> Iterator[int]:
    """The descriptors that this process was started with. An input or the list of rejects may be named as one."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            yield from [descriptor] * os.get_inheritable(descriptor)
