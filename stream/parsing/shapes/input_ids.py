"""A record that is tokenized already, with its masks."""

from array import array
from itertools import compress
from typing import Any

import msgspec

from stream.errors import BadRecord, excerpt
from stream.model.records import IGNORED_LABEL, Tokens
from stream.parsing.fields import Record, optional, required
from stream.parsing.shapes.reader import ShapeReader
from stream.parsing.switches import LARGEST_WEIGHT
from stream.reading.packed import BOUNDARY_KEYS
from stream.settings import LARGEST_ID

MASK_KEYS = ("loss_mask", "completion_mask", "assistant_masks", "attention_mask")


class IdsReader(ShapeReader):
    def read(self, record: Record, met: set[str]) -> Tokens:
        is_unweighted = "loss_weights" in (self._settings.ignore_fields or ())
        return read_input_ids(record | {"loss_weights": None} if is_unweighted else record)


def has_mask(record: Record) -> bool:
    return any(record.get(key) is not None for key in ("labels", *MASK_KEYS) if key != "attention_mask")


def read_input_ids(record: Record) -> Tokens:
    import numpy as np

    def integers(key: str, values: list[Any], reason: str) -> Any:
        try:
            return np.frombuffer(array("i", msgspec.convert(values, list[int])), np.int32)
        except (msgspec.ValidationError, OverflowError):
            wrong = next(value for value in values if type(value) is not int or abs(value) > LARGEST_ID)
            raise BadRecord(reason, f"{key} holds {excerpt(wrong)}, not an integer of 32 bits") from None

    def per_token(key: str) -> Any:
        values = optional(record, key, list)
        if values is not None and len(values) != len(ids):
            raise BadRecord("bad-mask", f"{key} has {len(values)} entries for {len(ids)} input_ids")
        return values

    if any(record.get(key) is not None for key in BOUNDARY_KEYS):
        advice = "such rows are taken apart only in an input that begins with one, and not from a queue"
        raise BadRecord("packed-row", f"this row is packed already; {advice}")
    ids = integers("input_ids", required(record, "input_ids", list), "bad-ids")
    if len(ids) and ids.min() < 0:
        raise BadRecord("bad-ids", f"input_ids holds {ids.min()}, which is negative")
    masks = []
    real: Any = slice(None)
    if (labels := per_token("labels")) is not None:
        labels = integers("labels", labels, "bad-mask")
        masks.append(labels == ids)
        if not (masks[0] | (labels == IGNORED_LABEL)).all():
            raise BadRecord("bad-mask", "labels must be unshifted: each is its token's id or -100")
    for key in MASK_KEYS:
        if (values := per_token(key)) is not None:
            if values.count(0) + values.count(1) != len(values):
                raise BadRecord("bad-mask", f"{key} must hold only 0 and 1")
            if key == "attention_mask":  # What it hides is padding, which packing does away with.
                real = np.array(values, bool)
            else:
                masks.append(np.array(values, bool))
    positions = record.get("position_ids")
    if isinstance(positions, list) and len(positions) == len(ids) and _starts_in(positions, real) > 1:
        advice = "add their seq_lengths to the file"
        raise BadRecord("packed-row", f"its position_ids begin again, so it holds several sequences; {advice}")
    mask, weights = np.logical_and.reduce(masks)[real].tobytes() if masks else None, per_token("loss_weights")
    if weights is not None:
        if not all(type(each) in (int, float) and 0 <= each <= LARGEST_WEIGHT for each in weights):
            raise BadRecord("bad-weight", "loss_weights must hold only numbers from 0")
        weights = np.array(weights, np.float32)[real].tobytes()
    return Tokens(ids[real].tobytes(), mask, weights=weights)


def _starts_in(positions: list[Any], real: Any) -> int:
    """`real` selects the tokens that are no padding."""
    return (positions if isinstance(real, slice) else list(compress(positions, real))).count(0)
