"""The raw record that is one sequence of a packed row."""

from array import array
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import msgspec

from stream.model.batches import Batch
from stream.model.records import Pair, Tokens
from stream.model.sources import Source

# The keys of which a row has one to say where its sequences begin.
BOUNDARY_KEYS = ("seq_lengths", "seq_start_id")


class PackedSequence(bytes):
    """Its ids, mask and weights, as in `Tokens`. As bytes, it is measured and checksummed like a line of JSON."""

    mask: bytes | None = None
    weights: bytes | None = None
    # Where it came from before it was packed, if its row says.
    source: Source | None = None
    # The new rows need a mask, since other sequences of its input may have one.
    masked = False

    @classmethod
    def of(
        cls, ids: bytes, mask: bytes | None, source: Source | None, masked: bool, weights: bytes | None = None
    ) -> "PackedSequence":
        sequence = cls(ids + (mask or b"") + (weights or b""))
        sequence.mask, sequence.weights, sequence.source, sequence.masked = mask, weights, source, masked
        return sequence

    def tokens(self) -> Tokens:
        """Stored labels hide every first token. A sequence that has no other hidden is a text, and may be split."""
        if self.mask is None and self.weights is None:
            return Tokens(self)
        mask = self.mask or b""
        ids = self[: len(self) - len(mask) - len(self.weights or b"")]
        return Tokens(ids, mask if mask.find(0, 1) > 0 else None, weights=self.weights)

    def parsed(self) -> Tokens | Pair:
        return self.tokens()

    def fields(self) -> dict[str, Any]:
        """As a record of ids, for `--prepare`."""
        tokens = self.tokens()
        mask: dict[str, Any] = {} if tokens.mask is None else {"loss_mask": list(tokens.mask)}
        mask |= {"loss_weights": array("f", tokens.weights).tolist()} if tokens.weights else {}
        return (self.source.kept if self.source else {}) | {"input_ids": array("i", tokens.ids).tolist()} | mask


class PackedPair(PackedSequence):
    """The two sequences of a preference pair are one record."""

    _pair: Pair

    @classmethod
    def joining(cls, chosen: PackedSequence, rejected: PackedSequence, margin: float) -> "PackedPair":
        both = cls(chosen + rejected + array("f", [margin]).tobytes())
        vars(both).update(vars(chosen), masked=True, _pair=Pair(chosen.tokens(), rejected.tokens(), margin))
        return both

    def tokens(self) -> Tokens:
        return self._pair.chosen  # type: ignore[no-any-return]

    def parsed(self) -> Pair:
        return self._pair

    def fields(self) -> dict[str, Any]:
        """As a packed row, which no function can pass off as one side alone."""
        sides = self._pair.chosen, self._pair.rejected
        ids = array("i", b"".join(each.ids for each in sides)).tolist()
        return {"input_ids": ids, "seq_lengths": list(map(len, sides)), "margins": [self._pair.margin]}


class SpelledSequence(PackedSequence):
    """The same as JSON, which is what a user's stage expects of a raw record."""

    _plain: PackedSequence

    @classmethod
    def like(cls, plain: PackedSequence) -> "SpelledSequence":
        spelled = cls(msgspec.json.encode(plain.fields()))
        vars(spelled).update(vars(plain), _plain=plain)
        return spelled

    def tokens(self) -> Tokens:
        return self._plain.tokens()

    def parsed(self) -> Tokens | Pair:
        return self._plain.parsed()

    def fields(self) -> dict[str, Any]:
        return self._plain.fields()


def as_json(batches: Generator[Batch[Any], None, None]) -> Iterator[Batch[Any]]:
    with closing(batches):
        for batch in batches:
            raws = [
                SpelledSequence.like(raw) if type(raw) in (PackedSequence, PackedPair) else raw for raw in batch.records
            ]
            yield batch.holding(raws)
