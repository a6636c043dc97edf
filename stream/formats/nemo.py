"""NeMo's packed `.npy`: one pickled array of dicts, so a whole file is held in memory to write it."""

import pickle
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from stream.formats.pickled_rows import pickled_rows
from stream.formats.rows import Column, bin_of, nemo_columns
from stream.model.bins import Bin, Bins
from stream.model.layout import RowLayout


class _Row:
    """Pickles as the dict of lists that NeMo needs, and until then stays in compact arrays."""

    def __init__(self, columns: dict[str, Column], place: int) -> None:
        self._columns = columns
        self._place = place

    def __reduce__(self) -> tuple[Any, ...]:
        cells = {
            name: column.values[column.bounds[self._place] : column.bounds[self._place + 1]]
            for name, column in self._columns.items()
        }
        lists = ((name, cell if isinstance(cell, list) else cell.tolist()) for name, cell in cells.items())
        return dict, (), None, None, lists


class _ForEitherNumPy:
    """Gives NumPy 2's module the name that it had before, since NumPy 1.26.0 knows only that one.

    The name is in a frame of a stated length, so a harmless opcode makes up for the lost byte.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._is_first = file, True

    def write(self, data: bytes) -> None:
        if self._is_first:
            data = data.replace(b"\x16numpy._core.multiarray", b"\x15numpy.core.multiarray" + pickle.MEMOIZE, 1)
        self._file.write(data)
        self._is_first = False


class Writer:
    def __init__(self, path: Path, layout: RowLayout) -> None:
        self._layout = layout
        self._file = path.open("wb")
        self._rows: list[_Row] = []

    def write(self, bins: Bins) -> None:
        columns = nemo_columns(bins, self._layout)
        self._rows += [_Row(columns, place) for place in range(len(bins))]

    def finish(self) -> None:
        rows = np.array(self._rows, object)
        np.lib.format.write_array_header_1_0(self._file, np.lib.format.header_data_from_array_1_0(rows))
        pickler = pickle.Pickler(_ForEitherNumPy(self._file), protocol=4)
        pickler.fast = True  # Its memo would keep every row's lists alive.
        pickler.dump(rows)
        self.close()

    def close(self) -> None:
        self._rows = []
        self._file.close()


def stream(path: Path) -> Iterator[Bin]:
    # The reader copies the buffer at each step, and some file systems would ask for one of megabytes.
    with open(path, "rb", buffering=1 << 14) as file:
        yield from map(bin_of, pickled_rows(cast(BufferedReader, file), _read_header(file)))


def count(path: Path) -> int:
    with path.open("rb") as file:
        return _read_header(file)


def _read_header(file: IO[bytes]) -> int:
    np.lib.format.read_magic(file)
    [rows], _, _ = np.lib.format.read_array_header_1_0(file)
    return rows
