"""A seeded shuffle of `range(size)` that is computed and not stored. Saved states rely on its exact values."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8
# Values are computed so many at a time.
_BLOCK = 1024
# A network of fewer bits favours some orders over others.
_LEAST_HALF_BITS = 4


class Permutation:
    """A Feistel network shuffles the next power of four. A value beyond `size` is put through again until it fits."""

    def __init__(self, size: int, seed: int | str, epoch: int) -> None:
        self._size = np.uint64(size)
        self._half_bits = np.uint64(max(_LEAST_HALF_BITS, -(-(size - 1).bit_length() // 2)))
        self._keys = np.frombuffer(hashlib.shake_128(f"{seed}/{epoch}/{size}".encode()).digest(8 * _ROUNDS), "<u8")

    def along(self, places: range) -> Iterator[int]:
        """The values at any number of places, in little memory."""
        for first in range(0, len(places), _BLOCK):
            yield from self.at(places[first : first + _BLOCK])

    def at(self, places: range) -> list[int]:
        values = self._network(np.arange(places.start, places.stop, places.step, dtype=np.uint64))
        while (beyond := values >= self._size).any():
            values[beyond] = self._network(values[beyond])
        return list(values.tolist())

    def _network(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        bits = self._half_bits
        left, right = values >> bits, values & np.uint64((1 << int(bits)) - 1)
        for key in self._keys:
            left, right = right, left ^ (_scrambled(right + key) >> (np.uint64(64) - bits))
        return np.asarray((left << bits) | right)


def _scrambled(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's two multiplications, after which each high bit depends on every bit of the input."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
