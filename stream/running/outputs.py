"""Whole runs into a file or a folder. Each blocks until it is done, and raises Stopped if its host stops it."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, aclosing, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio.from_thread

from stream.errors import SettingsError
from stream.formats import layout_for
from stream.model.stats import Stats
from stream.packing.accounting import FirstRejects
from stream.planning.plan import make_plan, refuse_without_folder
from stream.planning.shard_count import Listings
from stream.planning.source import Earlier
from stream.running import stages
from stream.running.chain import Chain, drive
from stream.running.host import Host
from stream.running.pump import AHEAD_BYTES
from stream.running.run import Run
from stream.running.state import State
from stream.running.trainer_checks import refuse_repeats, warn_of_several_parts
from stream.settings import PathLike, Settings
from stream.storage.paths import is_regular_or_new
from stream.stored.manifest import Manifest
from stream.writing.claim import claim_folder
from stream.writing.commit import lost_part
from stream.writing.file import open_output, output_paths, with_format
from stream.writing.folder import FolderOutput
from stream.writing.remaking import Remaker, can_remake, damaged_among

log = logging.getLogger("stream")

# Enough for tokenizing to go on while a part is synced and committed.
_FOLDER_LOOKAHEAD_BYTES = 6 << 20


def run_to_file(source: Any, settings: Settings, output: PathLike | None, host: Host) -> Stats:
    """Pack `source` into `output`, or to stdout for None."""
    settings = with_format(settings, output)
    layout_for(settings)
    refuse_without_folder(settings)
    if settings.follow and output is not None and is_regular_or_new(output):
        raise SettingsError("under --follow the file of -o would never be whole; use --out-dir or stdout")
    paths = output_paths(output, settings)
    if settings.rejects is not None and Path(settings.rejects).resolve() in map(Path.resolve, paths):
        raise SettingsError("--rejects names the output itself")
    run = Run(make_plan(source, settings, (*paths, *host.protected_paths)), host)
    refuse_repeats(run.plan)
    state = State(run)
    _write(run, state, partial(open_output, output, settings, lambda: host.stop.is_set))
    return state.stats


class Ended(NamedTuple):
    """`before` are the counts of a folder that had been finished, and one that `is_idle` has had nothing added."""

    stats: Stats
    before: Stats | None = None
    is_idle: bool = False
    first_rejects: FirstRejects = {}  # noqa: RUF012


def run_shard(
    source: Any,
    settings: Settings,
    location: str,
    host: Host,
    listings: Listings | None = None,
    preceding: Sequence[Manifest] = (),
) -> Ended:
    """One shard of a folder, or its one stream. That may go on from the last shard, after the `preceding` ones."""

    def with_preceding(stats: Stats) -> Stats:
        return Stats.total([earlier_total, stats], settings.pack_size) if preceding else stats

    earlier_total, watch = Stats.total([each.stats for each in preceding], settings.pack_size), host.watch
    if preceding:
        host = replace(host, watch=lambda progress: watch(progress._replace(stats=with_preceding(progress.stats))))
    with claim_folder(location, settings, host.reports(settings), lambda: host.stop.is_set, preceding) as folder:
        saved, protected = folder.saved(), (folder.location, *host.protected_paths)
        earlier = Earlier(saved, folder.siblings, folder.offered, keeps_splits=not folder.is_of_earlier_release)
        plan = make_plan(source, settings, protected, earlier, host.date, listings)
        if earlier.ledger is None or settings.append:
            refuse_repeats(plan)
        # An append may be one of many a day, and should not cost as much as the folder is large.
        old_parts = [part for each in (*preceding, saved) if each and not settings.append for part in each.parts]
        run = Run(plan, host, resumable=True)
        state = State(run, folder.buffers(settings.rejects))
        output = FolderOutput(folder, plan.settings, plan.schedule, state, partial(_acknowledge, host))
        _write(run, state, lambda: output, _FOLDER_LOOKAHEAD_BYTES)
        if damaged := damaged_among(old_parts, folder, lambda: host.stop.is_set):
            if not can_remake(plan.schedule, settings):
                raise lost_part(f"{folder.location}/{damaged[0].files[0].name}")
            anew = replace(earlier, saved=None, siblings=[folder.manifest])  # As one more shard would begin.
            run = Run(make_plan(source, replace(settings, rejects=None), protected, anew, None, listings), host)
            remaker = Remaker(folder, damaged)
            _write(run, State(run), lambda: closing(remaker), until=lambda: remaker.is_done)
    warn_of_several_parts(folder.manifest)
    before = with_preceding(saved.stats) if saved and saved.complete else None
    if before and plan.schedule.is_finished:  # The run read only the inputs that might have changed.
        return Ended(before, before, is_idle=True)
    return Ended(with_preceding(state.stats), before, first_rejects=state.first_rejects)


def log_outcome(location: str, settings: Settings, ended: Ended) -> None:
    stats, before, is_idle, _ = ended
    if is_idle:
        log.info("%s is already finished%s", location, ", and no input is new" * settings.append)
    elif before and (settings.append or settings.follow):
        read, packed = stats.records_read - before.records_read, stats.records_packed - before.records_packed
        log.info("%s", f"this append read {read:,} records and packed {packed:,}; the counts are the whole folder's")


def _write(
    run: Run,
    state: State,
    output: Callable[[], AbstractContextManager[stages.Output]],
    lookahead: int = AHEAD_BYTES,
    until: Callable[[], bool] = lambda: False,
) -> None:
    async def consume(chain: Chain) -> None:
        async with aclosing(stages.write(chain.bins(state, lookahead), output, run.host)) as written:
            async for _ in written:
                if until():
                    return

    drive(run, consume)


def _acknowledge(host: Host, cursor: Any) -> None:
    async def awaited(result: Awaitable[object]) -> None:
        await result

    if host.on_commit is not None and inspect.isawaitable(result := host.on_commit(cursor)):
        if host.loop_token is None:
            getattr(result, "close", lambda: None)()
            raise SettingsError("an async on_commit needs `await pack_to_folder`")
        anyio.from_thread.run(awaited, result, token=host.loop_token)
