"""Takes packed rows apart, so that each of their sequences is a record again."""

from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from itertools import accumulate, chain, pairwise
from operator import length_hint
from typing import TYPE_CHECKING, Any

from stream.dataset.packed_inputs import PackedInput
from stream.dataset.pieces import refuse_parting, refuse_scattering
from stream.errors import BadRecord
from stream.formats import FORMATS
from stream.formats.reading import BLOCK_BYTES
from stream.model.sources import Source
from stream.parsing.parser import decode_record
from stream.parsing.shapes.input_ids import has_mask, read_input_ids
from stream.reading.frame_source import FrameSource, capped
from stream.reading.objects import numbered
from stream.reading.packed import BOUNDARY_KEYS, PackedPair, PackedSequence
from stream.reading.raw_records import Frames, FrameStream, Raw
from stream.reading.sizes import expansion_of
from stream.settings import Settings
from stream.storage.inputs import Input
from stream.storage.local import CHUNK_BYTES

if TYPE_CHECKING:
    from stream.model.bins import Bin, Bins

# Ids give the stages so little to do that handing over batches of the usual size would take a tenth of the time.
_BATCH_BYTES = 4 << 20


class UnpackingSource(FrameSource):
    def frames(self, each: Input) -> FrameStream:
        if isinstance(each, PackedInput) and each.is_read_as_bins:
            most = _BATCH_BYTES if self.batch_bytes == CHUNK_BYTES else self.batch_bytes
            return capped(numbered(self._grouped(each, most)), each.name)
        return super().frames(each)

    def unpacker(self) -> "RowUnpacker":
        return RowUnpacker(self.settings)

    def expansion(self, each: Input) -> float:
        if isinstance(each, PackedInput) and each.is_read_as_bins:
            before = self.bytes_read
            with closing(self._grouped(each, self.batch_bytes)) as groups:
                return sum(map(length_hint, next(groups))) / max(self.bytes_read - before, 1)
        unpacker = self.unpacker()
        with closing(unpacker(self.stored_frames(each))) as stream:
            next((frames for frames in stream if frames.records), None)
        return expansion_of(each, self) * unpacker.shrinkage

    def _grouped(self, each: PackedInput, most_bytes: int) -> Generator[list[Raw], None, None]:
        records: list[Raw] = []
        start, size, bins = self.bytes_read, 0, max(each.file.count(), 1)
        # A mix has a block of each of its sources in memory, and gives those of many sources small batches.
        with closing(each.file.runs(min(most_bytes, BLOCK_BYTES))) as runs:
            for number, sequences in enumerate(chain.from_iterable(map(_by_row, runs)), 1):
                self.bytes_read = start + (each.size or 0) * number // bins
                records += sequences
                if (size := size + sum(map(len, sequences))) >= most_bytes:
                    yield records
                    records, size = [], 0
        yield records


