"""A job into a folder: as one stream, as one shard by hand, or as all of its shards.

A folder keeps the number of shards that it was begun with. What is appended to one of several goes on from its last
shard as one stream, so a small append makes one part, any source can be appended, and no bin changes its number.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, Protocol

from stream.dataset.folder import Folder
from stream.errors import DataError, SettingsError
from stream.model.stats import Stats
from stream.packing.accounting import fault_of_job
from stream.planning.shard_count import Listings, has_only_paths, listings_of, may_divide, shard_count
from stream.planning.source import Earlier
from stream.recipes import sources_of
from stream.running.host import Host
from stream.running.outputs import log_outcome, run_shard
from stream.running.shards.board import Board, as_one_run
from stream.running.shards.task import ShardedJob
from stream.running.warnings import warn_if_none_held_out
from stream.settings import PathLike, Settings
from stream.storage.listing import is_queue
from stream.stored.manifest import Manifest
from stream.stored.state import as_begun
from stream.writing.claim import folder_settings
from stream.writing.rejects import join_pieces
from stream.writing.shards import Shards

log = logging.getLogger("stream")


class Cluster(Protocol):
    """Where the shards run in place of this machine. `shards` is the number that the user has asked for."""

    shards: int | None

    def require_fit(self, source: Any, settings: Settings, listings: Listings | None) -> None: ...

    def usual_shards(self) -> int:
        """For a job that would not divide itself."""

    def run(self, job: ShardedJob, board: Board) -> None: ...


class Packed(NamedTuple):
    stats: Stats
    shards: int = 1


def run_to_folder(
    source: Any, settings: Settings, out_dir: PathLike, host: Host, cluster: Cluster | None = None
) -> Packed:
    """Pack `source` into `out_dir`, from wherever the last run there stopped."""
    if host.on_commit is not None and not (is_queue(source) and callable(host.on_commit)):
        raise SettingsError("on_commit must be a function, and needs a source that is a function of a cursor")
    if cluster and settings.shard is not None:
        raise SettingsError("--ray runs all shards, so it contradicts --shard; --ray-shards gives their number")
    job = _Job(source, folder_settings(settings), os.fspath(out_dir), host, cluster)
    if settings.share[1] > 1:
        return job.run_one()
    begun = job.begun()
    if settings.shard is not None:  # 0/1
        job.clear_false_start(begun, 1)
        return job.run_one()
    if job.adds_to_unfinished(begun):
        job.finish_as_dealt(begun)
        job, begun = replace(job, settings=replace(job.settings, append=True)), job.begun()
    if job.goes_on_as_one(begun):
        return job.run_after(begun)
    count, listings = job.division(begun)
    begun = job.clear_false_start(begun, count)
    return job.run_all(count, listings, begun) if count > 1 or cluster else job.run_one(listings)


@dataclass(frozen=True)
class _Job:
    source: Any
    settings: Settings
    location: str
    host: Host
    cluster: Cluster | None

    def begun(self) -> Shards:
        return Shards(self.location, lambda: self.host.stop.is_set)

    def clear_false_start(self, begun: Shards, count: int) -> Shards:
        """One stream starts afresh by itself."""
        if not begun.is_false_start or count == begun.count == 1:
            return begun
        begun.remove(self.settings.rejects)
        return self.begun()

    def adds_to_unfinished(self, begun: Shards) -> bool:
        """The first job was cut short, and by now there may be more inputs than it dealt out."""
        adds = (self.settings.append or self.settings.follow) and has_only_paths(self.source)
        is_first = not any(each.appends for each in begun.manifests.values())
        return bool(
            adds and is_first and begun.first and not (begun.are_level or begun.is_false_start) and begun.dealt()
        )

    def finish_as_dealt(self, begun: Shards) -> None:
        job, dealt = replace(self, settings=replace(self.settings, append=False, follow=False)), begun.dealt()
        listings = {name: [each for each in own if each.label in dealt] for name, own in job._listings(begun).items()}
        job.run_all(begun.count or 1, listings, begun)

    def goes_on_as_one(self, begun: Shards) -> bool:
        """Shards that have followed files have each had a part of every one, so they can only go on together."""
        are_ready = begun.are_level and not any(each.followed for each in begun.manifests.values())
        adds = (self.settings.append or self.settings.follow) and not (self.cluster or begun.is_false_start)
        return begun.have_become_one or (adds and are_ready)

    def division(self, begun: Shards) -> tuple[int, Listings | None]:
        """The number of shards, and the inputs if it took listing them. Claiming the folder refuses a wrong number."""
        source, settings, count = self.source, self.settings, None if begun.is_false_start else begun.count
        is_followed = settings.follow or any(each.followed for each in begun.manifests.values())
        divides = count is None and may_divide(source, settings)
        goes_on = count not in (None, 1) and has_only_paths(source) and not (settings.follow or settings.after)
        if not (self.cluster or divides or goes_on):
            return 1, None
        listings = None if is_followed else self._listings(begun)
        count = count or (shard_count(source, settings, listings) if divides and listings else 1)
        if self.cluster:
            self.cluster.require_fit(source, settings, listings)
            is_settled = count > 1 or (begun.count and not begun.is_false_start)
            return self.cluster.shards or (count if is_settled else self.cluster.usual_shards()), listings
        has_pipe = any(each.is_stream for listed in (listings or {}).values() for each in listed)
        return 1 if has_pipe else count, listings

    def _listings(self, begun: Shards) -> Listings:
        first = [begun.first] if begun.first and not begun.is_false_start else []
        earlier = Earlier(siblings=first, keeps_splits=not any(each.implied for each in first))
        return listings_of(self.source, self.settings, earlier)

    def run_one(self, listings: Listings | None = None, preceding: Sequence[Manifest] = ()) -> Packed:
        ended = run_shard(self.source, self.settings, self.location, self.host, listings, preceding)
        log_outcome(self.location, self.settings, ended)
        return Packed(ended.stats, len(preceding) + 1)

    def run_after(self, begun: Shards) -> Packed:
        """The last shard takes over the inputs of all, after which nothing could show that they had disagreed."""
        if not begun.have_become_one:
            self._require_whole("nothing can be added, since")
            self._join_rejects(begun)
        return self.run_one(preceding=list(begun.manifests.values())[:-1])

    def run_all(self, count: int, listings: Listings | None, begun: Shards) -> Packed:
        settings, job = self.settings, self._for_shards(count, listings, begun)
        board = Board(job, self.host, begun.manifests)
        self._join_rejects(begun)
        if begun.first and not begun.are_level:
            finished = sum(each.complete for each in begun.manifests.values())
            log.info("resuming with %d of %d shards finished", finished, count)
        with as_one_run(count):
            if self.cluster:
                self.cluster.run(job, board)
            else:
                from stream.running.shards.local import run_locally

                run_locally(job, board, self.host)
        ended = board.total()
        if settings.rejects is not None:
            self._join_rejects(self.begun())
        names = [each.name for each in sources_of(self.source) if each.name]
        if fault := fault_of_job(ended.stats, names, settings.validation, ended.first_rejects):
            raise fault
        self._require_whole("all shards ended, yet")
        if count > 1 and ended.before is None:
            warn_if_none_held_out(settings, ended.stats)
        log_outcome(self.location, settings, ended)
        return Packed(ended.stats, count)

    def _for_shards(self, count: int, listings: Listings | None, begun: Shards) -> ShardedJob:
        settings, protected = self.settings, self.host.protected_paths
        if listings and count > 1 and begun.count is None:
            begun.note_dealt(chain.from_iterable(listings.values()), count, settings, self.host.reports(settings))
        elif listings and (dealt := begun.dealt()):
            listings = {
                name: [replace(each, dealt_size=dealt.get(each.label)) for each in own]
                for name, own in listings.items()
            }
        if count > 1 and settings.rejects is not None:
            protected += (settings.rejects,)
        date = as_begun(settings, begun.first.settings if begun.first else None).template_date
        return ShardedJob(self.source, settings, self.location, count, listings, protected, str(date))

    def _require_whole(self, lead: str) -> None:
        """Shards that begin at once cannot see each other, and each node may have written to a disk of its own."""
        try:
            problems = Folder.open(self.location).problems
        except DataError as error:
            problems = [str(error)]
        if problems:
            question = "; do all nodes share this folder?" * bool(self.cluster)
            raise DataError(f"{lead} {problems[0]}{question}", self.location)

    def _join_rejects(self, shards: Shards) -> None:
        """Also before a run, since the last may have been killed at this step."""
        if self.settings.rejects is not None and shards.are_level and shards.count:
            join_pieces(self.settings.rejects, shards.count, keeps_earlier=shards.manifests[0].appends > 0)
