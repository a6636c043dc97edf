"""The output formats. Each module has a `Writer` and a `read`, and is imported only when it is used."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from stream.packing.layout import Layout
from stream.settings import FormatName

if TYPE_CHECKING:
    from stream.packing.bins import Bin, Bins

# The suffixes of one part's files. A format is read through its first.
PART_SUFFIXES: dict[FormatName, tuple[str, ...]] = {
    "jsonl": (".jsonl.zst",),
    "parquet": (".parquet",),
    "bridge": (".parquet",),
    "megatron": (".bin", ".idx"),
    "nemo": (".npy",),
}
_BY_NAME: dict[FormatName, str] = {
    "jsonl": r"\.(jsonl?|ndjson|zstd?|gz|bz2|xz)$",
    "bridge": r"\.idx\.parquet$",
    "parquet": r"\.(parquet|pq)$",
    "megatron": r"\.(bin|idx)$",
    "nemo": r"\.npy$",
}


class Writer(Protocol):
    """What a writer produces depends on the bins alone, never on how they are grouped into calls."""

    def write(self, bins: "Bins") -> None: ...

    def finish(self) -> None:
        """Complete the files."""

    def close(self) -> None:
        """Release the files, complete or not."""


def format_of(name: str) -> FormatName | None:
    return next((format for format, suffix in _BY_NAME.items() if re.search(suffix, name, re.IGNORECASE)), None)


def files_of(format: FormatName, path: Path) -> list[Path]:
    """The files that make up the output named `path`, in the order in which they should appear."""
    if format != "megatron":
        return [path]
    prefix = path.stem if format_of(path.name) == "megatron" else path.name
    return [path.with_name(prefix + suffix) for suffix in PART_SUFFIXES[format]]


def open_writer(format: FormatName, path: Path, layout: Layout) -> Writer:
    writer: Writer = importlib.import_module(f"stream.formats.{format}").Writer(path, layout)
    return writer


def read_file(format: FormatName, path: Path) -> Iterator["Bin"]:
    bins: Iterator[Bin] = importlib.import_module(f"stream.formats.{format}").read(path)
    return bins
