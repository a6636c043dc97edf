"""Reads the bins of one file, in any format.

A file is a series of blocks, each of which can be found and checked alone. Reading in order walks them from the first,
and `BinDataset` jumps to the one that it needs. A file whose blocks cannot be found, such as a pipe, gzip or a `.npy`,
is streamed from its start.
"""

import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from stream.errors import DataError, Stopped, StreamError, io_errors
from stream.formats import FORMATS, files_of, module_of, sums_of
from stream.model.layout import RowLayout
from stream.settings import FormatName
from stream.storage.ranges import Ranges, read_at, require_within

if TYPE_CHECKING:
    from stream.formats.index import Index
    from stream.model.bins import Bin, Bins

# For reading in order. Larger blocks save little more time.
BLOCK_BYTES = 1 << 19


class Block(NamedTuple):
    """Consecutive bins that are read together. Each is decoded when it is asked for, by its place here."""

    rows: range
    decode: Callable[[int], "Bin"]
    # All at once, which costs far less for each. Where that gives None, `decode` has the last word on each.
    together: Callable[[], "Bins | None"] = lambda: None

    def runs(self) -> Iterable["Bin | Bins"]:
        return [bins] if (bins := self.together()) else map(self.decode, range(len(self.rows)))


class Blocks(Protocol):
    """One file's bins. `weight` is the bytes of memory that this takes."""

    bins: int
    weight: int

    @property
    def index(self) -> "Index | None": ...

    def from_row(self, row: int, most_bytes: int) -> Iterator[Block]:
        """The block that holds `row`, and those after it. None is read before it is asked for.

        Where a format can choose their size, they are kept to about `most_bytes` in memory.
        """


def open_blocks(format: FormatName, files: list[Ranges], index: "Index | None" = None) -> Blocks | None:
    """None if the file can only be streamed. `index` is from `scan_file`."""
    return module_of(format).blocks(files, index) if FORMATS[format].has_blocks else None


def scan_file(format: FormatName, path: Path) -> "Index | None":
    """An index for a file that has none, from reading all of it. None if no index would help."""
    return module_of(format).scan(path) if FORMATS[format].has_blocks else None


def read_file(format: FormatName, path: Path, name: str) -> Iterator["Bin"]:
    """The bins of the file at `path` in order. Errors call it `name`."""
    return bins_in(read_runs(format, path, name))


def read_runs(format: FormatName, path: Path, name: str, most_bytes: int = BLOCK_BYTES) -> Iterator["Bin | Bins"]:
    """The same, many at once where their rows allow it, which costs far less for each."""
    row = 1
    try:
        with _local_blocks(format, path) as blocks:
            for run in module_of(format).stream(path) if blocks is None else runs_in(blocks, most_bytes):
                yield run
                row += count_of(run)
    except Exception:
        with read_errors(format, name, row):
            raise


def runs_in(blocks: Blocks, most_bytes: int = BLOCK_BYTES) -> Iterator["Bin | Bins"]:
    for block in blocks.from_row(0, most_bytes):
        yield from block.runs()


def bins_in(runs: Iterable["Bin | Bins"]) -> Generator["Bin", None, None]:
    for run in runs:
        yield from run if isinstance(run, Iterable) else (run,)


def count_of(run: "Bin | Bins") -> int:
    return len(run) if isinstance(run, Sized) else 1


def count_bins(format: FormatName, path: Path, name: str) -> int:
    """How many bins a file holds, without decoding them."""
    try:
        with _local_blocks(format, path) as blocks:
            return int(module_of(format).count(path)) if blocks is None else blocks.bins
    except Exception:  # Reading it says what is wrong.
        return sum(map(count_of, read_runs(format, path, name)))


def stored_layout(format: FormatName, path: Path) -> RowLayout | None:
    """The layout that is stored with a file's checksums. JSONL has none without zstd, nor has every older file."""
    if not files_of(format, path)[0].is_file():
        return None
    with read_errors(format, str(path)), open_files(format, path) as files:
        if not FORMATS[format].has_blocks:
            return cast(RowLayout | None, module_of(format).layout_in(path))
        blocks = open_blocks(format, files)
    return blocks.index.layout if blocks and blocks.index else None


@contextmanager
def read_errors(format: FormatName, name: str, row: int | None = None) -> Iterator[None]:
    """Each format's library has its own ways to fail on a damaged file."""
    try:
        with io_errors(name, "read it"):
            yield
    except (StreamError, Stopped):
        raise
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise DataError(f"not a packed {format} {'row' if row else 'file'}: {cause}", name, row, "row") from error


@contextmanager
def _local_blocks(format: FormatName, path: Path) -> Iterator[Blocks | None]:
    blocks = None
    # A pipe has no blocks, and a damaged index finds none. Streaming needs neither, and meets any other fault again.
    tolerated = (OSError, ValueError) if FORMATS[format].can_stream else ()
    with ExitStack() as held:
        with suppress(*tolerated):
            blocks = open_blocks(format, held.enter_context(open_files(format, path)))
        yield blocks


@contextmanager
def open_files(format: FormatName, path: Path) -> Iterator[list[Ranges]]:
    """The files of one output, held open, so that a pass over them goes on even if they are replaced or removed."""
    with ExitStack() as held:
        files: list[Ranges] = []
        for each in [*files_of(format, path), *filter(Path.exists, sums_of(format, path))]:
            if not stat.S_ISREG(each.stat().st_mode):  # To open a named pipe and close it would end its writer.
                raise OSError("it is not a regular file")
            descriptor = held.enter_context(each.open("rb", 0)).fileno()
            files.append(_OpenFile(descriptor, os.fstat(descriptor).st_size))
        yield files


@dataclass(frozen=True)
class _OpenFile:
    descriptor: int
    size: int
    is_remote = False

    def read(self, start: int, end: int) -> bytes:
        require_within(self.size, start, end)
        return read_at(self.descriptor, start, end)
