"""What the encoder of each kind of record is told, and gives back."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from stream.errors import BadRecord
from stream.model.records import Tokens

if TYPE_CHECKING:
    from stream.model.columns import Columns


class Room(NamedTuple):
    """The most tokens that a sequence may have.

    `measured` has the same for other pack sizes, for which a conversation counts the trained tokens that it would lose.
    """

    longest: int
    measured: Mapping[int, int] = {}

    @staticmethod
    def counter(pack_size: int, overlong: str) -> str:
        return f"{overlong} at {pack_size}"


class Encoded(NamedTuple):
    """`results` are in the order of the records. A conversation may have become several sequences."""

    results: "Sequence[Tokens | list[Tokens] | BadRecord] | Columns"
    # An index into the results, a counter, and the amount to add to it.
    counts: Sequence[tuple[int, str, int]] = ()
    # The BOS and EOS that were used, as text.
    ends: tuple[str, str] | None = None

    def parted(self, sizes: list[int]) -> "list[Encoded]":
        """Those of texts, in consecutive parts of so many records."""
        bounds, results = [0, *accumulate(sizes)], self.results
        counts: list[list[tuple[int, str, int]]] = [[] for _ in sizes]
        for place, counter, amount in self.counts:
            part = bisect_right(bounds, place) - 1
            counts[part].append((place - bounds[part], counter, amount))
        parts: Sequence[Any] = (
            [results[a:b] for a, b in pairwise(bounds)] if isinstance(results, Sequence) else results.parted(bounds)
        )
        return [Encoded(part, own, self.ends) for part, own in zip(parts, counts, strict=True)]
