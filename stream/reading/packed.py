"""The raw record that is one sequence of a packed row."""

from array import array
from typing import Any

from stream.model.records import ID_BYTES, Tokens
from stream.model.sources import Source

# The keys of which a row has one to say where its sequences begin.
BOUNDARY_KEYS = ("seq_lengths", "seq_start_id")


class PackedSequence(bytes):
    """Its ids and then any mask, as in `Tokens`. As bytes, it is weighed and checksummed like a line of JSON."""

    length: int
    # Where it came from before it was packed, if its row says.
    source: Source | None

    @classmethod
    def of(cls, ids: bytes, mask: bytes | None, source: Source | None) -> "PackedSequence":
        sequence = cls(ids if mask is None else ids + mask)
        sequence.length, sequence.source = len(ids) // ID_BYTES, source
        return sequence

    def tokens(self) -> Tokens:
        return Tokens(self[: self.length * ID_BYTES], self[self.length * ID_BYTES :] or None)

    def fields(self) -> dict[str, Any]:
        """As a record of ids, for `--prepare`."""
        tokens = self.tokens()
        mask = {} if tokens.mask is None else {"loss_mask": list(tokens.mask)}
        return (self.source.kept if self.source else {}) | {"input_ids": array("i", tokens.ids).tolist()} | mask
