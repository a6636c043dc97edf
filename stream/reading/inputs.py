"""Expands files, folders, globs and URLs into a list of inputs in a stable order."""

import glob
import logging
import os
import re
import stat
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from stream.errors import DataError, SettingsError, io_errors, printable

log = logging.getLogger("stream")

STDIN = "<stdin>"
ITERABLE = "<iterable>"
# A folder that holds this one was written by streampack.
PRIVATE_FOLDER = ".streampack"

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_NAME = re.compile(r"\.(jsonl?|ndjson|jsonlines|parquet|pq|zstd?|gz|bz2|xz)$", re.IGNORECASE)
_UNDER_WAY = r"\.(tmp|temp|part|partial|incomplete|inprogress|crdownload|_COPYING_)$"
_NOT_DATA_NAME = re.compile(rf"^\.|^dataset_infos?\.json$|\.md$|{_UNDER_WAY}", re.IGNORECASE)
_DATA_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"|\x28\xb5\x2f\xfd|\x1f\x8b|BZh|\xfd7zXZ|PAR1')


@dataclass(frozen=True)
class Input:
    """One file, pipe or iterable. Only a regular file has a size."""

    name: str
    size: int | None = None
    stamp: str | None = None
    inode: int | None = None
    items: Iterable[Any] | AsyncIterable[Any] | None = None
    # This run takes the records whose number, modulo `stride`, is one of `residues`.
    stride: int = 1
    residues: tuple[int, ...] = (0,)

    @property
    def label(self) -> str:
        """The name as outputs and checkpoints hold it: valid text, whatever bytes the file system has."""
        return os.fsencode(self.name).decode(errors="backslashreplace")


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def patterns_of(source: Any) -> list[str] | None:
    """The paths that `source` names, or None where it is an iterable of records."""
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    if isinstance(source, list | tuple) and source and all(isinstance(each, str | os.PathLike) for each in source):
        return [os.fspath(each) for each in source]
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable | AsyncIterable):
        raise SettingsError(f"the source must be paths or an iterable of dicts, not {type(source).__name__}")
    return None


def list_inputs(source: Any, *, follow: bool = False) -> list[Input]:
    """Each pattern's files in sorted order, and the patterns in the order given. Under `follow` none need exist."""
    patterns = patterns_of(source)
    if patterns is None:
        return [Input(ITERABLE, items=source)]
    inputs = []
    for pattern in patterns:
        if is_url(pattern) and follow:
            raise SettingsError("--follow works on local files, not on URLs")
        with io_errors(pattern, "list it"):
            found = _expand(pattern, follow)
        if not found and not follow:
            cause = "no data files in this folder" if os.path.isdir(pattern) else "no such file, and no match as a glob"
            raise DataError(cause, pattern)
        inputs += found
    return inputs


def is_data(name: str, read_start: Any, *, quiet: bool = False) -> bool:
    """Whether a file found in a folder is to be read: by its name, or failing that by its first bytes."""
    base = os.path.basename(name)
    if not _NOT_DATA_NAME.search(base) and (_DATA_NAME.search(base) or _DATA_START.match(read_start(name))):
        return True
    if not quiet and not base.startswith((".", "_")):
        log.warning("%s: not a data file, so not read", printable(name))
    return False


def _expand(pattern: str, follow: bool) -> list[Input]:
    if pattern == "-":
        return [Input(STDIN)]
    if is_url(pattern):
        from stream.reading.remote import list_remote

        return list_remote(pattern)
    # A name that exists is never a glob, whatever characters it holds.
    matches = [pattern] if os.path.lexists(pattern) else glob.glob(os.path.expanduser(pattern), recursive=True)
    names: set[str] = set()
    for match in matches:
        if not os.path.isdir(match):
            if match == pattern or _is_wanted_match(match, pattern, follow):
                names.add(os.path.normpath(match))
        elif match == pattern or not _is_output(match):
            names.update(name for name in _walk(match, ()) if is_data(name, _start_of, quiet=follow))
    inputs = []
    for name in sorted(names):
        with io_errors(name, "read it"):
            if not follow or os.path.exists(name):
                inputs.append(_local_input(name))
    return inputs


def _is_wanted_match(match: str, pattern: str, follow: bool) -> bool:
    """A wildcard does not lead into an output folder, nor, under `follow`, to a file that is about to be renamed."""
    folder = os.path.dirname(match)
    if not os.path.expanduser(pattern).startswith(folder) and _is_output(folder):
        return False
    return not (follow and re.search(_UNDER_WAY, match, re.IGNORECASE))


def _walk(folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A loop of links.
        return
    for name in os.listdir(folder):
        path = os.path.normpath(os.path.join(folder, name))
        if not os.path.isdir(path):
            yield path
        elif not name.startswith(".") and name != "__MACOSX" and not _is_output(path):
            yield from _walk(path, (*ancestors, real))


def _is_output(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, PRIVATE_FOLDER))


def _start_of(name: str) -> bytes:
    if not os.path.isfile(name):
        return b""
    with open(name, "rb") as file:
        return file.read(256)


def _local_input(name: str) -> Input:
    status = os.stat(name)
    if not stat.S_ISREG(status.st_mode):
        return Input(name)
    return Input(name, status.st_size, str(status.st_mtime_ns), status.st_ino)


def refuse_overwriting(inputs: list[Input], outputs: Iterable[Any]) -> None:
    """Refuse an output file that is an input under any name, or an output folder that holds one."""
    for output in outputs:
        for each in inputs:  # An output URL may come as a Path, which has lost a slash.
            if output and is_url(each.name) and f"{PurePath(each.name)}/".startswith(f"{PurePath(output)}/"):
                raise DataError("this input would be overwritten by the output; choose another", each.name)
        if output is None or not (os.path.isfile(output) or os.path.isdir(output)):
            continue
        target, inside = os.stat(output), os.path.realpath(output) + os.sep
        for each in inputs:
            if each.items is None and not is_url(each.name):
                with io_errors(each.name, "read it"):
                    status = os.fstat(0) if each.name == STDIN else os.stat(each.name)
                if os.path.samestat(status, target) or (
                    each.name != STDIN and os.path.realpath(each.name).startswith(inside)
                ):
                    raise DataError(
                        f"this input would be overwritten by the output {output}; choose another", each.name
                    )
