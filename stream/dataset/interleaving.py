"""Whose turn it is at any place in an endless sequence, without walking there. Saved states rely on the exact order.

The sources are the leaves of a tree. Each fork deals the places that reach it to its two sides in proportion to their
rates, as evenly as whole numbers allow: at 2 to 1 it goes left, right, left, left, right, left. Rare sources lie
deepest, as in a Huffman code, so the errors of rounding die away downwards. Up to any place, a source is within two
turns of its share.
"""

import heapq
from collections.abc import Iterator, Mapping

# The left side, the right side, the rate of the left one, and that of both. A named tuple is slower to take apart.
_Fork = tuple["_Fork | str", "_Fork | str", int, int]


class Interleaving:
    """It depends on the `rates` of the sources, by name, and not on the order in which they are given."""

    def __init__(self, rates: Mapping[str, int]) -> None:
        heap: list[tuple[int, str, _Fork | str]] = sorted((rate, name, name) for name, rate in rates.items())
        while len(heap) > 1:
            (rate, name, left), (other_rate, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (rate + other_rate, name, (left, right, rate, rate + other_rate)))
        self._root = heap[0][2]

    def at(self, place: int) -> tuple[str, int]:
        """The source, and how many turns it has had before."""
        node = self._root
        while not isinstance(node, str):
            left, right, left_rate, rate = node
            went_left, rest = divmod(place * left_rate + rate // 2, rate)
            node, place = (left, went_left) if rest + left_rate >= rate else (right, place - went_left)
        return node, place

    def turns_before(self, place: int) -> dict[str, int]:
        return dict(_turns(self._root, place))


def _turns(node: _Fork | str, places: int) -> Iterator[tuple[str, int]]:
    if isinstance(node, str):
        yield node, places
    else:
        left, right, left_rate, rate = node
        went_left = (places * left_rate + rate // 2) // rate
        yield from _turns(left, went_left)
        yield from _turns(right, places - went_left)
