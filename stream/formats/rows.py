"""The two kinds of row that trainers read, as columns for writing and back into bins for reading."""

from dataclasses import dataclass
from operator import lt
from typing import Annotated, Any

import msgspec
import numpy as np

from stream.errors import DataError
from stream.model.bins import Bin, Bins, labels_of, offsets, weights_of
from stream.model.layout import RowLayout
from stream.model.records import IGNORED_LABEL
from stream.model.sources import Source, source_of, stored_source

# The masks that a row from another tool may have, beside or in place of ours.
OTHER_MASKS = ("completion_mask", "assistant_masks", "attention_mask", "loss_mask")
EXTRAS = ("loss_weights", "margins")
# The columns of integers, in the order in which they are written.
INT_COLUMNS = ("input_ids", "seq_lengths", "labels", "real_lengths")

_NARROW = frozenset(map(np.dtype, (np.uint16, np.int32)))
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _StoredSource(msgspec.Struct):
    file: str
    line: _Number
    first_token: _Number
    kept: str | None = None


@dataclass(frozen=True)
class Column:
    """Row i holds `values[bounds[i]:bounds[i + 1]]`."""

    values: Any
    bounds: Any


def _extras(bins: Bins, layout: RowLayout) -> dict[str, Column]:
    columns = {}
    if layout.pads:
        columns["real_lengths"] = Column(bins.real_lengths, bins.bounds)
    if layout.sources:
        columns["sources"] = Column(
            [stored_source(each, keeps=layout.keeps) for each in bins.sources or ()], bins.bounds
        )
    return columns


