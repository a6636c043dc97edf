"""One input, and what its name says of it."""

import os
import re
from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from stream.storage.compression import COMPRESSIONS
from stream.storage.input_formats import INPUT_FORMATS, InputFormat
from stream.storage.paths import is_url

ITERABLE = "<iterable>"
QUEUE = "<queue>"
# A file of one of an output folder's parts.
PART_NAME = re.compile(r"(part|validation)(-\d{5,}-of-\d{5,})?-\d{5,}\.(jsonl\.zst|parquet|arrow|npy|bin|idx|sums)$")

_COMPRESSED_SUFFIXES = {suffix for each in COMPRESSIONS for suffix in each.suffixes}
_FORMAT_OF_SUFFIX = {suffix: each for each in INPUT_FORMATS for suffix in each.suffixes}


@dataclass(frozen=True)
class Input:
    """One file, pipe, iterable or queue. Only a regular file has a size."""

    name: str
    size: int | None = None
    stamp: str | None = None
    inode: int | None = None
    items: Iterable[Any] | AsyncIterable[Any] | Callable[[Any], Any] | None = None
    # This run takes the records whose number, modulo `stride`, is one of `residues`.
    stride: int = 1
    residues: tuple[int, ...] = (0,)
    # A link leads to a file that its folder or glob also gives under this name.
    same_as: str | None = None
    # A folder holds it, and only the user can say whether it is data.
    is_doubtful: bool = False
    # Its size when it was dealt to a shard, if it may have been repaired since.
    dealt_size: int | None = None

    @property
    def is_stream(self) -> bool:
        """It can be read only once, and its name says nothing of what it holds."""
        return self.size is None and not is_url(self.name)

    @property
    def label(self) -> str:
        """The name as outputs and checkpoints hold it: valid text, whatever bytes the file system has."""
        return self.name if self.name.isascii() else os.fsencode(self.name).decode(errors="backslashreplace")


def _suffix(name: str) -> str:
    _, dot, ending = name.rpartition(".")
    return (dot + ending).lower()


def uncompressed_name(name: str) -> str:
    return name.rpartition(".")[0] if _suffix(name) in _COMPRESSED_SUFFIXES else name


def format_named(name: str) -> InputFormat | None:
    """The format that the name suggests, in any letter case and before any suffix of compression."""
    return _FORMAT_OF_SUFFIX.get(_suffix(name)) or _FORMAT_OF_SUFFIX.get(_suffix(uncompressed_name(name)))


def plain_suffix(name: str) -> str | None:
    """Such as `.txt` or `.csv`: the suffix of a format that nothing but its name tells."""
    format = format_named(name)
    return _suffix(uncompressed_name(name)) if format and format.needs_suffix else None


def has_data_suffix(name: str) -> bool:
    return _suffix(name) in _COMPRESSED_SUFFIXES or format_named(name) is not None
