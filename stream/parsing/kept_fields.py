"""Takes the fields of `--keep` from raw records, to travel with their sequences."""

import json
from contextlib import suppress
from typing import Any

from stream.errors import BadRecord
from stream.model.batches import Batch
from stream.model.sources import Source, source_of
from stream.parsing.fields import Record, value_at
from stream.parsing.parser import readable_fields
from stream.reading.objects import stands_for
from stream.reading.packed import PackedSequence
from stream.reading.raw_records import Raw
from stream.settings import Settings


def with_sources(batch: Batch[Raw], before: Batch[Raw], settings: Settings) -> Batch[Raw]:
    """`before` is the batch as it was before `--prepare`. A field that the function left out is taken from there."""
    if not settings.sources or not (settings.keep or any(isinstance(raw, PackedSequence) for raw in before.records)):
        return batch
    sources, records, met = {}, list(batch.records), set(batch.met)
    for place, (line, raw, original) in enumerate(zip(batch.lines, batch.records, before.records, strict=True)):
        source = (isinstance(original, PackedSequence) and original.source) or Source(batch.file, line, 0)
        kept = None if settings.keep is None else source.kept_json
        if settings.keep:
            fields = fields_of(raw, original)
            found = {path: first_value(fields, path) for path in settings.keep}
            met.update(f"kept {path}" for path, value in found.items() if value is not None)
            if not isinstance(raw, BadRecord):
                records[place] = _fault_in(found) or raw
            # A lone surrogate becomes its JSON escape.
            kept = json.dumps(found, ensure_ascii=False, separators=(",", ":"))
            kept = kept.encode(errors="backslashreplace").decode()
        sources[line] = source_of(*source, kept)
    return batch.holding(records, sources=sources, met=frozenset(met))


def fields_of(raw: Raw, original: Raw) -> list[Record]:
    return [_fields(raw)] if raw is original else [_fields(raw), _fields(original)]


def _fields(raw: Raw) -> Record:
    if isinstance(raw, PackedSequence):
        return raw.source.kept if raw.source else {}
    return readable_fields(raw)


def first_value(records: list[Record], path: str) -> Any:
    for record in records:
        with suppress(BadRecord):
            if (value := value_at(record, path)) is not None:
                return value
    return None


def _fault_in(found: Record) -> BadRecord | None:
    for path, value in found.items():
        values = [value]
        for each in values:
            if kind := stands_for(each):
                advice = "make it a string with --prepare, or take it out of --keep"
                return BadRecord("wrong-type", f"{path!r} holds a {kind}, which is no JSON value; {advice}")
            values += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
    return None
