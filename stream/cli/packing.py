"""`streampack pack`: signals, progress and the summary around a run."""

import json
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from stream.cli.summary import summary
from stream.errors import SettingsError, Stopped, io_errors
from stream.model.stats import Stats
from stream.running.host import Host
from stream.running.outputs import run_to_file
from stream.running.progress import LogProgress, Progress
from stream.running.shards.driver import run_to_folder
from stream.settings import Settings
from stream.storage.paths import is_regular_or_new
from stream.threads import Job, Signal, stopped_by
from stream.writing.file import require_write_access

# How long a signal waits for a reader of stdout to take the rest of a row.
_STALLED_SECONDS = 1.5


def run_pack(
    source: Any,
    settings: Settings,
    loading: Job[Any] | None,
    output: str | None,
    out_dir: str | None,
    ray: str | None,
    ray_shards: int | None,
    stats: str | None,
    quiet: bool,
) -> None:
    began = time.monotonic()
    output = None if output == "-" else output
    if output is not None and out_dir is not None:
        raise SettingsError("-o and --out-dir contradict each other")
    if out_dir is None and (ray or settings.part_bins):
        raise SettingsError(f"{'--ray' if ray else '--part-bins'} needs --out-dir")
    if ray_shards and not ray:
        raise SettingsError("--ray-shards needs --ray")
    if stats is not None:
        check_stats_path(stats, out_dir, output, settings.rejects)
    log_to_stderr(logging.WARNING if quiet else logging.INFO)
    shows_bar = not quiet and os.isatty(2) and not (output is None and out_dir is None and os.isatty(1))
    shards, signals, latest = 1, list[int](), Stats()
    with progress_bar(shows_bar) as show:

        def watch(progress: Progress) -> None:
            nonlocal latest
            latest = progress.stats
            show(progress)

        host = Host(watch=watch, protected_paths=() if stats is None else (stats,), tokenizer=loading)
        _stop_on_signals(host.stop, signals, may_stall=out_dir is None and not (output and is_regular_or_new(output)))
        try:
            # In a thread, so that a signal's handler never runs in the middle of the run's own code.
            if out_dir is None:
                result = host.start("run", lambda: run_to_file(source, settings, output, host)).result()
            elif not ray:
                result, shards = host.start("run", lambda: run_to_folder(source, settings, out_dir, host)).result()
            else:
                from stream.running.shards.ray_cluster import RayCluster

                # Ray sets handlers of signals, which only this thread can.
                with RayCluster(ray, ray_shards) as cluster, stopped_by(lambda: host.stop.is_set):
                    result, shards = run_to_folder(source, settings, out_dir, host, cluster)
            status = 0
        except Stopped:
            result, status = latest, 128 + signals[0]
    # A signal is how a followed run ends, so that one has its summary all the same.
    if not status or settings.follow:
        if stats is not None:
            with io_errors(stats, "write it"):
                Path(stats).write_text(json.dumps(result.to_dict(), indent=1) + "\n")
        if not quiet:
            from stream.cli.next_steps import next_steps

            click.echo(summary(result, settings, time.monotonic() - began, shards), err=True)
            click.echo("" if status else next_steps(settings, output, out_dir), err=True, nl=False)
    raise click.exceptions.Exit(status)


def check_stats_path(stats: str, out_dir: str | None, *others: Any) -> None:
    """The file is written last, so a mistake in its name should not wait until then."""
    path = Path(stats).resolve()
    if os.path.isdir(path) or not (os.path.isdir(path.parent) or (out_dir and path.parent == Path(out_dir).resolve())):
        raise SettingsError(f"--stats {stats}: not a file in an existing folder")
    if is_regular_or_new(stats) and any(other and Path(other).resolve() == path for other in others):
        raise SettingsError(f"--stats {stats} is also another output")
    try:
        try:
            require_write_access(stats)
        except FileNotFoundError:
            if path.parent.is_dir():  # Otherwise it is the output's folder, which the run makes and writes to first.
                # Hidden, since another shard that is starting would refuse a folder with a stranger's file in it.
                tempfile.TemporaryFile(prefix=".", dir=path.parent).close()
    except OSError as error:
        raise SettingsError(f"--stats {stats}: cannot write it: {error.strerror}") from error


def log_to_stderr(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("streampack: %(message)s"))
    log = logging.getLogger("stream")
    log.addHandler(handler)
    log.setLevel(level)
    log.propagate = False


def _stop_on_signals(stop: Signal, received: list[int], *, may_stall: bool) -> None:
    """The first signal asks the run to stop at a safe point. A second one ends the process at once."""

    def handle(number: int, frame: object) -> None:
        if received:
            os._exit(128 + number)
        received.append(number)
        stop.set()
        if may_stall:
            threading.Timer(_STALLED_SECONDS, os._exit, [128 + number]).start()

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, handle)


@contextmanager
def progress_bar(shown: bool) -> Iterator[Callable[[Progress], None]]:
    if not shown:
        yield LogProgress()
        return
    from tqdm import tqdm
    from tqdm.contrib.logging import logging_redirect_tqdm

    # The default lock is a semaphore, which an abrupt exit would leave behind.
    tqdm.set_lock(threading.RLock())
    bar = tqdm(unit="B", unit_scale=True, leave=False, dynamic_ncols=True, miniters=0, file=sys.stderr)

    def watch(progress: Progress) -> None:
        bar.total, bar.initial = progress.bytes_total, progress.bytes_skipped
        bar.set_postfix_str(f"{progress.stats.bins:,} bins, fill {progress.stats.fill:.2%}", refresh=False)
        bar.update(progress.bytes_read - bar.n)

    with bar, logging_redirect_tqdm([logging.getLogger("stream")]):
        yield watch
