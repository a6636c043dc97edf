"""`pack` and the writers. Each takes a `Settings`, options as keywords, or both, of which the keywords win."""

from collections.abc import Callable
from typing import Any, Unpack

from anyio.lowlevel import current_token

from stream.errors import SettingsError, Stopped
from stream.model.stats import Stats
from stream.options import Options
from stream.recipes import Recipe
from stream.running.host import Host
from stream.running.iterator import PackRun
from stream.running.outputs import run_to_file
from stream.running.shards.driver import run_to_folder
from stream.settings import PathLike, Settings
from stream.threads import Job

_Write = Callable[[Any, Settings, PathLike, Host], Stats]


def pack(
    source: Any = None,
    settings: Settings | None = None,
    *,
    recipe: PathLike | Recipe | None = None,
    **options: Unpack[Options],
) -> PackRun:
    """Pack `source` into bins, while it is still being read.

    `source` is a path, glob, folder, URL or "-", or a list or generator of those. It may be a sync or async iterable
    of dicts, a `Dataset`, a DataFrame, or a list of such. For a queue it is a function that is given a cursor, or at
    first None, and yields the (cursor, record) pairs that follow it. It may also be a `Recipe`, or None where `recipe`
    names a file of one.
    """
    return PackRun(*_resolved(source, recipe, settings, options))


async def pack_to_file(
    source: Any,
    output: PathLike,
    settings: Settings | None = None,
    *,
    recipe: PathLike | Recipe | None = None,
    **options: Unpack[Options],
) -> Stats:
    """Pack `source` into one file, which appears only when whole. Its suffix gives the format."""
    return await _awaited(run_to_file, *_resolved(source, recipe, settings, options), output)


async def pack_to_folder(
    source: Any,
    out_dir: PathLike,
    settings: Settings | None = None,
    *,
    recipe: PathLike | Recipe | None = None,
    on_commit: Callable[[Any], object] | None = None,
    **options: Unpack[Options],
) -> Stats:
    """Pack `source` into numbered parts. Cancelling it checkpoints, and calling it again resumes.

    If `source` is a queue, `on_commit` is given each cursor up to which its records are safe. It may be async.
    """
    return await _awaited(_to_folder, *_resolved(source, recipe, settings, options), out_dir, on_commit)


def pack_to_file_sync(
    source: Any,
    output: PathLike,
    settings: Settings | None = None,
    *,
    recipe: PathLike | Recipe | None = None,
    **options: Unpack[Options],
) -> Stats:
    """`pack_to_file` as a plain call."""
    return _blocking(run_to_file, *_resolved(source, recipe, settings, options), output)


def pack_to_folder_sync(
    source: Any,
    out_dir: PathLike,
    settings: Settings | None = None,
    *,
    recipe: PathLike | Recipe | None = None,
    on_commit: Callable[[Any], object] | None = None,
    **options: Unpack[Options],
) -> Stats:
    """`pack_to_folder` as a plain call. A KeyboardInterrupt checkpoints."""
    return _blocking(_to_folder, *_resolved(source, recipe, settings, options), out_dir, on_commit)


def _to_folder(source: Any, settings: Settings, out_dir: PathLike, host: Host) -> Stats:
    return run_to_folder(source, settings, out_dir, host).stats


def _resolved(
    source: Any, recipe: PathLike | Recipe | None, settings: Settings | None, options: Options
) -> tuple[Any, Settings]:
    if recipe is not None:
        from stream.recipe_files import load_recipe

        if source is not None:
            raise SettingsError("a recipe names its own inputs, so the source must be None")
        source = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    return source, source.settings(options, settings) if isinstance(source, Recipe) else Settings.of(options, settings)


async def _awaited(
    write: _Write, source: Any, settings: Settings, place: PathLike, on_commit: Callable[[Any], object] | None = None
) -> Stats:
    host = Host(loop_token=current_token(), on_commit=on_commit)
    job = host.start("run", lambda: write(source, settings, place, host))
    try:
        await job.joined()
    finally:
        await host.stop_and_wait()
        _raise_failure(job)
    return job.result()


def _blocking(
    write: _Write, source: Any, settings: Settings, place: PathLike, on_commit: Callable[[Any], object] | None = None
) -> Stats:
    host = Host(on_commit=on_commit)
    job = host.start("run", lambda: write(source, settings, place, host))
    try:
        job.join()
    finally:
        host.stop.set()
        host.join()
        _raise_failure(job)
    return job.result()


def _raise_failure(job: Job[Stats]) -> None:
    """Even when the caller is being cancelled: a checkpoint that failed must not pass unnoticed."""
    if job.error is not None and not isinstance(job.error, Stopped):
        raise job.error
