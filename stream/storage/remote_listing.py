"""The inputs that a URL leads to."""

import glob
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from stream.errors import io_errors
from stream.storage.buckets import stamp_of
from stream.storage.clients import filesystem_of, is_web, public_name
from stream.storage.data_files import data_files
from stream.storage.failures import os_errors
from stream.storage.inputs import Input
from stream.storage.paths import PRIVATE_FOLDER
from stream.storage.remote import read_range, remote_input
from stream.storage.retry import Patience, ask


def list_remote(pattern: str) -> list[Input]:
    """The object, the data files under the folder, or the matches of the glob."""
    with io_errors(public_name(pattern), "list it"), os_errors():
        if is_web(pattern):
            return [remote_input(pattern, Patience())]
        matched, in_folders, is_glob = ask(pattern, partial(_found, filesystem_of(pattern), pattern))
        found = in_folders | matched
        start_of, is_one_file = partial(_start_of, found), bool(matched) and not is_glob
        names = data_files(set(matched), set(in_folders), start_of, heeds_saved_datasets=not is_one_file)
        inputs = [Input(name, is_doubtful=True) if is_doubtful else found[name] for name, is_doubtful in names]
        if not inputs and not is_glob:
            raise OSError("no data files in this folder")
        return inputs


def _found(store: Any, pattern: str) -> tuple[dict[str, Input], dict[str, Input], bool]:
    """The objects that the pattern matches, those in the folders that it matches, and whether it is a glob."""
    try:
        matches, is_glob = [store.info(pattern)], False
    except FileNotFoundError:
        if not glob.has_magic(pattern):
            raise
        matches, is_glob = _glob(store, pattern), True
    files = [info for info in matches if info["type"] == "file"]
    folders = [info["name"].rstrip("/") for info in matches if info["type"] != "file"]
    members = [info for folder in folders for info in _members(store, folder, named=not is_glob)]
    scheme = pattern.partition("://")[0]
    return _by_url(scheme, files), _by_url(scheme, members), is_glob


def _by_url(scheme: str, infos: list[Any]) -> dict[str, Input]:
    inputs = (Input(f"{scheme}://{info['name']}", info["size"], stamp_of(info)) for info in infos)
    return {each.name: each for each in inputs}


def _glob(store: Any, pattern: str) -> list[Any]:
    """As in a shell, a wildcard does not match a hidden name."""
    matches = store.glob(pattern, detail=True).items()
    return [info for name, info in matches if name.count("/.") <= pattern.count("/.") and not name.endswith("/")]


def _members(store: Any, folder: str, *, named: bool) -> Iterator[Any]:
    """The files under `folder`, but for hidden folders and streampack's outputs. One that is `named` may be one."""
    files = {name[len(folder) :]: info for name, info in store.find(folder, detail=True).items()}
    outputs = {name.partition(f"/{PRIVATE_FOLDER}/")[0] + "/" for name in files if f"/{PRIVATE_FOLDER}/" in name}
    skipped = tuple(outputs - {"/"} if named else outputs)
    for name, info in files.items():
        # A key that ends in a slash only marks a folder.
        if info["type"] == "file" and not name.startswith(skipped) and not re.search(r"/(\..*|__MACOSX)/|/$", name):
            yield info


def _start_of(found: dict[str, Input], name: str, size: int) -> bytes:
    if name in found:
        return read_range(found[name], 0, size)
    exists = ask(name, partial(filesystem_of(name).isfile, name))
    return read_range(remote_input(name, Patience()), 0, size) if exists else b""
