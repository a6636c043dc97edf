"""A job into a folder: as one stream, as one shard by hand, or as all of its shards.

A folder keeps the number of shards that it was begun with. What is appended to one of several goes on from its last
shard as one stream, so a small append makes one part, any source can be appended, and no bin changes its number.
"""

import os
from typing import Any, NamedTuple, Protocol

from stream.dataset.folder import Folder
from stream.errors import DataError, SettingsError
from stream.model.stats import Stats
from stream.packing.accounting import nothing_packed
from stream.planning.shard_count import Listings, has_only_paths, listings_of, may_divide, shard_count
from stream.planning.source import Earlier
from stream.running.host import Host
from stream.running.outputs import log_outcome, run_shard
from stream.running.shards.board import Board, each_warning_once
from stream.running.shards.task import ShardedJob
from stream.running.warnings import warn_if_none_held_out
from stream.settings import PathLike, Settings
from stream.storage.listing import is_queue
from stream.stored.state import as_begun
from stream.writing.claim import folder_settings
from stream.writing.rejects import join_pieces
from stream.writing.shards import Shards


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
    source: Any, given: Settings, out_dir: PathLike, host: Host, cluster: Cluster | None = None
) -> Packed:
    """Pack `source` into `out_dir`, from wherever the last run there stopped."""
    if host.on_commit is not None and not (is_queue(source) and callable(host.on_commit)):
        raise SettingsError("on_commit must be a function, and needs a source that is a function of a cursor")
    if cluster and given.shard is not None:
        raise SettingsError("--ray runs all shards, so it contradicts --shard; --ray-shards gives their number")
    settings, location = folder_settings(given), os.fspath(out_dir)
    if settings.shard:
        return _one(source, settings, location, host)
    begun = Shards(location, lambda: host.stop.is_set)
    if given.shard is None and _goes_on_as_one(begun, settings, cluster):
        _join_rejects(settings, begun)
        return _one(source, settings, location, host, begun=begun)
    count, listings = (1, None) if given.shard else _division(source, settings, begun, cluster)
    if begun.are_false_starts and count != begun.count:
        begun.remove_false_starts(settings.rejects)
        begun = Shards(location, lambda: host.stop.is_set)
    if count == 1 and not cluster:
        return _one(source, settings, location, host, listings)
    listings = listings and {name: begun.as_dealt(listed) for name, listed in listings.items()}
    date = as_begun(settings, begun.first.settings if begun.first else None).template_date
    protected = (*host.protected_paths, *filter(None, [settings.rejects if count > 1 else None]))
    return _all(ShardedJob(source, settings, location, count, listings, protected, str(date)), begun, host, cluster)


def _goes_on_as_one(begun: Shards, settings: Settings, cluster: Cluster | None) -> bool:
    """Shards that have followed files have each had a part of every one, so they can only go on together."""
    are_ready = begun.are_level and not any(each.followed for each in begun.manifests.values())
    return begun.have_become_one or ((settings.append or settings.follow) and are_ready and not cluster)


def _division(source: Any, settings: Settings, begun: Shards, cluster: Cluster | None) -> tuple[int, Listings | None]:
    """The number of shards, and the inputs if it took listing them. Claiming the folder refuses a wrong number."""
    count, first = None if begun.are_false_starts else begun.count, begun.first
    if not cluster and (count == 1 or settings.follow or settings.after or not has_only_paths(source)):
        return 1, None
    divides = count is None and may_divide(source, settings)
    if not (cluster or count or divides):
        return 1, None
    listings = None
    if not (settings.follow or (first and first.followed)):
        earlier = Earlier(siblings=[first] if first else [], keeps_splits=not (first and first.implied))
        listings = listings_of(source, settings, earlier)
    own = shard_count(source, settings, listings) if divides and listings else 1
    if cluster:
        cluster.require_fit(source, settings, listings)
        return cluster.shards or count or (own if own > 1 else cluster.usual_shards()), listings
    has_pipe = any(each.is_stream for listed in (listings or {}).values() for each in listed)
    return 1 if has_pipe else count or own, listings


def _one(
    source: Any,
    settings: Settings,
    location: str,
    host: Host,
    listings: Listings | None = None,
    begun: Shards | None = None,
) -> Packed:
    preceding = list(begun.manifests.values())[:-1] if begun else []
    ended = run_shard(source, settings, location, host, listings, preceding)
    log_outcome(location, settings, ended)
    return Packed(ended.stats, len(preceding) + 1)


def _all(job: ShardedJob, begun: Shards, host: Host, cluster: Cluster | None) -> Packed:
    settings, board = job.settings, Board(job, host, begun.manifests)
    _join_rejects(settings, begun)
    with each_warning_once():
        if cluster:
            cluster.run(job, board)
        else:
            from stream.running.shards.local import run_locally

            run_locally(job, board, host)
    ended = board.total()
    if ended.stats.records_read and not ended.stats.records_packed:
        raise nothing_packed(ended.stats, None)
    _require_whole(job.location, cluster)
    _join_rejects(settings, Shards(job.location, lambda: host.stop.is_set) if settings.rejects else begun)
    if job.count > 1 and ended.before is None:
        warn_if_none_held_out(settings, ended.stats)
    log_outcome(job.location, settings, ended)
    return Packed(ended.stats, job.count)


def _require_whole(location: str, cluster: Cluster | None) -> None:
    """Shards that begin at once cannot see each other, and each node may have written to a disk of its own."""
    try:
        problems = Folder.open(location).problems
    except DataError as error:
        problems = [str(error)]
    if problems:
        raise DataError(
            f"all shards ended, yet {problems[0]}" + "; do all nodes share this folder?" * bool(cluster), location
        )


def _join_rejects(settings: Settings, shards: Shards) -> None:
    """Also before a run, since the last may have been killed at this step."""
    if settings.rejects is not None and shards.are_level and shards.count:
        join_pieces(settings.rejects, shards.count, keeps_earlier=shards.manifests[0].appends > 0)
