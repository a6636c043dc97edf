"""What `--exclude` leaves out, and the refusal of files that may not be meant for training, which advises it."""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from itertools import islice, takewhile
from pathlib import Path

from stream.errors import DataError
from stream.storage.inputs import PART_NAME, Input, uncompressed_name

_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_MOST_ADVISED = 4


def is_excluded(name: str, globs: Iterable[str]) -> bool:
    """A glob may match any whole parts of the path, so `test` stands for a folder too."""
    return any(fnmatch(f"/{name}/", f"*/{each.removeprefix('./').strip('/')}/*") for each in globs)


def refuse_doubtful(found: list[Input]) -> None:
    if doubtful := next((each.name for each in found if each.is_doubtful), None):
        glob = "*" + "".join(Path(doubtful).suffixes[-2 if uncompressed_name(doubtful) != doubtful else -1 :])
        choices = f"to pack such files, give globs in place of the folder; to leave them out, pass --exclude {glob!r}"
        raise DataError(f"this file may be data, or be about the data; {choices}", doubtful)


def refuse_splits(found: list[Input]) -> None:
    """A dataset's folder often holds its test split too. Only what tells the files apart is looked at."""
    names = [each.name for each in found]
    if any("validation-" in name and PART_NAME.match(os.path.basename(name)) for name in names):
        return  # An output folder's manifest tells its splits apart.
    # The folders that the first and last name share are those that all do.
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(names[0].split("/"), names[-1].split("/"), strict=False))
    start = sum(len(folder) + 1 for folder, _ in shared)
    held_out = [name for name in names if _HELD_OUT.search(name, start)]
    if held_out and len(held_out) < len(names):
        globs = ",".join(islice(_globs_for(held_out, {*names} - {*held_out}, start), _MOST_ADVISED))
        choices = f"leave it out with --exclude {globs!r}, or give the splits as inputs of their own to train on all"
        raise DataError(f"this looks like a held-out split; {choices}", held_out[0])


def _globs_for(held_out: list[str], kept: set[str], start: int) -> Iterator[str]:
    """Short globs that leave out the `held_out` and none of the `kept`, though a folder above may have such a name."""
    while held_out:
        name = held_out[0]
        end = f"{name}/".index("/", next(_HELD_OUT.finditer(name, start)).end())
        parts = re.sub(r"[][,*]", "?", name[:end]).split("/")
        tails = ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
        tried = [re.sub(r"\d+", "*", tails[0]), *tails]
        yield (glob := next((each for each in tried if not any(is_excluded(one, [each]) for one in kept)), tails[-1]))
        held_out = [each for each in held_out[1:] if not is_excluded(each, [glob])]