def trl_columns(bins: Bins, layout: RowLayout) -> dict[str, Column]:
    tokens = bins.token_bounds()
    columns = {"input_ids": Column(bins.input_ids, tokens), "seq_lengths": Column(bins.seq_lengths, bins.bounds)}
    if layout.masked:
        columns["labels"] = Column(labels_of(bins), tokens)
    if layout.weighted:
        columns["loss_weights"] = Column(weights_of(bins), tokens)
    if layout.pairs:
        columns["margins"] = Column(bins.margins, [bound // 2 for bound in bins.bounds])
    return columns | _extras(bins, layout)


def nemo_columns(bins: Bins, layout: RowLayout) -> dict[str, Column]:
    """Entry i of the mask says whether predicting token i + 1 counts, so each sequence's last entry is 0."""
    starts = offsets(bins.seq_lengths)
    tokens = starts[bins.bounds]
    mask = np.ones(len(bins.input_ids), np.int8)
    if bins.loss_mask is not None:
        mask[:-1] = bins.loss_mask[1:]
    mask[starts[1:] - 1] = 0
    within = (starts[:-1] - np.repeat(tokens[:-1], np.diff(bins.bounds))).astype(np.int32)
    return {
        "input_ids": Column(bins.input_ids, tokens),
        "loss_mask": Column(mask, tokens),
        "seq_start_id": Column(within, bins.bounds),
    } | _extras(bins, layout)


def refuse_late_mask(bins: Bins, layout: RowLayout) -> None:
    if not layout.masked and bins.loss_mask is not None and not bins.loss_mask.all():
        advice = "start anew with --labels, in a format that holds masks"
        raise DataError(f"the first record had no mask and a later one has; {advice}")


def cells_of(columns: dict[str, Column], row: int) -> dict[str, Any]:
    return {name: each.values[each.bounds[row] : each.bounds[row + 1]] for name, each in columns.items()}


def bins_of(columns: dict[str, Column]) -> Bins | None:
    """Many rows of `INT_COLUMNS`, checked as one long row. None for any others, of which `bin_of` judges each."""
    if not {"input_ids", "seq_lengths"} <= columns.keys() <= set(INT_COLUMNS):
        return None
    try:
        whole = bin_of({name: each.values for name, each in columns.items()}, copy=False)
    except (ValueError, TypeError):
        return None
    tokens, bounds = columns["input_ids"].bounds, columns["seq_lengths"].bounds
    bins = Bins(whole.input_ids, whole.seq_lengths, whole.real_lengths, whole.loss_mask, None, bounds)
    are_alike = all(
        columns[name].bounds == own for name, own in (("labels", tokens), ("real_lengths", bounds)) if name in columns
    )
    return bins if are_alike and all(map(lt, bounds, bounds[1:])) and bins.token_bounds().tolist() == tokens else None


def bin_of(row: dict[str, Any], *, copy: bool = True) -> Bin:
    """A row of either kind as a bin. Raises ValueError, KeyError or TypeError for one that breaks an invariant."""
    ids = _ints(row["input_ids"], copy=copy)
    mask = None
    if "seq_start_id" in row:
        starts = _ints([*row["seq_start_id"], len(ids)])
        lengths, shifted = np.diff(starts), np.array(row["loss_mask"], bool)
        _require(len(shifted) == len(ids), "its mask and its tokens differ in length")
    else:
        lengths = _ints(row["seq_lengths"])
    # On a row's few numbers, NumPy's `min` and `sum` take several times as long as these.
    _require(ids.ndim == 1 and len(ids) > 0 and ids.item(ids.argmin()) >= 0, "it is empty or has a negative id")
    listed = lengths.tolist() if lengths.ndim == 1 else []
    _require(sum(listed) == len(ids) and min(listed) > 0, "its sequence lengths do not add up to its tokens")
    real = _ints(row.get("real_lengths", lengths))
    if "real_lengths" in row:
        _require(real.shape == lengths.shape and ((real > 0) & (real <= lengths)).all(), "its real lengths are wrong")
    if "seq_start_id" in row:
        mask = np.roll(shifted, 1)
        # The format does not say whether a first token is trained. It reads as trained if all the others are.
        mask[starts[:-1]] = False
        mask[starts[:-1]] = np.add.reduceat(mask, starts[:-1], dtype=np.int32) == real - 1
    elif row.get("labels") is not None:
        labels = _ints(row["labels"])
        mask = labels != IGNORED_LABEL
        _require(labels.shape == ids.shape and (labels == ids)[mask].all(), "its labels are not its ids or -100")
    _refuse_other_masks(row, mask)
    sources = _sources_of(row["sources"]) if row.get("sources") else None
    _require(sources is None or len(sources) == len(lengths), "its sources and its sequences differ in number")
    weights, margins = (None if row.get(key) is None else np.array(row[key], np.float32) for key in EXTRAS)
    if weights is not None:
        is_sound = weights.shape == ids.shape and (np.isfinite(weights) & (weights >= 0)).all()
        _require(is_sound, "its loss_weights are not a number from 0 for each token")
    if margins is not None:
        is_sound = margins.shape == (len(lengths) / 2,) and np.isfinite(margins).all()
        _require(is_sound and mask is not None, "it has margins, but not a number and labels for each two sequences")
    return Bin(ids, lengths, real, None if mask is None or mask.all() else mask, sources, weights, margins)


def _ints(values: Any, *, copy: bool = True) -> Any:
    """A cast alone would make 1 of 1.5 or of "1", and wrap what is too large."""
    given = np.asarray(values)
    if given.dtype in _NARROW:
        return given.astype(np.int32, copy=copy)
    with np.errstate(invalid="ignore"):
        ints = given.astype(np.int32) if given.dtype.kind in "iuf" else None
    _require(ints is not None and (ints == given).all(), "an id or a length is not a whole number of 32 bits")
    return ints


def _refuse_other_masks(row: dict[str, Any], mask: Any) -> None:
    """Passing over one would train the tokens that it hides."""
    is_shifted = "seq_start_id" in row
    for key in OTHER_MASKS:
        if row.get(key) is not None and not (is_shifted and key == "loss_mask"):
            hidden = ~np.array(row[key], bool)
            if hidden.shape != np.shape(row["input_ids"]) or (hidden if mask is None else hidden & mask).any():
                raise ValueError(f"its {key} would be ignored; `streampack pack` makes labels of it")


def _sources_of(stored: Any) -> list[Source]:
    try:
        checked = msgspec.convert(stored, list[_StoredSource])
        sources = [source_of(each.file, each.line, each.first_token, each.kept) for each in checked]
        for source in sources:
            _ = source.kept_json and source.kept
    except (ValueError, TypeError) as error:
        raise ValueError(f"its sources are not as streampack writes them: {error}") from None
    return sources


def _require(holds: Any, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)
