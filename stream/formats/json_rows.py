"""Lines of JSON back into bins. The compiled decoder only saves time: whatever it leaves, msgspec reads or refuses."""

from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec

from stream.formats.json_ints import leading_columns
from stream.formats.reading import Block
from stream.formats.rows import bin_of, bins_of, cells_of
from stream.model.bins import Bin, Bins

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_CLOSINGS = {b"}\n", b"}"}


def block_of(text: bytes, edges: list[int], first: int = 0) -> Block:
    """Row `first + i` is the text from `edges[i]` up to `edges[i + 1]`."""
    return Block(range(first, first + len(edges) - 1), partial(_bin, text, edges), partial(_together, text, edges))


def block_of_lines(lines: list[bytes]) -> Block:
    return block_of(b"".join(lines), [0, *accumulate(map(len, lines))])


def _together(text: bytes, edges: list[int]) -> Bins | None:
    # The first row shows at little cost if the rows have more than lists of integers.
    for some in (edges[:2], edges):
        columns, rests = leading_columns(text, some[:-1])
        if not (columns and all(text[start:end] in _CLOSINGS for start, end in zip(rests, some[1:], strict=True))):
            return None
    return bins_of(columns)


def _bin(text: bytes, edges: list[int], row: int) -> Bin:
    return bin_of(_decode_row(text[edges[row] : edges[row + 1]]))


def _decode_row(line: bytes) -> dict[str, Any]:
    columns, [taken] = leading_columns(line, [0])
    if columns and line[taken:] in _CLOSINGS:
        return cells_of(columns, 0)
    if columns and line.startswith(b',"', taken):
        with suppress(ValueError):  # The message must give the place in the whole line.
            return cells_of(columns, 0) | _decode_object(b"{" + line[taken + 1 :])
    return _decode_object(line)
