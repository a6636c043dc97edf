"""A number that tells one dataset from another with as many bins. Saved states rely on its exact value."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from stream.model.bins import Bin

_SAMPLES = 32
# Few enough to pass unchanged through a tensor, or a JSON reader that has only floats.
_BYTES = 6


def fingerprint_of(data: Any) -> int:
    """From the text in `data.fingerprint`, or without one from the tokens and labels of some evenly spaced bins."""
    own = getattr(getattr(data, "viewed", data), "fingerprint", None)
    return number_of(_samples(data) if own is None else [str(own).encode()])


def number_of(pieces: Iterable[bytes]) -> int:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(hashlib.sha256(piece).digest())
    return int.from_bytes(digest.digest()[:_BYTES], "big")


def _samples(data: Any) -> Iterator[bytes]:
    if not hasattr(data, "__getitem__") or not len(data):
        return
    for index in sorted({(len(data) - 1) * number // (_SAMPLES - 1) for number in range(_SAMPLES)}):
        row = data[index]
        for name in ("input_ids", "labels"):
            if isinstance(row, Bin):
                yield getattr(row, name).astype("<i8").tobytes()
            elif isinstance(row, Mapping) and row.get(name) is not None:
                yield np.asarray(row[name]).astype("<i8").tobytes()
