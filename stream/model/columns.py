"""The sequences of a batch in flat arrays, which are cheap to measure, cut and send to another process."""

import io
from array import array
from dataclasses import dataclass, field, replace
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.model.records import ID_BYTES, MASK, TOKEN_COLUMNS, Sequence, TokenColumn, Tokens
from stream.model.sources import Source

Places = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Values(NamedTuple):
    """One column, for the same tokens as `ids`. It counts only for the sequences in which it is `present`."""

    flat: bytes
    present: Flags


@dataclass(frozen=True, eq=False)
class Columns:
    """Sequence i is the tokens from `starts[i]` up to `ends[i]`. Cutting or dropping one moves no token."""

    # int32, as in Tokens.
    ids: bytes
    starts: Places
    ends: Places
    first_tokens: Places
    # The columns that any sequence has.
    values: dict[TokenColumn, Values] = field(default_factory=dict)
    # Each sequence's file and line, where they may not be those of the batch.
    origins: list[tuple[str, int]] | None = None
    kept: list[str | None] | None = None
    tied: Flags | None = None
    margins: list[float | None] | None = None

    @classmethod
    def between(cls, ids: bytes, bounds: "memoryview | array[int]") -> "Columns":
        """Sequences of ids alone, end to end. `bounds` are int64."""
        # No NumPy arithmetic: each operation would give up the GIL, and the tokenizer would wait to get it back.
        edges = np.frombuffer(bounds, np.int64)
        return cls(ids, edges[:-1], edges[1:], np.frombuffer(bytes(edges[1:].nbytes), np.int64))

    @classmethod
    def of(cls, records: list[Any]) -> "Columns":
        """From a list of Tokens, or of Sequences."""
        ids = [each.ids for each in records]
        columns = cls.between(b"".join(ids), array("q", [0, *accumulate([len(each) // ID_BYTES for each in ids])]))
        for column in TOKEN_COLUMNS:
            own = [getattr(each, column.name) for each in records]
            if any(present := [each is not None for each in own]):
                usual = [column.usual * (len(each) // ID_BYTES) for each in ids]
                own = [default if each is None else each for each, default in zip(own, usual, strict=True)]
                if list(map(len, own)) != list(map(len, usual)):
                    raise ValueError(f"a sequence's {column.name} must have one value for each of its tokens")
                columns.values[column] = Values(b"".join(own), np.array(present))
        if not records or type(records[0]) is Tokens:
            return columns
        first_tokens = np.array([each.first_token for each in records], np.int64)
        origins, kept = [(each.file, each.line) for each in records], [each.kept for each in records]
        tied = np.array(flags) if any(flags := [each.tied for each in records]) else None
        margins = None if tied is None else [each.margin for each in records]
        return replace(columns, first_tokens=first_tokens, origins=origins, kept=kept, tied=tied, margins=margins)

    def coming_from(self, sources: list[Source]) -> "Columns":
        first_tokens = np.array([each.first_token for each in sources], np.int64)
        origins, kept = [(each.file, each.line) for each in sources], [each.kept_json for each in sources]
        return replace(self, first_tokens=first_tokens, origins=origins, kept=kept)

    @property
    def lengths(self) -> Places:
        return self.ends - self.starts

    @property
    def mask(self) -> bytes | None:
        """One byte a token, or None if no sequence has a mask. It counts only where `has_mask` is true."""
        return self.values[MASK].flat if MASK in self.values else None

    @property
    def has_mask(self) -> Flags:
        return self.values[MASK].present if MASK in self.values else np.frombuffer(bytes(len(self.starts)), bool)

    def trained(self, place: int, first: int = 0) -> int:
        """How many tokens of one sequence are trained, from its token `first` on."""
        start, end = int(self.starts[place]) + first, int(self.ends[place])
        return self.mask.count(1, start, end) if self.mask and self.has_mask[place] else end - start

    def take(self, places: Places) -> "Columns":
        origins = self.origins and [self.origins[place] for place in places.tolist()]
        kept = self.kept and [self.kept[place] for place in places.tolist()]
        values = {column: Values(flat, present[places]) for column, (flat, present) in self.values.items()}
        chosen = self.starts[places], self.ends[places], self.first_tokens[places]
        margins = self.margins and [self.margins[place] for place in places.tolist()]
        return Columns(
            self.ids, *chosen, values, origins, kept, None if self.tied is None else self.tied[places], margins
        )

    def sequences(self, file: str, lines: list[int]) -> list[Sequence]:
        """Each owns its bytes, so one that waits in an open bin does not keep the whole batch in memory."""
        files = [file] * len(lines)
        if self.origins:
            files, lines = [each[0] for each in self.origins], [each[1] for each in self.origins]
        kept, tied = self.kept or repeat(None), repeat(False) if self.tied is None else self.tied.tolist()
        ids, first_tokens = self._cut(self.ids, ID_BYTES), self.first_tokens.tolist()
        # By position, which is much faster. So a further column of `Tokens` must be keyword-only.
        sequences = list(
            map(Sequence, ids, repeat(None), files, lines, first_tokens, kept, tied, self.margins or repeat(None))
        )
        for column, (flat, present) in self.values.items():
            for sequence, own, has in zip(sequences, self._cut(flat, len(column.usual)), present.tolist(), strict=True):
                setattr(sequence, column.name, own if has else None)
        return sequences

    def _cut(self, flat: bytes, width: int) -> list[bytes]:
        if self.starts[1:].tobytes() == self.ends[:-1].tobytes():  # As is usual, and then no slice has to be made.
            (rest := io.BytesIO(flat)).seek(int(self.starts[0]) * width if len(self.starts) else 0)
            return list(map(rest.read, (self.lengths * width).tolist()))
        spans = zip((self.starts * width).tolist(), (self.ends * width).tolist(), strict=True)
        return [flat[start:end] for start, end in spans]
