"""Complete bins as arrays: one at a time for users, and many in flat arrays for writers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import DataError
from stream.model.layout import RowLayout
from stream.model.records import ID_BYTES, IGNORED_LABEL, TOKEN_COLUMNS, Sequence, TokenColumn
from stream.model.sources import Source, source_of, stored_source

Ints = NDArray[np.int32]
Mask = NDArray[np.bool_]
Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Bin:
    """One row of tokens.

    Padding counts as part of the sequence before it: `seq_lengths` sum to the length of the row, and `real_lengths`
    leave padding out. `loss_mask` is unshifted, or None where every token is trained.

    `loss_weights` are unshifted too. A row of preference pairs has `margins`, one for each chosen sequence and the
    rejected one that follows it.
    """

    input_ids: Ints
    seq_lengths: Ints
    real_lengths: Ints
    loss_mask: Mask | None
    sources: list[Source] | None
    loss_weights: Floats | None = None
    margins: Floats | None = None

    @property
    def cu_seqlens(self) -> Ints:
        """The offset of each sequence, and then the length of the row."""
        return offsets(self.seq_lengths).astype(np.int32)

    @property
    def position_ids(self) -> Ints:
        """From 0 in each sequence."""
        return positions_of(self)

    @property
    def labels(self) -> Ints:
        """Unshifted, with -100 where there is no loss. That includes each sequence's first token."""
        return labels_of(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, as in a row of JSONL: with any `sources`, `labels` if a mask, and `real_lengths` if padding."""
        row: dict[str, Any] = {"input_ids": self.input_ids.tolist(), "seq_lengths": self.seq_lengths.tolist()}
        if self.loss_mask is not None:
            row["labels"] = self.labels.tolist()
        if self.loss_weights is not None:
            row["loss_weights"] = weights_of(self).tolist()
        if self.margins is not None:
            row["margins"] = self.margins.tolist()
        if not np.array_equal(self.real_lengths, self.seq_lengths):
            row["real_lengths"] = self.real_lengths.tolist()
        if self.sources is not None:
            row["sources"] = [stored_source(each, keeps=each.kept_json is not None) for each in self.sources]
        return row


def offsets(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    result = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=result[1:])
    return result


def positions_of(bins: "Bin | Bins") -> Ints:
    starts = offsets(bins.seq_lengths)[:-1].astype(np.int32)
    return np.arange(len(bins.input_ids), dtype=np.int32) - starts.repeat(bins.seq_lengths)


def masked_ids(ids: Ints, mask: Mask | None) -> Ints:
    return ids.copy() if mask is None else np.where(mask, ids, np.int32(IGNORED_LABEL))


def labels_of(bins: "Bin | Bins") -> Ints:
    """A trainer shifts the whole row, and would predict a sequence's first token from the end of the one before."""
    labels = masked_ids(bins.input_ids, bins.loss_mask)
    labels[offsets(bins.seq_lengths)[:-1]] = IGNORED_LABEL
    return labels


def weights_of(bins: "Bin | Bins") -> Floats:
    """With 0 wherever the labels have no loss."""
    has_loss = labels_of(bins) != IGNORED_LABEL
    return np.where(has_loss, 1 if bins.loss_weights is None else bins.loss_weights, 0).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Bins:
    """Consecutive bins, end to end. Bin i holds the sequences from `bounds[i]` up to `bounds[i + 1]`."""

    input_ids: Ints
    seq_lengths: Ints
    real_lengths: Ints
    loss_mask: Mask | None
    sources: list[Source] | None
    bounds: list[int]
    layout: RowLayout | None = None
    # `max_wait` has run out, so these and all earlier bins are to be committed now.
    flushed: bool = False
    # The names of all inputs read so far, which no writer may overwrite. The list grows as the run goes on.
    inputs: list[str] = field(default_factory=list)
    # These belong to the validation split, and there to this source of a recipe.
    held_out: bool = False
    held_out_of: str = ""
    loss_weights: Floats | None = None
    margins: Floats | None = None

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def token_bounds(self) -> NDArray[np.int64]:
        return offsets(self.seq_lengths)[self.bounds]

    def __iter__(self) -> Iterator[Bin]:
        """Each bin owns its arrays, so keeping one does not keep the others."""
        tokens, sequences = self.token_bounds().tolist(), self.bounds
        mask, weights = (_own(getattr(self, each.in_bins), tokens, _usual(each)) for each in TOKEN_COLUMNS)
        return map(
            Bin,
            _own(self.input_ids, tokens),
            _own(self.seq_lengths, sequences),
            _own(self.real_lengths, sequences),
            mask,
            repeat(None) if self.sources is None else [self.sources[first:last] for first, last in pairwise(sequences)],
            weights,
            _own(self.margins, [bound // 2 for bound in sequences]),
        )

    def split(self, count: int) -> tuple["Bins", "Bins"]:
        """The first `count` bins and the rest, which share these arrays."""
        middle = self.bounds[count]
        token = int(self.seq_lengths[:middle].sum())
        rest = [bound - middle for bound in self.bounds[count:]]
        head = self._stretch(slice(middle), slice(token), self.bounds[: count + 1])
        return head, self._stretch(slice(middle, None), slice(token, None), rest)

    def _stretch(self, sequences: slice, tokens: slice, bounds: list[int]) -> "Bins":
        whole = {each.in_bins: getattr(self, each.in_bins) for each in TOKEN_COLUMNS}
        columns: dict[str, Any] = {name: each if each is None else each[tokens] for name, each in whole.items()}
        return Bins(
            self.input_ids[tokens],
            self.seq_lengths[sequences],
            self.real_lengths[sequences],
            sources=self.sources and self.sources[sequences],
            bounds=bounds,
            layout=self.layout,
            margins=None if self.margins is None else self.margins.repeat(2)[sequences][::2],
            **columns,
        )

    @classmethod
    def join(cls, bins: list[Bin]) -> "Bins":
        margins = [each.margins for each in bins if each.margins is not None]
        if 0 < len(margins) < len(bins):
            raise DataError("rows of pairs cannot be joined with other rows")
        return cls(
            np.concatenate([each.input_ids for each in bins]),
            np.concatenate([each.seq_lengths for each in bins]),
            np.concatenate([each.real_lengths for each in bins]),
            sources=[source for each in bins for source in each.sources or ()] or None,
            bounds=[0, *accumulate(len(each.seq_lengths) for each in bins)],
            margins=np.concatenate(margins) if margins else None,
            **{column.in_bins: _joined(column, bins) for column in TOKEN_COLUMNS},
        )


def _own(values: Any, edges: list[int], usual: Any = None) -> Iterator[Any]:
    """Copies of the stretches between `edges`, with None for one that is `usual` throughout.

    NumPy's own `copy` gives up the GIL, and getting it back from a run's stages takes far longer than the copying.
    """
    if values is None:
        return repeat(None)
    view, dtype = values.data, values.dtype
    one = None if usual is None else dtype.type(usual).tobytes()

    def own(start: int, end: int) -> Any:
        copy = bytearray(view[start:end])
        return None if one and copy == one * (end - start) else np.ndarray(end - start, dtype, copy)

    return map(own, edges, edges[1:])


def _usual(column: TokenColumn) -> Any:
    return np.frombuffer(column.usual, column.dtype)[0]


def _joined(column: TokenColumn, bins: list[Bin]) -> Any:
    own = [(getattr(each, column.in_bins), len(each.input_ids)) for each in bins]
    if all(values is None for values, _ in own):
        return None
    return np.concatenate([np.full(size, _usual(column)) if values is None else values for values, size in own])


def gather(full_bins: list[list[Sequence]], layout: RowLayout, *, sources: bool) -> Bins:
    """Lay out the sequences of complete bins, with any padding."""
    sequences = list(chain.from_iterable(full_bins))
    bounds = [0, *accumulate(map(len, full_bins))]
    ids = [sequence.ids for sequence in sequences]
    lengths = real = np.fromiter(map(len, ids), np.int64, len(ids)) // ID_BYTES
    gaps = None
    if layout.pads and sequences:
        slots = -(-(real - layout.shift) // layout.align) * layout.align
        if layout.pad:
            slots[np.array(bounds[1:]) - 1] += layout.pack_size - np.diff(offsets(slots)[bounds])
        lengths = slots + layout.shift
        gaps = (lengths - real).tolist()
    columns: dict[str, Any] = {}
    for column in TOKEN_COLUMNS:
        columns[column.in_bins], own = None, list(map(attrgetter(column.name), sequences))
        if any(own) or (layout.pads and column.padding != column.usual):
            own = [values or column.usual * size for values, size in zip(own, real.tolist(), strict=True)]
            columns[column.in_bins] = _laid_out(own, column.dtype, column.padding, gaps)
    return Bins(
        _laid_out(ids, "int32", np.int32(layout.pad_id).tobytes(), gaps),
        lengths.astype(np.int32),
        real.astype(np.int32),
        sources=_sources(sequences) if sources else None,
        bounds=bounds,
        layout=layout,
        margins=np.array([each.margin for each in sequences[::2]], np.float32) if layout.pairs else None,
        **columns,
    )


def _laid_out(pieces: list[bytes], dtype: str, padding: bytes, gaps: list[int] | None) -> Any:
    if gaps:
        pieces = [piece for each, gap in zip(pieces, gaps, strict=True) for piece in (each, padding * gap)]
    return np.frombuffer(b"".join(pieces), dtype)


def _sources(sequences: list[Sequence]) -> list[Source]:
    if any(map(attrgetter("kept"), sequences)):
        return [source_of(each.file, each.line, each.first_token, each.kept) for each in sequences]
    # The same, with no Python call for each.
    return list(map(tuple.__new__, repeat(Source), map(attrgetter(*Source._fields), sequences)))
