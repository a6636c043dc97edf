"""The matches of a local glob, as Python's `glob` has them. That one passes over any folder that it cannot read."""

import errno
import fnmatch
import glob
import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from stream.errors import io_errors

IsExcluded = Callable[[str], bool]

# Only root may read it, and it holds no data.
LOST_AND_FOUND = "lost+found"


def matches_of(pattern: str, is_excluded: IsExcluded) -> list[str]:
    """An excluded folder need not be readable."""
    root = "/" if pattern.startswith("/") else ""
    paths, parts = [root], pattern.removeprefix(root).split("/")
    for number, part in enumerate(parts, 1):
        paths = [match for path in paths for match in _step(path, part, number == len(parts), is_excluded)]
    return list(filter(None, paths))


def entries_of(folder: str, is_excluded: IsExcluded) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder. A folder that has just been removed holds nothing."""
    passed_over = (FileNotFoundError, NotADirectoryError, *[OSError] * is_excluded(folder))
    with io_errors(folder or os.curdir, "list it"), suppress(*passed_over), os.scandir(folder or os.curdir) as entries:
        # A link that cannot be followed may lead to a folder, which then cannot be listed.
        return [(entry.name, _may_be_folder(entry)) for entry in entries]
    return []


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        return error.errno != errno.ELOOP


def _step(folder: str, part: str, is_last: bool, is_excluded: IsExcluded) -> Iterator[str]:
    if part == "**":
        yield from [os.path.join(folder, "")] if not is_last or os.path.isdir(folder) else []
        yield from _below(folder, is_last, is_excluded, ())
    elif glob.has_magic(part):
        for name, is_folder in entries_of(folder, is_excluded):
            is_shown = name != LOST_AND_FOUND and (part.startswith(".") or not name.startswith("."))
            if is_shown and (is_folder or is_last) and fnmatch.fnmatch(name, part):
                yield os.path.join(folder, name)
    elif not is_last or _exists(os.path.join(folder, part), is_excluded):
        yield os.path.join(folder, part)


def _below(folder: str, with_files: bool, is_excluded: IsExcluded, ancestors: tuple[str, ...]) -> Iterator[str]:
    ancestors += (os.path.realpath(folder),)
    for name, is_folder in entries_of(folder, is_excluded):
        path = os.path.join(folder, name)
        if name.startswith(".") or name == LOST_AND_FOUND or (is_folder and os.path.realpath(path) in ancestors):
            continue
        yield from [path] * (is_folder or with_files)
        yield from _below(path, with_files, is_excluded, ancestors) if is_folder else ()


def _exists(path: str, is_excluded: IsExcluded) -> bool:
    passed_over = (FileNotFoundError, NotADirectoryError, *[OSError] * is_excluded(path))
    with io_errors(path, "look for it"), suppress(*passed_over):
        return bool(os.lstat(path))
    return False
