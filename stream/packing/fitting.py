"""Makes every sequence fit a bin, or leaves its record out under a reason. Conversations come here cut already."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from stream.errors import BadRecord, DataError, too_long
from stream.model.batches import Batch, Reject
from stream.model.columns import Columns, Places
from stream.model.layout import RowLayout
from stream.model.records import Sequence
from stream.packing.weighting import weighted
from stream.settings import Settings

# A stretch of a sequence: its first token, and the one after its last.
Piece = tuple[int, int]


class Fitter:
    def __init__(self, settings: Settings, layout: RowLayout) -> None:
        self._settings = settings
        self._layout = layout
        self._longest, self._shortest = layout.longest, 1 + layout.shift

    def __call__(self, batch: Batch[Sequence]) -> Iterator[Batch[Sequence]]:
        columns = batch.columns
        lengths, rejects, notes = columns.lengths, list(batch.rejects), list(batch.notes)
        is_unusual = (lengths < self._shortest) | (lengths > self._longest) | columns.has_mask
        if unfit_groups := self._unfit_groups(columns):
            is_unusual[list(unfit_groups)] = True
        unusual = np.flatnonzero(is_unusual)
        facts = zip(unusual.tolist(), lengths[unusual].tolist(), _first_trained(columns, unusual), strict=True)
        pieces: dict[int, list[Piece]] = {}
        for place, length, first_trained in facts:
            if place not in unfit_groups and self._fits(length, first_trained):
                continue
            line = batch.lines[place]
            try:
                if place in unfit_groups:
                    raise unfit_groups[place]
                pieces[place] = kept = self._pieces(length, first_trained, are_ids=batch.shape == "input_ids")
            except BadRecord as bad:
                # A text is at no fault for being long, so skipping bad records must not lose it.
                must_stop = bad.fault and (self._settings.overlong == "error" or first_trained is None)
                if must_stop or (bad.fault and self._settings.on_error == "fail"):
                    yield from self(batch.before(line))
                    raise DataError(bad.detail, batch.file, line, batch.unit) from None
                pieces[place] = kept = []
                rejects.append(Reject(batch.file, line, bad.reason, bad.detail, length))
            end = kept[-1][1] if kept else 0
            if len(kept) > 1:
                notes.append((line, "records_split", 1))
            elif length > self._longest:
                notes.append((line, "trained_tokens_lost", columns.trained(place, end)))
                notes += [(line, "records_truncated", 1), (line, "tokens_dropped", length - end)] if kept else []
        columns, lines = _replaced(columns, batch.lines, pieces) if pieces else (columns, batch.lines)
        yield weighted(batch.holding(columns, lines=lines, rejects=rejects, notes=notes), self._settings)

    def _fits(self, length: int, first_trained: int | None) -> bool:
        return self._shortest <= length <= self._longest and first_trained != length

    def _unfit_groups(self, columns: Columns) -> dict[int, BadRecord]:
        """A group is never cut or parted. For each sequence of one that cannot be packed whole, why not."""
        if columns.tied is None:
            return {}
        unfit: dict[int, BadRecord] = {}
        layout, lengths = self._layout, columns.lengths.tolist()
        trained = _first_trained(columns, np.arange(len(lengths)))
        for start, stop in pairwise([*np.flatnonzero(~columns.tied).tolist(), len(lengths)]):
            own, room = lengths[start:stop], layout.longest - layout.shift
            if len(own) == 1:
                continue
            if (slots := layout.slots_of(own)) > room:
                bad = too_long(
                    "it" if columns.margins is None or columns.margins[start] is None else "the pair",
                    slots,
                    room,
                    sum(own),
                    fault=self._settings.overlong not in ("drop", "truncate"),
                )
            elif not all(map(self._fits, own, trained[start:stop])):
                bad = BadRecord("nothing-to-train", "a part of it has no token to train on", fault=False)
            else:
                continue
            unfit |= dict.fromkeys(range(start, stop), bad)
        return unfit

    def _pieces(self, length: int, first_trained: int | None, *, are_ids: bool) -> list[Piece]:
        """What is kept of a sequence that cannot be packed as it is."""
        longest, policy = self._longest, self._settings.overlong
        if length == 0:
            raise BadRecord("empty", "it has no tokens", fault=False)
        if length < self._shortest or first_trained == length:
            raise BadRecord("nothing-to-train", "it has no token to train on", fault=False)
        if policy == "truncate":
            if first_trained is not None and first_trained >= longest:
                raise BadRecord(
                    "truncated-to-nothing", f"its first {longest} tokens hold none to train on", fault=False
                )
            return [(0, longest)]
        # An answer that is cut off from its prompt is wrong. Only the user knows what the mask of given ids means.
        if policy in ("drop", "error") or (first_trained is not None and not (are_ids and policy)):
            raise too_long("it", length, longest, length, fault=policy != "drop")
        if policy is None and self._settings.format == "megatron":
            cause = f"it has {length} tokens, and Megatron would take the pieces of {longest} for unrelated documents"
            raise BadRecord("overlong", f"{cause}; leave out --pack-size to keep it whole, or pass --overlong split")
        starts = list(range(0, length, longest))
        # Where a lone token would take no slot, the last piece borrows one from the piece before it.
        starts[-1] = min(starts[-1], length - self._shortest)
        return list(zip(starts, [*starts[1:], length], strict=True))


def _first_trained(columns: Columns, places: Places) -> list[int | None]:
    """For each sequence, the first token that gives a loss, or its length if none does. None if it has no mask.

    Nothing predicts the very first token, so that one gives no loss.
    """
    if (mask := columns.mask) is None:
        return [None] * len(places)
    spans = zip(*(each[places].tolist() for each in (columns.starts, columns.ends, columns.has_mask)), strict=True)
    return [
        (found if (found := mask.find(1, start + 1, end)) >= 0 else end) - start if has_mask else None
        for start, end, has_mask in spans
    ]


def _replaced(columns: Columns, lines: list[int], pieces: dict[int, list[Piece]]) -> tuple[Columns, list[int]]:
    """The columns and lines with some sequences replaced by their pieces."""
    counts = np.ones(len(lines), np.int64)
    counts[list(pieces)] = list(map(len, pieces.values()))
    sources = np.repeat(np.arange(len(lines)), counts)
    is_cut = np.zeros(len(lines), bool)
    is_cut[list(pieces)] = True
    fitted, is_piece = columns.take(sources), is_cut[sources]
    starts, ends = np.array([piece for each in pieces.values() for piece in each], np.int64).reshape(-1, 2).T
    fitted.ends[is_piece] = fitted.starts[is_piece] + ends
    fitted.starts[is_piece] += starts
    fitted.first_tokens[is_piece] += starts
    return fitted, np.array(lines)[sources].tolist()
