"""The input formats. Each is a row of `INPUT_FORMATS` in `storage/input_formats.py`, and a module here.

The module of a table has `open_table`. Any other has `cutter`, but for JSON: it has a `Cutter` for each of its
layouts, among which `framing` chooses.
"""

import importlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Protocol

from stream.errors import DataError
from stream.reading.raw_records import Frames
from stream.settings import Settings
from stream.storage.input_formats import InputFormat

# Given a file's columns: those that may hold the text or tokens, and the others that are to be read.
ChooseColumns = Callable[[list[str]], tuple[set[str], set[str]]]

_MOST_BLANK_BYTES = 64 << 20


class Cutter(Protocol):
    """Cuts the plain bytes of one file into records. How they are chunked never matters."""

    def feed(self, chunk: bytes) -> Iterator[Frames]: ...

    def catch_up(self) -> Iterator[Frames]:
        """The records that are held back only in case more bytes come."""

    def finish(self) -> Iterator[Frames]: ...

    def at_record_boundary(self) -> bool:
        """Whether the file could end here."""


class BlankSpace:
    """Bounds a stretch that holds no record, which the limit on a record's size would never end."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._bytes = 0

    def count(self, size: int, *, is_blank: bool) -> None:
        self._bytes = self._bytes + size if is_blank else 0
        if self._bytes > _MOST_BLANK_BYTES:
            raise DataError(
                f"more than {_MOST_BLANK_BYTES >> 20} MiB of blank space in a row, or as much in empty rows", self._name
            )


class Table(NamedTuple):
    """In Arrow's terms. `batches` gives the rows of some columns, a few at a time. `rows` may be an estimate."""

    schema: Any
    batches: Callable[[list[str]], Iterator[Any]]
    rows: float


def cutter_for(format: InputFormat, name: str, settings: Settings, choose: ChooseColumns) -> Cutter:
    cutter: Cutter = _module_of(format).cutter(name, settings, choose)
    return cutter


def open_table(format: InputFormat, file: IO[bytes], batch_bytes: int) -> Table:
    table: Table = _module_of(format).open_table(file, batch_bytes)
    return table


def _module_of(format: InputFormat) -> Any:
    return importlib.import_module(f"{__name__}.{format.module}")
