"""What the encoder of each kind of record is told, and gives back."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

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
