"""The parse stage. msgspec reads what is clean; the `json` module takes a second look at the rest."""

import json
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec

from stream.batches import Batch
from stream.errors import BadRecord, excerpt
from stream.parsing.shapes import READERS, Parsed, detect_shape
from stream.settings import Settings, Shape

_FAST_PATH_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError, TypeError)
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class Parser:
    """Unless `shape` or a flag gives it, the first record that has a known shape sets it for the run."""

    def __init__(self, settings: Settings, shape: Shape | None = None) -> None:
        self._settings = settings
        self._shape = shape or settings.given_shape
        only_text = msgspec.defstruct("Text", [("text", str)], rename=lambda _: settings.text_field or "text", gc=False)
        self._decode_text: Any = msgspec.json.Decoder(only_text).decode

    def __call__(self, batch: Batch[Any]) -> Iterator[Batch[Parsed]]:
        results: list[Parsed | BadRecord] = []
        if self._shape == "text":
            with suppress(*_FAST_PATH_ERRORS):  # What was decoded before a failure stays.
                results.extend(map(attrgetter("text"), map(self._decode_text, batch.records)))
        results += map(self._parse, batch.records[len(results) :])
        yield from batch.holding(batch.records, shape=self._shape).settle(results, self._settings)

    def _parse(self, raw: Any) -> Parsed | BadRecord:
        if self._shape == "text":
            try:
                return self._decode_text(raw).text  # type: ignore[no-any-return]
            except _FAST_PATH_ERRORS:
                pass
        if isinstance(raw, BadRecord):
            return raw
        try:
            try:
                record, is_clean = _decode_object(raw), True
            except _FAST_PATH_ERRORS:
                record, is_clean = _decode_leniently(raw), False
            if self._shape is None:
                self._shape = detect_shape(record)
                return self._parse(raw)
            parsed = READERS[self._shape](record, self._settings)
            if not is_clean:
                _check_unicode(parsed, raw)
        except BadRecord as bad:
            return bad.with_traceback(None)
        except RecursionError:
            return BadRecord("too-deep", "the record is nested too deeply")
        return parsed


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
        raise BadRecord("bad-json", f"bad JSON: {cause}") from None
    except ValueError as error:  # An integer of thousands of digits.
        raise BadRecord("bad-json", f"bad JSON: {error}") from None
    if not isinstance(record, dict):
        raise BadRecord("wrong-type", f"a record must be a JSON object, not {excerpt(record)}")
    return record


def _check_unicode(parsed: Parsed, raw: bytes) -> None:
    try:
        msgspec.json.encode(parsed)
    except UnicodeEncodeError as surrogate:
        try:
            raw.decode()
        except UnicodeDecodeError as error:
            cause = f"bad UTF-8: byte 0x{raw[error.start]:02X} at offset {error.start}; save the file as UTF-8"
            raise BadRecord("bad-utf8", cause) from None
        code = ord(surrogate.object[surrogate.start])
        raise BadRecord("lone-surrogate", f"the text holds a lone surrogate, U+{code:04X}") from None
