"""Turns a source into a list of inputs in a stable order: files, folders, globs and URLs, or a Python object."""

import logging
import os
import re
from collections.abc import AsyncIterable, Iterable, Mapping
from fnmatch import fnmatch
from functools import partial
from typing import Any

from stream.errors import DataError, SettingsError, io_errors, printable
from stream.recipes import Recipe
from stream.storage.data_frames import as_records
from stream.storage.excluding import is_excluded, refuse_doubtful, refuse_splits
from stream.storage.inputs import ITERABLE, QUEUE, Input, has_data_suffix
from stream.storage.local_listing import list_local
from stream.storage.paths import STDIN, is_url

log = logging.getLogger("stream")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def patterns_of(source: Any) -> list[str] | None:
    """The paths that `source` names, or None where it is an iterable of records, a queue or a recipe."""
    if isinstance(source, Recipe):
        return None
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    if isinstance(source, list | tuple) and source and all(isinstance(each, str | os.PathLike) for each in source):
        return [os.fspath(each) for each in source]
    if isinstance(source, set | frozenset) and source and all(isinstance(each, str | os.PathLike) for each in source):
        return sorted(map(os.fspath, source))  # Its own order differs between processes, and so between shards.
    if isinstance(source, Mapping | bytes) or not (isinstance(source, Iterable | AsyncIterable) or is_queue(source)):
        kinds = "paths, an iterable of dicts, or a function of a cursor"
        advice = "; choose one of its splits" * type(source).__name__.endswith("DatasetDict")
        raise SettingsError(f"the source must be {kinds}, not {type(source).__name__}{advice}")
    return None


def is_queue(source: Any) -> bool:
    return callable(source) and not isinstance(source, Iterable | AsyncIterable)


def list_inputs(source: Any, exclude: Any = None, *, follow: bool = False, asks: bool = False) -> list[Input]:
    """Each pattern's files in sorted order, and the patterns in the order given. Under `follow` none need exist.

    One that `asks` refuses a pattern whose files may not all be meant for training. A run that goes on has been asked.
    """
    if isinstance(source, Recipe):
        return [each for one in source.mix for each in list_inputs(one.inputs, one.options.get("exclude", exclude))]
    patterns = patterns_of(source)
    if patterns is None:
        return [Input(QUEUE if is_queue(source) else ITERABLE, items=as_records(source))]
    inputs = [each for pattern in patterns for each in list_pattern(pattern, exclude, follow=follow, asks=asks)]
    if not inputs and not follow:
        raise SettingsError("--exclude leaves out every input")
    return inputs


def list_pattern(pattern: str, exclude: Any, *, follow: bool = False, asks: bool) -> list[Input]:
    if is_url(pattern) and follow:
        raise SettingsError("--follow works on local files, not on URLs")
    with io_errors(pattern, "list it"):
        found = _expand(pattern, follow, exclude or ())
    if found and exclude and not (found := [each for each in found if not is_excluded(each.name, exclude)]):
        return []
    if asks and not follow:
        refuse_doubtful(found)
    found = [each for each in found if not each.is_doubtful]
    if not found and not follow:
        raise DataError(_why_nothing(pattern), pattern)
    if asks and not follow:
        refuse_splits(found)
    return found


def _expand(pattern: str, follow: bool, exclude: Iterable[str] = ()) -> list[Input]:
    if pattern == "-":
        return [Input(STDIN)]
    if is_url(pattern):
        from stream.storage.remote_listing import list_remote

        return list_remote(pattern)
    return list_local(pattern, follow, partial(is_excluded, globs=exclude))


def _why_nothing(pattern: str) -> str:
    if os.path.isdir(pattern):
        return "no data files in this folder"
    if _HUB_ID.fullmatch(pattern) and not (os.path.exists(os.path.dirname(pattern)) or has_data_suffix(pattern)):
        url = f"hf://datasets/{pattern}"
        return f"no such file; for a dataset on the hub write {url}, or for one split a glob such as '{url}/**/train*'"
    return "no such file, and no match as a glob"


def without_links(listed: list[Input]) -> list[Input]:
    if link := next((each for each in listed if each.same_as), None):
        log.warning("%s", printable(f"{link.name} is {link.same_as} by way of a link; each file is read only once"))
    return [each for each in listed if each.same_as is None]


def require_known(source: Any, names: set[str]) -> None:
    """Each path must exist, or be one that the `names` once matched."""
    for pattern in patterns_of(source) or ():
        if pattern == "-" or os.path.lexists(pattern) or _expand(pattern, follow=True):
            continue
        path = os.path.normpath(os.path.expanduser(pattern))
        if not any(
            name == path or fnmatch(name, path.replace("**/", "*")) or name.startswith(path + os.sep) for name in names
        ):
            raise DataError("no such file, and no match as a glob", pattern)
