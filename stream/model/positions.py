"""How far the inputs have been read. Positions travel with the batches, since the reader itself runs ahead."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

ColumnCrcs = tuple[tuple[str, int], ...]


class InputPosition(msgspec.Struct, frozen=True):
    """How far one input has been consumed, and what it must still look like when a run resumes."""

    name: str
    size: int | None = None
    # Changes whenever the file may have: its modification time, or an object's version.
    stamp: str | None = None
    # The last line consumed, and the checksum of the records up to it.
    line: int = 0
    crc: int = 0
    # The same for each column of a table that `crc` leaves out.
    column_crcs: ColumnCrcs = ()
    # All of its `size` has been consumed. A followed file may yet grow.
    done: bool = False
    # This shard takes the records whose number, modulo `stride`, is one of `residues`.
    stride: int = 1
    residues: tuple[int, ...] = (0,)
    # These tell an input that is met again under another name. Only a followed file has an inode and a birth.
    inode: int | None = None
    first_crc: int | None = None
    head_crc: int | None = None
    birth: int | None = None
    # A followed file has been seen to hold more than has been consumed, so to delete it would lose records.
    behind: bool = False
    gone: bool = False
    # The number of the append that added it, or 0.
    append: int = 0
    # Where a queue stands, as a Python literal.
    cursor: str | None = None
    # The name of the recipe's source that it belongs to. Each epoch has a position of its own.
    source: str | None = None
    # The range of keys that a sample last took from it. Then `line`, `crc` and `done` speak of those records alone.
    sample: tuple[float, float] | None = None
    # Once a sample has been through it: the bytes of this shard's records, and the sum of their squares.
    sizes: tuple[int, float] | None = None


@dataclass(frozen=True, eq=False)
class BatchPosition:
    """The position of input number `index` after a batch, and a way to get the one before any of the batch's lines."""

    index: int
    after: InputPosition
    before: Callable[[int], InputPosition] | None = None
