"""Encodes preference pairs. Each side has the ids that it would have alone, and the two are tied together."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stream.errors import BadRecord
from stream.model.batches import Batch
from stream.model.encoded import Encoded
from stream.model.records import ID_BYTES, Chat, Pair, Sequence, Tokens

_SPECIAL_TEXT = "records_with_special_text"


def encode_pairs(records: list[Any], encode: Callable[[type, list[Any]], Encoded]) -> Encoded:
    """`encode` takes records of one kind, and cuts none."""
    sides: dict[type, list[tuple[int, Any]]] = {}
    for place, pair in enumerate(records):
        for side in (pair.chosen, pair.rejected) if _is_pair(pair) else ():
            sides.setdefault(type(side), []).append((place, side))
    found: list[list[Any]] = [[] for _ in records]
    holders, ends = set[int](), None
    for kind, own in sides.items():
        encoded = encode(kind, [side for _, side in own])
        ends = ends or encoded.ends
        holders |= {own[index][0] for index, counter, _ in encoded.counts if counter == _SPECIAL_TEXT}
        for (place, _), result in zip(own, encoded.results, strict=True):  # type: ignore[arg-type]
            found[place].append(result)
    return Encoded(list(map(_both, records, found)), [(place, _SPECIAL_TEXT, 1) for place in sorted(holders)], ends)


def _is_pair(record: Any) -> bool:
    return type(record) is Pair and type(record.chosen) is type(record.rejected) and type(record.chosen) is not str


def _both(pair: Any, sides: list[Any]) -> list[Tokens] | BadRecord:
    if not sides:
        return BadRecord("missing-field", "it is no pair, and the run's rows hold only pairs; pack such records apart")
    if bad := next((each for each in sides if isinstance(each, BadRecord)), None):
        return bad
    sequences = [each for side in sides for each in (side if type(side) is list else [side])]
    if len(sequences) > 2:
        cause = "an answer takes several sequences to be trained as it is served, and a side of a pair is one"
        return BadRecord("several-sequences", f"{cause}; start anew with --no-split-turns, or pass --on-error skip")
    if type(pair.chosen) is Chat and len({each.ids[: each.mask.find(1) * ID_BYTES] for each in sequences}) > 1:
        cause = "its answers would follow different prompts, as when only one has reasoning"
        advice = """choose one mode, as with --template-vars '{"enable_thinking": true}', or pass --on-error skip"""
        return BadRecord("prompts-differ", f"{cause}; {advice}")
    return sequences


def tied(batch: Batch[Sequence], parsed: Batch[Any]) -> Batch[Sequence]:
    """`batch` has the two sides of each pair in `parsed` that was not left out."""
    pairs = dict(zip(parsed.lines, parsed.records, strict=True))
    margins = [pairs[line].margin for line in batch.lines]
    return batch.holding(replace(batch.columns, tied=np.arange(len(margins)) % 2 == 1, margins=margins))
