"""The inputs that a local path or glob leads to."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from stream.errors import io_errors
from stream.storage.data_files import UNDER_WAY, data_files
from stream.storage.globbing import LOST_AND_FOUND, IsExcluded, entries_of, matches_of
from stream.storage.inputs import Input
from stream.storage.paths import PRIVATE_FOLDER
from stream.storage.saved_datasets import SavedDatasets


def list_local(pattern: str, follow: bool, is_excluded: IsExcluded) -> list[Input]:
    """The file, the data files under the folder, or the matches of the glob. Under `follow`, any may vanish."""
    matched, in_folders = _found(pattern, follow, is_excluded)
    is_one_file = os.path.isfile(pattern)
    heeds_saved_datasets = not (is_one_file or follow)  # In a feed, one may be half written.
    if is_one_file and not follow:
        SavedDatasets(matched, _start_of).warn_if_unlisted(os.path.normpath(pattern))
    inputs = []
    for name, is_doubtful in data_files(matched, in_folders, _start_of, heeds_saved_datasets=heeds_saved_datasets):
        try:
            inputs.append(Input(name, is_doubtful=True) if is_doubtful else _local_input(name))
        except OSError as error:
            if not (follow and isinstance(error, FileNotFoundError)):
                with io_errors(name, "read it"):
                    raise
    return _with_links_marked(inputs)


def _found(pattern: str, follow: bool, is_excluded: IsExcluded) -> tuple[set[str], set[str]]:
    """The files that the pattern matches, and those in the folders that it matches."""
    # A name that exists is never a glob, whatever characters it holds.
    matches = [pattern] if os.path.lexists(pattern) else matches_of(os.path.expanduser(pattern), is_excluded)
    is_in_output = cache(partial(_is_in_output, pattern))
    matches = [each for each in matches if not is_in_output(os.path.dirname(each))]
    matched, in_folders = set[str](), set[str]()
    for match in matches:
        if not os.path.isdir(match):
            if match == pattern or not (follow and UNDER_WAY.search(match)):  # It is about to be renamed.
                matched.add(os.path.normpath(match))
        elif match == pattern or not _is_output(match) or (not follow and all(map(_is_output, matches))):
            in_folders.update(_walk(match, is_excluded, ()))
    return matched, in_folders


def _is_in_output(pattern: str, folder: str) -> bool:
    """A wildcard does not lead into an output folder, or into the one within it that has its validation split."""
    folders = [folder, os.path.dirname(folder)] if os.path.basename(folder) == "validation" else [folder]
    return any(not os.path.expanduser(pattern).startswith(each) and _is_output(each) for each in folders)


def _walk(folder: str, is_excluded: IsExcluded, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A loop of links.
        return
    prefix = os.path.normpath(os.path.join(folder, "_"))[:-1]
    for name, is_folder in entries_of(folder, is_excluded):
        path = prefix + name
        if not is_folder:
            yield path
        elif not name.startswith(".") and name not in ("__MACOSX", LOST_AND_FOUND) and not _is_output(path):
            yield from _walk(path, is_excluded, (*ancestors, real))


def _is_output(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, PRIVATE_FOLDER))


def _start_of(name: str, size: int) -> bytes:
    with io_errors(name, "read it"), suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISREG(os.stat(name).st_mode):
            with open(name, "rb") as file:
                return file.read(size)
    return b""


def _local_input(name: str) -> Input:
    status = os.stat(name)
    if not stat.S_ISREG(status.st_mode):
        return Input(name)
    return Input(name, status.st_size, str(status.st_mtime_ns), status.st_ino)


def _with_links_marked(inputs: list[Input]) -> list[Input]:
    """Of several names for one file, the one that counts is the first that passes through the fewest links."""
    inodes = Counter(each.inode for each in inputs)
    real = {each.name: os.path.realpath(each.name) for each in inputs if each.inode and inodes[each.inode] > 1}
    counted: dict[str, str] = {}
    for name in sorted(real, key=_links_in):
        counted.setdefault(real[name], name)
    links = {name: counted[path] for name, path in real.items() if counted[path] != name}
    return [replace(each, same_as=links[each.name]) if each.name in links else each for each in inputs]


def _links_in(name: str) -> int:
    return sum(path.is_symlink() for path in (Path(name), *Path(name).parents))
