"""Runs every shard of a folder as a Ray task. Ray places and retries them, and the folder's checkpoints do the rest."""

import logging
import os
import re
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from stream.dataset.folder import Folder
from stream.errors import DataError, SettingsError, Stopped, StreamError, import_extra, io_errors, speak_of_flags
from stream.model.stats import Stats
from stream.packing.accounting import nothing_packed
from stream.running.host import Host, tune_process
from stream.running.outputs import run_to_folder
from stream.running.progress import Progress
from stream.running.ray.reaper import reaping
from stream.settings import PathLike, Settings
from stream.storage.listing import list_inputs
from stream.storage.paths import PRIVATE_FOLDER, is_regular_or_new, is_url
from stream.storage.store import open_store
from stream.stored.manifest import Names
from stream.stored.state import as_begun
from stream.threads import Job, stopped_by
from stream.writing.claim import folder_settings
from stream.writing.commit import Committer

log = logging.getLogger("stream")

_RETRIES = 10
_CONNECT_SECONDS = 20
_REPORT_SECONDS = 0.25
# Ray reads these when it is imported. Under `uv run` it would otherwise upload the working folder, data and all.
_ANY_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# On any system, this keeps Ray on loopback, and from finding its own address by a route to a public one.
_LOCAL_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def run_on_ray(
    source: Any, settings: Settings, out_dir: PathLike, host: Host, address: str, shards: int | None
) -> tuple[Stats, int]:
    """Pack `source` on the Ray at `address`, or on a new one for "local". Gives the total and the number of shards."""
    if settings.shard is not None:
        raise SettingsError("--ray runs all shards, so it contradicts --shard; --ray-shards gives their number")
    if settings.rejects is not None and not is_regular_or_new(settings.rejects):
        raise SettingsError("under --ray each shard has its own --rejects, so it must name a file")
    settings, location = folder_settings(settings), os.fspath(out_dir)
    with _each_warning_once(), stopped_by(lambda: host.stop.is_set):
        size = _input_size(source, settings)
        begun_shards, begun_settings = _begun(location, host)
        date = as_begun(settings, begun_settings).template_date
        # Ray prints its reports, such as that of a worker's death, to stdout whatever it is told.
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), _connected(address) as (ray, environment):
            cpus = int(ray.cluster_resources().get("CPU", 0))
            count = shards or begun_shards or cpus
            if not count:
                raise SettingsError("the cluster has no CPUs yet, so give --ray-shards")
            if settings.follow and count > cpus:
                raise SettingsError(f"under --follow all {count} shards must run at once, and Ray has {cpus} CPUs")
            # An engine would start a thread for every core of the machine, in every shard.
            threads = str(max(1, cpus // count) if address == "local" else 1)
            environment |= {
                name: os.environ.get(name, threads) for name in ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS")
            }
            board = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Board).remote()
            task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_shard)
            common = (source, location, host.protected_paths, board, os.getcwd(), environment)
            tasks = [
                task.remote(_shard_settings(settings, Names(shard, count)), date, *common) for shard in range(count)
            ]
            total = Stats.total(_supervise(ray, tasks, board, host, size, settings.pack_size), settings.pack_size)
    if total.records_read and not total.records_packed:
        raise nothing_packed(total, None)
    try:
        problems = Folder.open(location).problems
    except DataError as error:
        problems = [str(error)]
    if problems:  # Each node may have written to a disk of its own.
        raise DataError(f"all shards ended, yet {problems[0]}; do all nodes share this folder?", location)
    return total, count


def _input_size(source: Any, settings: Settings) -> int | None:
    inputs = list_inputs(source, settings.exclude, follow=settings.follow)
    for each in inputs:
        if each.size is None and not is_url(each.name):
            raise SettingsError(f"--ray needs files or URLs that every shard can read, and {each.name} is not one")
    sizes = [each.size for each in inputs if each.size is not None]
    return sum(sizes) if len(sizes) == len(inputs) and not settings.follow else None


def _begun(location: str, host: Host) -> tuple[int | None, dict[str, Any] | None]:
    """The number of shards and the settings of the run that the folder holds, if it holds one."""
    with io_errors(location, "read it"):
        store, count = open_store(location, lambda: host.stop.is_set), None
        # A shard's private folder comes before its manifest, and has the same tag.
        claimed = [f"manifest{run.removeprefix('run')}.json" for run in store.sizes(PRIVATE_FOLDER)]
        for names in filter(None, map(Names.of_manifest, [*store.sizes(), *claimed])):
            count = names.shards
            if last := Committer(store, location, names).last:
                return count, last.manifest.settings
    return count, None


