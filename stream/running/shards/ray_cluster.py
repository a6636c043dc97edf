"""Runs each shard as a Ray task. Ray places and retries them, and the folder's checkpoints do the rest."""

import os
import secrets
from contextlib import ExitStack, redirect_stdout, suppress
from functools import cached_property
from typing import Any

from stream.errors import SettingsError, Stopped, speak_of_flags
from stream.planning.shard_count import Listings
from stream.running.shards.board import Board
from stream.running.shards.ray_connection import connected
from stream.running.shards.task import REPORT_SECONDS, News, Outcome, ShardedJob, ShardPacker
from stream.running.sizing import thread_variables
from stream.running.tuning import tune_process
from stream.settings import Settings
from stream.storage.listing import list_inputs
from stream.storage.paths import is_regular_or_new

_RETRIES = 10


class RayCluster(ExitStack):
    """The Ray at `address`, or a new one for "local". It is reached only when it is needed, and left on exit."""

    def __init__(self, address: str, shards: int | None) -> None:
        super().__init__()
        self._address = address
        self.shards = shards

    @cached_property
    def _connection(self) -> tuple[Any, dict[str, str]]:
        # Ray prints its reports, such as that of a worker's death, to stdout whatever it is told.
        self.enter_context(redirect_stdout(self.enter_context(open(os.devnull, "w"))))  # noqa: SIM115
        return self.enter_context(connected(self._address))

    @property
    def _cpus(self) -> int:
        return int(self._connection[0].cluster_resources().get("CPU", 0))

    def require_fit(self, source: Any, settings: Settings, listings: Listings | None) -> None:
        if settings.rejects is not None and not is_regular_or_new(settings.rejects):
            raise SettingsError("under --ray each shard has its own --rejects, so it must name a file")
        for listed in listings.values() if listings else [list_inputs(source, settings.exclude, follow=True)]:
            if pipe := next((each for each in listed if each.is_stream), None):
                raise SettingsError(f"--ray needs files or URLs that every shard can read, and {pipe.name} is not one")

    def usual_shards(self) -> int:
        if not (cpus := self._cpus):
            raise SettingsError("the cluster has no CPUs yet, so give --ray-shards")
        return cpus

    def run(self, job: ShardedJob, board: Board) -> None:
        (ray, environment), cpus = self._connection, self._cpus
        if job.settings.follow and job.count > cpus:
            raise SettingsError(f"under --follow all {job.count} shards must run at once, and Ray has {cpus} CPUs")
        environment |= thread_variables(max(1, cpus // job.count) if self._address == "local" else 1)
        mailbox = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Mailbox).remote()
        task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_pack)
        common = ray.put(job), secrets.token_hex(), mailbox, os.getcwd(), environment
        shards = {task.remote(shard, *common): shard for shard in range(job.count)}
        running = list(shards)
        while running:
            ended, running = ray.wait(running, num_returns=len(running), timeout=REPORT_SECONDS)
            for each in ended:
                try:
                    outcome = ray.get(each)
                except ray.exceptions.RayError as error:
                    outcome = error
                board.post(News(shards[each], outcome=outcome))
            for news in ray.get(mailbox.collect.remote(board.is_stopping)):
                board.post(news)


class _Mailbox:
    """An actor, where tasks leave their news and learn whether to stop. A restart loses nothing that matters."""

    def __init__(self) -> None:
        self._news: list[News] = []
        self._stopping = False
        self._begun: set[int] = set()

    def begin(self, shard: int) -> bool:
        if shard in self._begun:
            warning = f"shard {shard} lost its worker, and goes on from its last checkpoint"
            self._news.append(News(shard, warnings=(warning,)))
        self._begun.add(shard)
        return self._stopping

    def post(self, news: News) -> bool:
        self._news.append(news)
        return self._stopping

    def collect(self, stopping: bool) -> list[News]:
        news, self._news, self._stopping = self._news, [], stopping
        return news


# Ray gives one process many tasks of a job.
_packers: dict[str, ShardPacker] = {}


def _pack(shard: int, job: ShardedJob, key: str, mailbox: Any, folder: str, environment: dict[str, str]) -> Outcome:
    # Waiting in ray.get would lend this task's CPU to one more shard.
    if mailbox.begin.remote(shard).future().result():
        return Stopped()
    if key not in _packers:
        os.environ.update(environment)
        speak_of_flags()
        with suppress(OSError):  # Paths stay as they were given, since the checkpoint holds them.
            os.chdir(folder)
        tune_process()
        _packers[key] = ShardPacker(job)
    return _packers[key].pack_and_report(shard, lambda news: mailbox.post.remote(news).future().result())
