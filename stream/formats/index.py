"""What lets one bin of a file be found and checked without reading those before it."""

import zlib
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from stream.model.bins import offsets
from stream.model.layout import RowLayout

_WORD = np.dtype("<u4")


class Index(msgspec.Struct, frozen=True):
    """Each list has a 32-bit number for each block of bins. It lies on disk like this, so a key may only be added."""

    layout: RowLayout | None
    crcs: bytes
    # These two are empty where the format itself says as much.
    bins: bytes = b""
    sizes: bytes = b""
    # The CRC-32 that it was stored with. It tells the files of one part from those of any other.
    seal: int | None = None

    def require(self, block: int, crc: int) -> None:
        if self.crcs[4 * block : 4 * block + 4] != crc.to_bytes(4, "little"):
            raise ValueError("its checksum is not the one recorded")

    @property
    def weight(self) -> int:
        """Bytes of memory, with the running totals that a reader makes."""
        return len(self.crcs) + 3 * (len(self.bins) + len(self.sizes))


def words(numbers: Iterable[int]) -> bytes:
    return np.fromiter(numbers, _WORD).tobytes()


def totals(stored: bytes) -> Any:
    """Where each block begins, and then where the last one ends."""
    return offsets(np.frombuffer(stored, _WORD))


def encode_index(index: Index) -> bytes:
    body = msgspec.msgpack.encode(
        {"layout": index.layout, "crcs": index.crcs, "bins": index.bins, "sizes": index.sizes}
    )
    return body + words([zlib.crc32(body)])


def seal_of(stored: bytes) -> int:
    return int.from_bytes(stored[-4:], "little")


def decode_index(stored: bytes) -> Index:
    body = memoryview(stored)[:-4]
    if not body or zlib.crc32(body) != seal_of(stored):
        raise ValueError("its index is damaged")
    return msgspec.structs.replace(msgspec.msgpack.decode(body, type=Index), seal=seal_of(stored))