def _shard_settings(settings: Settings, names: Names) -> Settings:
    rejects = None if settings.rejects is None else names.tag.join(os.path.splitext(settings.rejects))
    return replace(settings, shard=(names.shard, names.shards), rejects=rejects)


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Every shard lists the same inputs, and has the same to say of them."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def _connected(address: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """Ray, and the variables that tasks must set. A Ray that was started here is gone afterwards."""
    is_local = address == "local"
    os.environ.update(_ANY_RAY | (_LOCAL_RAY if is_local else {}))
    ray = import_extra("ray", "ray")
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    on_sigterm, home = signal.getsignal(signal.SIGTERM), os.path.expanduser("~")
    with ExitStack() as stack:
        if is_local:
            # Even with usage reporting off, Ray asks the clouds' metadata addresses where it is running, unless a
            # cluster description lies in the home folder. So its own processes get a home with an empty one.
            ray_home = stack.enter_context(tempfile.TemporaryDirectory(prefix="streampack-"))
            stack.enter_context(reaping(ray_home))
            Path(ray_home, "ray_bootstrap_config.yaml").write_text("{}\n")
            os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=ray_home)
            # Without a token Ray would make one there, and say so on stderr.
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            # A TPU would also make it ask a metadata address. No data goes through the object store.
            options |= {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
            options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        stack.callback(ray.shutdown)
        try:
            # Ray itself would try a wrong address for minutes, with a warning each time.
            if head := re.fullmatch(r"([\w.-]+):(\d+)", address):
                socket.create_connection((head[1], int(head[2])), _CONNECT_SECONDS).close()
            ray.init(address, **options)
        except Exception as error:
            raise SettingsError(f"--ray {address}: cannot use this Ray: {_first_line(error)}") from error
        finally:
            os.environ["HOME"] = home
            if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's handler exits without a checkpoint.
                signal.signal(signal.SIGTERM, on_sigterm)
        try:
            yield ray, {"HOME": home} if is_local else {}
        except ray.exceptions.RayTaskError:
            raise  # A bug, whose traceback is wanted.
        except ray.exceptions.RayError as error:
            raise DataError(f"Ray failed: {_first_line(error)}; run the command again to resume") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _supervise(
    ray: Any, tasks: list[Any], board: Any, host: Host, size: int | None, pack_size: int | None
) -> list[Stats]:
    """Show progress until all tasks have ended. The first to fail has the others checkpoint and stop."""
    results: list[Stats] = []
    failure: Exception | None = None
    running = tasks
    while running:
        ended, running = ray.wait(running, num_returns=len(running), timeout=_REPORT_SECONDS)
        for task in ended:
            try:
                outcome = ray.get(task)
            except ray.exceptions.RayError as error:
                outcome = error
            if isinstance(outcome, Stats):
                results.append(outcome)
            elif failure is None or isinstance(failure, Stopped):
                failure = outcome
        reports, warnings = ray.get(board.collect.remote(host.stop.is_set or failure is not None))
        for warning in warnings:
            log.warning("%s", warning)
        if reports:
            combined = _combined(reports, len(tasks), size, pack_size)
            host.watch(combined)
    if failure is not None:
        raise failure
    return results


def _combined(reports: list[Progress], shards: int, size: int | None, pack_size: int | None) -> Progress:
    """Shards may read the same file, and some have not begun, so each counts for an equal share of the input."""
    read = skipped = 0.0
    for each in reports:
        weight = size / shards / each.bytes_total if size and each.bytes_total else 1
        read, skipped = read + each.bytes_read * weight, skipped + each.bytes_skipped * weight
    return Progress(Stats.total([each.stats for each in reports], pack_size), round(read), round(skipped), size)


class _Board:
    """An actor, where tasks leave their news and learn whether to stop. A restart loses nothing that matters."""

    def __init__(self) -> None:
        self._readings: dict[int, Progress] = {}
        self._warnings: list[str] = []
        self._stopping = False
        self._begun: set[int] = set()

    def begin(self, shard: int) -> bool:
        if shard in self._begun:
            self._warnings.append(f"shard {shard} lost its worker, and goes on from its last checkpoint")
        self._begun.add(shard)
        return self._stopping

    def post(self, shard: int, progress: Progress | None, warnings: list[str]) -> bool:
        if progress is not None:
            self._readings[shard] = progress
        self._warnings += warnings
        return self._stopping

    def collect(self, stopping: bool) -> tuple[list[Progress], list[str]]:
        warnings, self._warnings, self._stopping = self._warnings, [], stopping
        return list(self._readings.values()), warnings


class _Reporter(logging.Handler):
    """A task's side of the board."""

    def __init__(self, board: Any, shard: int, protected_paths: tuple[Any, ...]) -> None:
        super().__init__(logging.WARNING)
        self.host = Host(watch=self._watch, protected_paths=protected_paths)
        self._board, self._shard = board, shard
        self._progress: Progress | None = None
        self._warnings: deque[str] = deque()

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(record.getMessage())

    def _watch(self, progress: Progress) -> None:
        self._progress = progress

    @contextmanager
    def posting(self) -> Iterator[None]:
        """Post from a thread of its own, so that a shard which waits for a silent store still learns of a stop."""
        ended = threading.Event()

        def keep_posting() -> None:
            while not ended.wait(_REPORT_SECONDS):
                self.post()

        job = Job("report", keep_posting, ended.set)
        try:
            yield
        finally:
            ended.set()
            job.join()

    def post(self) -> None:
        warnings = [self._warnings.popleft() for _ in range(len(self._warnings))]
        # Waiting in ray.get would lend this task's CPU to one more shard.
        if self._board.post.remote(self._shard, self._progress, warnings).future().result():
            self.host.stop.set()


def _run_shard(
    settings: Settings,
    date: str,
    source: Any,
    location: str,
    protected_paths: tuple[Any, ...],
    board: Any,
    folder: str,
    environment: dict[str, str],
) -> Stats | Exception:
    """An error that a user can cause is returned, so that Ray neither retries it nor wraps it in a traceback."""
    os.environ.update(environment)
    speak_of_flags()
    with suppress(OSError):  # Paths stay as they were given, since the checkpoint holds them.
        os.chdir(folder)
    tune_process()
    reporter = _Reporter(board, settings.share[0], protected_paths)
    reporter.host.date = date
    if board.begin.remote(settings.share[0]).future().result():
        return Stopped()
    log.addHandler(reporter)
    try:
        with reporter.posting(), stopped_by(lambda: reporter.host.stop.is_set):
            return run_to_folder(source, settings, location, reporter.host)
    except (StreamError, Stopped, OSError, MemoryError) as error:
        return error
    finally:
        log.removeHandler(reporter)
        reporter.post()