class RowUnpacker:
    """For the raw records of one input, in any number of stretches.

    The first that is valid JSON says whether they are packed rows. Those before it keep their numbers.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_packed = None if settings.given_shape in (None, "input_ids") else False
        self._may_mask = not FORMATS[settings.format or "jsonl"].has_documents
        self._count = self._row_bytes = self._sequence_bytes = 0

    @property
    def shrinkage(self) -> float:
        """The bytes given out for each that was taken in."""
        return self._sequence_bytes / self._row_bytes if self._row_bytes else 1

    def __call__(self, stream: FrameStream) -> FrameStream:
        with closing(stream):
            for frames in stream:
                if self._is_packed is None and (broken := self._decide(frames)) and self._is_packed:
                    yield Frames(frames.numbers[:broken], frames.records[:broken], frames.unit)
                    frames = Frames(frames.numbers[broken:], frames.records[broken:], frames.unit)
                yield self._unpacked(frames) if self._is_packed else frames

    def _decide(self, frames: Frames) -> int:
        """Gives the number of records that came before the one that decides, if any does."""
        for place, (number, raw) in enumerate(zip(frames.numbers, frames.records, strict=True)):
            if _fault_of(raw) is None:
                self._is_packed = _packed_row(raw) is not None
                if self._is_packed:
                    refuse_parting("an input of packed rows", None, self._settings)
                    refuse_scattering("an input of packed rows", None, self._settings)
                return place
            self._count = number
        return len(frames.records)

    def _unpacked(self, frames: Frames) -> Frames:
        records = self._all_at_once(frames.records) or self._row_by_row(frames)
        first, self._count = self._count + 1, self._count + len(records)
        return Frames(list(range(first, self._count + 1)), records, "record")

    def _all_at_once(self, rows: list[Any]) -> list[Raw]:
        """None of them unless all are sound, and just as streampack writes them."""
        from stream.formats.json_rows import block_of_lines

        if set(map(type, rows)) != {bytes} or not (bins := block_of_lines(rows).together()):
            return []
        sequences = sequences_of(bins, masked=self._may_mask and b'"labels"' in rows[0])
        self._row_bytes += sum(map(len, rows))
        self._sequence_bytes += sum(map(len, sequences))
        return [*sequences]

    def _row_by_row(self, frames: Frames) -> list[Raw]:
        records: list[Raw] = []
        for number, raw in zip(frames.numbers, frames.records, strict=True):
            try:
                if (row := _packed_row(raw)) is None:
                    if fault := _fault_of(raw):
                        raise fault
                    records.append(raw)
                    continue
                masked = self._may_mask and has_mask(row)
                records += (sequences := sequences_of(_bin_of(row), masked=masked))
            except BadRecord as bad:
                records.append(BadRecord(bad.reason, f"in packed row {number}, {bad.detail}"))
            else:
                self._row_bytes += length_hint(raw)
                self._sequence_bytes += sum(map(len, sequences))
        return records


def _by_row(run: "Bin | Bins") -> list[list[PackedSequence]]:
    sequences = sequences_of(run, masked=False)
    return [sequences[first:last] for first, last in pairwise(getattr(run, "bounds", (0, None)))]


def sequences_of(packed: "Bin | Bins", *, masked: bool) -> list[PackedSequence]:
    """Without their padding. A pair is one."""
    extras = packed.loss_mask, packed.loss_weights, packed.margins, packed.sources
    if not masked and all(each is None for each in extras):  # The usual case, in which the ids are all there is.
        tokens, starts = packed.input_ids.data, accumulate(packed.seq_lengths.tolist(), initial=0)
        return [
            PackedSequence(tokens[at : at + real])
            for at, real in zip(starts, packed.real_lengths.tolist(), strict=False)
        ]
    sequences, start = [], 0
    sources: Sequence[Source | None] = packed.sources or [None] * len(packed.seq_lengths)
    for length, real, source in zip(packed.seq_lengths.tolist(), packed.real_lengths.tolist(), sources, strict=True):
        mask = None if packed.loss_mask is None else packed.loss_mask[start : start + real].tobytes()
        ids = packed.input_ids[start : start + real].tobytes()
        weights = None if packed.loss_weights is None else packed.loss_weights[start : start + real].tobytes()
        sequences.append(PackedSequence.of(ids, mask if mask and 0 in mask else None, source, masked, weights))
        start += length
    if packed.margins is None:
        return sequences
    return list(map(PackedPair.joining, sequences[::2], sequences[1::2], packed.margins.tolist()))


def _fault_of(raw: Raw) -> BadRecord | None:
    """Why it cannot be decoded."""
    if isinstance(raw, BadRecord):
        return raw
    try:
        with suppress(RecursionError):  # The parser says so.
            decode_record(raw)
    except BadRecord as bad:
        return bad
    return None


def _packed_row(raw: Raw) -> dict[str, Any] | None:
    if isinstance(raw, bytes) and b'"seq_' in raw:
        with suppress(BadRecord, RecursionError):
            row = {key: value for key, value in decode_record(raw)[0].items() if value is not None}
            return row if "input_ids" in row and not row.keys().isdisjoint(BOUNDARY_KEYS) else None
    return None


def _bin_of(row: dict[str, Any]) -> "Bin":
    """Another tool may have packed the row, so it is checked, and may have any mask that a record of ids may."""
    import numpy as np

    from stream.formats.rows import EXTRAS, bin_of

    layout = {key: row.pop(key) for key in (*BOUNDARY_KEYS, "real_lengths", "sources") if key in row}
    for key in layout.keys() - {"sources"}:
        if not (isinstance(layout[key], list) and all(type(each) is int for each in layout[key])):
            raise BadRecord("bad-row", f"{key} must be a list of integers")
    layout |= {key: row.pop(key) for key in EXTRAS if key in row}
    tokens = read_input_ids(row)
    ids = np.frombuffer(tokens.ids, np.int32)
    mask = np.ones(len(ids), bool) if tokens.mask is None else np.frombuffer(tokens.mask, bool)
    if "seq_start_id" in layout and row.keys() & {"labels", "completion_mask", "assistant_masks"}:
        raise BadRecord("bad-row", "seq_start_id goes with a shifted loss_mask, and with no other mask")
    masks = {"loss_mask": mask} if "seq_start_id" in layout else {"labels": np.where(mask, ids, -100)}
    try:
        return bin_of(layout | {"input_ids": ids} | masks)
    except (ValueError, TypeError, OverflowError) as error:
        raise BadRecord("bad-row", str(error)) from None
