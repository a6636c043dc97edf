"""NeMo's packed `.npy`: one pickled array of dicts, so a whole file is held in memory to write it.

Readers stop at the end of the pickle. After it come an index with the CRC-32 of all before it, its length, and a mark.
"""

import os
import pickle
import struct
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from stream.formats.index import Index, decode_index, encode_index, words
from stream.formats.pickled_rows import pickled_rows
from stream.formats.rows import Column, bin_of, nemo_columns
from stream.model.bins import Bin, Bins
from stream.model.layout import RowLayout

_END = struct.Struct("<I10s")
_MARK = b"streampack"
_STEP_BYTES = 1 << 20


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


class _Summing:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.crc = file, 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.crc = zlib.crc32(data, self.crc)


class _ForEitherNumPy:
    """Gives NumPy 2's module the name that it had before, since NumPy 1.26.0 knows only that one.

    The name is in a frame of a stated length, so a harmless opcode makes up for the lost byte.
    """

    def __init__(self, file: _Summing) -> None:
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
        rows, summed = np.array(self._rows, object), _Summing(self._file)
        np.lib.format.write_array_header_1_0(summed, np.lib.format.header_data_from_array_1_0(rows))
        pickler = pickle.Pickler(_ForEitherNumPy(summed), protocol=4)
        pickler.fast = True  # Its memo would keep every row's lists alive.
        pickler.dump(rows)
        index = encode_index(Index(self._layout, words([summed.crc])))
        self._file.write(index + _END.pack(len(index), _MARK))
        self.close()

    def close(self) -> None:
        self._rows = []
        self._file.close()


def stream(path: Path) -> Iterator[Bin]:
    # The reader copies the buffer at each step, and some file systems would ask for one of megabytes.
    with open(path, "rb", buffering=1 << 14) as file:
        index, end = _index_in(file)
        file.seek(0)
        if index is not None:
            crc = 0
            for start in range(0, end, _STEP_BYTES):
                crc = zlib.crc32(file.read(min(_STEP_BYTES, end - start)), crc)
            index.require(0, crc)
            file.seek(0)
        yield from map(bin_of, pickled_rows(cast(BufferedReader, file), _read_header(file)))
        if file.tell() != end:
            raise ValueError("what follows its rows is damaged or cut short")


def layout_in(path: Path) -> RowLayout | None:
    with path.open("rb") as file:
        index = _index_in(file)[0]
    return index.layout if index else None


def _index_in(file: IO[bytes]) -> tuple[Index | None, int]:
    """And where the pickle ends. NeMo's own files have no index, nor have those of the first two releases."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _END.size, 0))
    length, mark = _END.unpack(file.read().rjust(_END.size))
    if mark != _MARK:
        return None, size
    end = file.seek(max(size - _END.size - length, 0))
    return decode_index(file.read(min(length, _STEP_BYTES))), end


def count(path: Path) -> int:
    with path.open("rb") as file:
        return _read_header(file)


def _read_header(file: IO[bytes]) -> int:
    np.lib.format.read_magic(file)
    [rows], _, _ = np.lib.format.read_array_header_1_0(file)
    return rows
