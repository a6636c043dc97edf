"""The raw record that is one sequence of a packed row."""

from array import array
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import msgspec

from stream.model.batches import Batch
from stream.model.records import ID_BYTES, Tokens
from stream.model.sources import Source

# The keys of which a row has one to say where its sequences begin.
BOUNDARY_KEYS = ("seq_lengths", "seq_start_id")


class PackedSequence(bytes):
    """Its ids and then any mask, as in `Tokens`. As bytes, it is weighed and checksummed like a line of JSON."""

    length: int
    # Where it came from before it was packed, if its row says.
    source: Source | None
    # The new rows need a mask, since other sequences of its input may have one.
    masked: bool

    @classmethod
    def of(cls, ids: bytes, mask: bytes | None, source: Source | None, masked: bool) -> "PackedSequence":
        sequence = cls(ids if mask is None else ids + mask)
        sequence.length, sequence.source, sequence.masked = len(ids) // ID_BYTES, source, masked
        return sequence

    def tokens(self) -> Tokens:
        """Stored labels hide every first token. A sequence that has no other hidden is a text, and may be split."""
        mask = self[self.length * ID_BYTES :]
        return Tokens(self[: self.length * ID_BYTES], mask if 0 in mask[1:] else None)

    def fields(self) -> dict[str, Any]:
        """As a record of ids, for `--prepare`."""
        tokens = self.tokens()
        mask = {} if tokens.mask is None else {"loss_mask": list(tokens.mask)}
        return (self.source.kept if self.source else {}) | {"input_ids": array("i", tokens.ids).tolist()} | mask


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


def as_json(batches: Generator[Batch[Any], None, None]) -> Iterator[Batch[Any]]:
    with closing(batches):
        for batch in batches:
            raws = [SpelledSequence.like(raw) if type(raw) is PackedSequence else raw for raw in batch.records]
            yield batch.holding(raws)
