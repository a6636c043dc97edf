"""Runs the shards of a job on this machine: in as many processes as it allows, or in this one."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Pipe, wait

from stream.errors import DataError, speaks_of_flags
from stream.recipes import sources_of
from stream.running.children import Lifeline, dumps, signals_held
from stream.running.host import Host
from stream.running.progress import Progress
from stream.running.shards.board import Board
from stream.running.shards.task import REPORT_SECONDS, News, ShardedJob, ShardPacker
from stream.running.sizing import free_memory, process_bytes, thread_variables, usable_cores
from stream.running.tokenizer import files_for_others

log = logging.getLogger("stream")

_PROGRAM = "from stream.running.shards.process import main; main()"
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
    packer = ShardPacker(job, host=host)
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
        lifeline = stack.enter_context(Lifeline())
        processes = [stack.enter_context(_Process(lifeline, threads)) for _ in range(count)]
        for process in processes:
            process.assign(assignment)
            process.go_on(waiting)
        while busy := {process.connection: process for process in processes if process.shard is not None}:
            for connection in wait(busy, REPORT_SECONDS):
                process = busy[connection]  # type: ignore[index]
                board.post(news := process.news())
                if news.outcome is not None:
                    process.go_on(iter(()) if board.is_stopping else waiting)
            for process in busy.values() if board.is_stopping else ():
                process.stop()


class _Process:
    """It is sent the job, and then each shard's number in turn, or None to stop. It answers with news."""

    def __init__(self, lifeline: Lifeline, threads: int) -> None:
        self.connection, theirs = Pipe()
        self.shard: int | None = None
        self._is_stopped = False
        variables = thread_variables(threads) | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs, signals_held():
            # An input may be a descriptor that the command has inherited, so those are all passed on.
            os.set_inheritable(theirs.fileno(), True)
            arguments = map(str, (theirs.fileno(), os.getpid(), lifeline.descriptor, int(speaks_of_flags())))
            command = [sys.executable, "-P", "-c", _PROGRAM, *arguments]
            self._process = subprocess.Popen(command, env=os.environ | variables, close_fds=False)

    def assign(self, assignment: bytes) -> None:
        with suppress(OSError):  # If it has died, that is the next news.
            self.connection.send_bytes(assignment)

    def go_on(self, waiting: Iterator[int]) -> None:
        self.shard = next(waiting, None)
        if self.shard is None:
            self._process.kill()  # It holds nothing that is needed, and its memory may be.
        else:
            self.assign(dumps(self.shard))

    def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            self.assign(dumps(None))

    def news(self) -> News:
        assert self.shard is not None
        try:
            return self.connection.recv()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            advice = "if memory ran out, lower --workers; the folder resumes from its last commits"
            failure = DataError(f"the process of shard {self.shard} was killed or crashed; {advice}")
            return News(self.shard, outcome=failure)

    def __enter__(self) -> "_Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()
