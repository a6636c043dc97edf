"""Settles the weight of each token in the loss. It comes after fitting, which decides what is left to train."""

from dataclasses import replace
from typing import Any

import numpy as np

from stream.model.batches import Batch
from stream.model.bins import offsets
from stream.model.columns import Columns, Values
from stream.model.records import ID_BYTES, WEIGHTS
from stream.settings import Settings


def weighted(batch: Batch[Any], settings: Settings) -> Batch[Any]:
    """Every sequence gets weights, which are 0 where there is no loss: under a mask, and at its first token."""
    columns = batch.columns
    if not batch.lines or not (settings.loss_weights or WEIGHTS in columns.values):
        return batch
    lengths = columns.lengths
    starts = offsets(lengths)[:-1]
    tokens = np.arange(lengths.sum()) + np.repeat(columns.starts - starts, lengths)
    weights = _own_weights(columns, tokens)
    if columns.mask is not None:  # A sequence without one has the usual value there.
        weights *= np.frombuffer(columns.mask, bool)[tokens]
    weights[starts] = 0
    if settings.loss_weights == "record":
        _, records = np.unique(batch.lines, return_inverse=True)
        totals = np.bincount(records, np.add.reduceat(weights, starts))
        weights /= np.repeat(np.where(totals, totals, 1)[records], lengths)
    elif batch.record_weights:
        weights *= np.repeat([batch.record_weights.get(line, 1.0) for line in batch.lines], lengths)
    flat = np.zeros(len(columns.ids) // ID_BYTES, WEIGHTS.dtype)
    flat[tokens] = weights
    values = columns.values | {WEIGHTS: Values(flat.tobytes(), np.ones(len(lengths), bool))}
    return batch.holding(replace(columns, values=values))


def _own_weights(columns: Columns, tokens: Any) -> Any:
    if WEIGHTS not in columns.values:
        return np.ones(len(tokens))
    return np.frombuffer(columns.values[WEIGHTS].flat, WEIGHTS.dtype)[tokens].astype(np.float64)
