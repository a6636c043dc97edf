"""The parse stage. msgspec reads what is clean; the `json` module takes a second look at the rest."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from stream.errors import BadRecord, excerpt
from stream.model.batches import Batch
from stream.parsing import spellings
from stream.parsing.fields import Record, keys_found
from stream.parsing.shapes import FINE_TUNING, SHAPES, has_shape, shape_of, unknown_shape
from stream.parsing.shapes.both_sides import read_pair
from stream.parsing.shapes.input_ids import has_mask
from stream.parsing.shapes.reader import ModelFacts, Parsed
from stream.parsing.shapes.suggestions import advice_for_a_table
from stream.parsing.switches import ROUND_IT, WEIGH_IT
from stream.reading.packed import PackedSequence
from stream.settings import Settings, Shape

_FAST_PATH_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError, TypeError)
_NO_RECORD = BadRecord(
    "packed-row",
    "a packed sequence may be a piece of its record; pass --loss-weights record only when you first pack",
)
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class Parser:
    """Reads raw records as the shape that their batch names. Where it names none, no record has one.

    `model` may wait for the tokenizer, and is called only for a record whose reading depends on it.
    """

    def __init__(self, settings: Settings, model: Callable[[], ModelFacts] = ModelFacts) -> None:
        self._settings = settings
        model = cache(model)
        self._readers = {shape: row.reader(row.keys, settings, model) for shape, row in SHAPES.items()}
        self._ignored = frozenset(settings.ignore_fields or ())
        self._is_shape_given = settings.given_shape is not None
        only_text = msgspec.defstruct("Text", [("text", str)], rename=lambda _: settings.text_field or "text", gc=False)
        self._decode_text: Any = msgspec.json.Decoder(only_text).decode

    def __call__(self, batch: Batch[Any]) -> Iterator[Batch[Parsed]]:
        results: list[Any] = []
        if batch.shape == "text":
            with suppress(*_FAST_PATH_ERRORS):  # What was decoded before a failure stays.
                results.extend(map(attrgetter("text"), map(self._decode_text, batch.records)))
        if len(results) == len(batch.records):
            yield batch.holding(results)
            return
        met = set(batch.met)
        results += [self._parse(raw, batch.shape, met) for raw in batch.records[len(results) :]]
        yield from batch.changed(met=frozenset(met)).settle(results, self._settings)

    def _parse(self, raw: Any, shape: Shape | None, met: set[str]) -> Parsed | BadRecord:
        if shape == "text":
            try:
                return self._decode_text(raw).text  # type: ignore[no-any-return]
            except _FAST_PATH_ERRORS:
                pass
        if isinstance(raw, BadRecord):
            return raw
        if shape == "input_ids" and isinstance(raw, PackedSequence):
            if self._settings.loss_weights == "record":
                return _NO_RECORD
            return (
                replace(raw.tokens(), weights=None) if raw.weights and "loss_weights" in self._ignored else raw.parsed()
            )
        try:
            record, is_clean = decode_record(raw)
            parsed = self._read(record, shape, met)
            if not is_clean:
                _check_unicode(parsed, raw)
        except BadRecord as bad:
            return bad.with_traceback(None)
        except RecursionError:
            return too_deep()
        return parsed

    def _read(self, record: Record, shape: Shape | None, met: set[str]) -> Parsed:
        if shape is None or not (self._is_shape_given or has_shape(record, shape)):
            own = (shape in FINE_TUNING and shape_of(record, FINE_TUNING)) or shape_of(record)
            if own is None:
                raise unknown_shape(record)
            if not {own, shape} <= set(FINE_TUNING):
                detail = f"its shape is {own}, and the run's is {shape}; pack them apart; {keys_found(record)}"
                raise BadRecord("missing-field", detail)
            shape = own
        try:
            if self._settings.train_on == "pairs" and shape != "input_ids":
                return read_pair(record, partial(self._readers[shape].read, met=met), self._ignored)
            return self._readers[shape].read(record, met)
        except BadRecord as bad:
            if bad.reason == "wrong-type" and (advice := advice_for_a_table(record)):
                raise BadRecord(bad.reason, f"{bad.detail}; {advice}") from None
            if bad.reason == "bad-weight" and (
                self._settings.train_on == "pairs" or self._settings.loss_weights == "data"
            ):
                raise BadRecord(bad.reason, bad.detail.replace(WEIGH_IT, ROUND_IT)) from None
            raise


class Opening(NamedTuple):
    """What the first record with a known shape decides for a run. Only records of ids differ in having masks."""

    shape: Shape
    masked: bool | None = None


def opening_of(raws: Iterable[Any], given: Shape | None) -> Opening | None:
    """None where no record decides."""
    if given not in (None, "input_ids"):
        return Opening(given)
    for raw in raws:
        if isinstance(raw, PackedSequence):
            return Opening("input_ids", raw.masked or raw.tokens().mask is not None)
        record = readable_fields(raw)
        if (shape := shape_of(record, (given,)) if given else shape_of(record)) == "input_ids":
            return Opening(shape, has_mask(record))
        if shape and not given:
            return Opening(shape)
    return None


def decode_record(raw: bytes) -> tuple[Record, bool]:
    """The record, and whether it is strictly valid JSON."""
    if isinstance(raw, PackedSequence):
        return raw.fields(), True
    try:
        return _decode_object(raw), True
    except _FAST_PATH_ERRORS:
        return _decode_leniently(raw), False


def readable_fields(raw: bytes | BadRecord) -> Record:
    """For a look ahead of the parser, which will say what is wrong with a record that has none."""
    with suppress(BadRecord, RecursionError):
        return {} if isinstance(raw, BadRecord) else decode_record(raw)[0]
    return {}


def too_deep() -> BadRecord:
    return BadRecord("too-deep", "the record is nested too deeply")


def _decode_leniently(raw: bytes) -> dict[str, Any]:
    """Accept NaN, Infinity and broken text for now: they matter only in a field that is used."""
    try:
        # Joined files carry a byte order mark at the start of each.
        record = json.loads(raw.decode("utf-8-sig", "surrogateescape"))
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}, near {excerpt(error.doc[error.pos :], 24)}"
        if error.msg == "Extra data" and error.doc[error.pos] == "{":
            lone_returns = error.doc[error.pos - 1] == "\r"
            cause += "; lines must end in LF or CRLF, not CR" if lone_returns else "; each record needs its own line"
        elif error.pos == 0:
            cause += (
                "; a text needs the suffix .txt or --txt-record, and a table .csv, .tsv or a header with a known column"
            )
        raise BadRecord("bad-json", f"bad JSON: {cause}") from None
    except ValueError as error:  # An integer of thousands of digits.
        raise BadRecord("bad-json", f"bad JSON: {error}") from None
    if isinstance(record, list) and all(isinstance(first, dict | list) for first in record[:1]):
        return _conversation(record)
    if not isinstance(record, dict):
        raise BadRecord("wrong-type", f"a record must be a JSON object, not {excerpt(record)}")
    return record


def _conversation(turns: list[Any]) -> Record:
    for key in spellings.CONVERSATION_ID_KEYS:
        if len({str(turn[key]) for turn in turns if isinstance(turn, dict) and turn.get(key) is not None}) > 1:
            advice = f"pipe the file through: jq -c 'group_by(.{key})[]'"
            raise BadRecord("wrong-type", f"the list holds the turns of several conversations; {advice}")
    return {"messages": turns}


def _check_unicode(parsed: Parsed, raw: bytes) -> None:
    try:
        msgspec.json.encode(parsed)
    except UnicodeEncodeError as surrogate:
        try:
            raw.decode()
        except UnicodeDecodeError as error:
            flaw = getattr(raw, "flaw", f"byte 0x{raw[error.start]:02X} at offset {error.start}")
            raise BadRecord("bad-utf8", f"bad UTF-8: {flaw}; save the file as UTF-8") from None
        code = ord(surrogate.object[surrogate.start])
        raise BadRecord("lone-surrogate", f"the text holds a lone surrogate, U+{code:04X}") from None
