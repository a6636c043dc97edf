"""Takes the fields of `--keep` from raw records, to travel with their sequences."""

import json
from contextlib import suppress
from typing import Any

from stream.errors import BadRecord
from stream.model.batches import Batch
from stream.model.notices import Notice
from stream.model.sources import Source, source_of
from stream.parsing.fields import Record, keys_found, value_at
from stream.parsing.parser import decode_record
from stream.reading.framing import Raw
from stream.reading.objects import stands_for
from stream.reading.packed import PackedSequence
from stream.settings import Settings


def with_sources(batch: Batch[Raw], before: Batch[Raw], settings: Settings) -> Batch[Raw]:
    """`before` is the batch as it was before `--prepare`. A field that the function left out is taken from there."""
    if not settings.sources or not (settings.keep or any(isinstance(raw, PackedSequence) for raw in before.records)):
        return batch
    sources, notices = {}, list(batch.notices)
    for line, raw, original in zip(batch.lines, batch.records, before.records, strict=True):
        source = (isinstance(original, PackedSequence) and original.source) or Source(batch.file, line, 0)
        kept = None
        if settings.keep:
            records = [_fields(raw)] if raw is original else [_fields(raw), _fields(original)]
            found = {path: _first_value(records, path) for path in settings.keep}
            for path in (path for path, value in found.items() if value is None):
                notices.append(Notice("not-kept", _why_not_kept(records, path), [line]))
            # A lone surrogate becomes its JSON escape.
            kept = json.dumps(found, ensure_ascii=False, separators=(",", ":"))
            kept = kept.encode(errors="backslashreplace").decode()
        sources[line] = source_of(*source, kept)
    return batch.changed(sources=sources, notices=notices)


def _fields(raw: Raw) -> Record:
    if isinstance(raw, PackedSequence):
        return raw.source.kept if raw.source else {}
    with suppress(BadRecord, RecursionError):  # The parser says what is wrong.
        return {} if isinstance(raw, BadRecord) else decode_record(raw)[0]
    return {}


def _first_value(records: list[Record], path: str) -> Any:
    for record in records:
        with suppress(BadRecord):
            if (value := value_at(record, path)) is not None and not stands_for(value):
                return value
    return None


def _why_not_kept(records: list[Record], path: str) -> str:
    for record in reversed(records):
        with suppress(BadRecord):
            if kind := stands_for(value_at(record, path)):
                return f"{path!r} is a {kind}; make it a string"
    return f"no {path!r}; {keys_found(records[-1])}"
