"""A checksum for each bin, for a format that has no room for them in its own files."""

import zlib
from array import array
from itertools import pairwise
from pathlib import Path
from typing import Any

from stream.formats.index import Index, encode_index, seal_of, words
from stream.model.bins import Bins
from stream.model.layout import RowLayout


def crc_of(input_ids: Any, seq_lengths: Any) -> int:
    return zlib.crc32(seq_lengths, zlib.crc32(input_ids))


def crcs_of(bins: Bins) -> list[int]:
    ids, lengths = bins.input_ids.data, bins.seq_lengths.data
    edges = zip(pairwise(bins.token_bounds().tolist()), pairwise(bins.bounds), strict=True)
    return [crc_of(ids[start:end], lengths[first:last]) for (start, end), (first, last) in edges]


class Sums:
    def __init__(self) -> None:
        self._crcs = array("I")

    def add(self, bins: Bins) -> None:
        self._crcs.extend(crcs_of(bins))

    def write(self, path: Path, layout: RowLayout) -> int:
        """Gives the seal of the file, which is an index."""
        path.write_bytes(stored := encode_index(Index(layout, words(self._crcs))))
        return seal_of(stored)
