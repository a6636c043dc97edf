"""Integer arrays to JSON text and back, without a Python object for each number."""

import importlib
from array import array
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.lib.stride_tricks import as_strided

from stream.formats.rows import INT_COLUMNS, Column
from stream.model.records import IGNORED_LABEL

# A number and its comma must fit in one 8-byte word, and the table should stay near the cache.
_LARGEST_TABLED = 1 << 20

_native: Any = None
with suppress(ModuleNotFoundError):
    _native = importlib.import_module("stream.formats.native_ints")


def leading_columns(text: bytes, starts: list[int]) -> tuple[dict[str, Column], list[int]]:
    """The lists of integers with which all the rows at `starts` begin, and where the rest of each row is.

    Only a compiled wheel takes any, and only those that are just as streampack writes them. The rest is for msgspec.
    """
    columns: dict[str, Column] = {}
    for name in INT_COLUMNS if _native and starts else ():
        opening = (b',"%s":[' if columns else b'{"%s":[') % name.encode()
        if text.startswith(opening, starts[0]):
            values, places, counts = np.empty(len(text) // 2 + 1, np.int32), array("q", starts), array("q", starts)
            if not _native.decode(text, opening, places, values, counts):
                break
            columns[name], starts = Column(values[: counts[-1]], [0, *counts]), places.tolist()
    return columns, starts


def int_lists() -> Callable[[Any, Any], list[Any]]:
    """A function like `IntLists.encode`. That of a compiled wheel is several times as fast."""
    return _natively if _native else IntLists().encode


def _natively(values: Any, bounds: Any) -> list[Any]:
    text, edges = np.empty(len(values) * _native.MOST_BYTES, np.uint8).data, np.array(bounds, np.int64)
    _native.encode(np.ascontiguousarray(values, np.int32), edges, text)
    return [text[start : end - 1] for start, end in pairwise(edges.tolist())]


class IntLists:
    """Looks up each number's text in a table that grows to the largest one met."""

    def __init__(self) -> None:
        self._words = np.zeros(0, "<u8")
        self._widths = np.zeros(0, np.uint8)

    def _grow(self, largest: int) -> None:
        # -100 indexes from the end, into 100 spare places.
        numbers = np.arange(max(1 << largest.bit_length(), 1024), dtype=np.uint64)
        words, widths = np.full(len(numbers), ord(","), "<u8"), np.ones(len(numbers), np.uint8)
        for place in range(len(str(len(numbers)))):
            start = 10**place if place else 0
            words[start:] = words[start:] << np.uint64(8) | numbers[start:] // np.uint64(10**place) % np.uint64(
                10
            ) + np.uint64(48)
            widths[start:] += 1
        ignored = f"{IGNORED_LABEL},".encode()
        self._words = np.append(words, np.full(-IGNORED_LABEL, int.from_bytes(ignored, "little"), "<u8"))
        self._widths = np.append(widths, np.full(-IGNORED_LABEL, len(ignored), np.uint8))

    def encode(self, values: Any, bounds: Any) -> list[Any]:
        """Each row's numbers, joined by commas. No row is empty, and only -100 is negative."""
        largest = int(values.max())
        if largest >= _LARGEST_TABLED:
            return [msgspec.json.encode(values[start:end].tolist())[1:-1] for start, end in pairwise(bounds)]
        if max(largest, 0) >= len(self._words) + IGNORED_LABEL:
            self._grow(largest)
        places = values.astype(np.intp)
        starts = np.zeros(len(values) + 1, np.intp)
        np.cumsum(self._widths.take(places), out=starts[1:])
        text = np.empty(starts[-1] + 8, np.uint8)
        # A word at every byte offset. Words are stored in order, so each overwrites the slack of the one before.
        as_strided(text[:8].view("<u8"), (len(text) - 7,), (1,))[starts[:-1]] = self._words.take(places)
        view = text.data
        return [view[start : end - 1] for start, end in pairwise(starts[bounds].tolist())]
