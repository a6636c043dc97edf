"""Applies `--prepare` to raw records."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stream.errors import BadRecord, SettingsError
from stream.model.batches import Batch
from stream.parsing.parser import Opening, decode_record, opening_of
from stream.reading.framing import Raw
from stream.reading.objects import to_raw
from stream.settings import Settings


def prepared(batch: Batch[Raw], settings: Settings) -> Batch[Raw]:
    if settings.prepare is None or not batch.records:
        return batch
    results: list[Raw] = []
    try:
        results.extend(_prepared(batch.records, settings))
    except Exception as error:
        error.add_note(f"while preparing {batch.file} {batch.unit} {batch.lines[len(results)]}")
        raise
    return batch.holding(results)


def first_opening(raws: Iterable[Raw], settings: Settings) -> Opening | None:
    """What the first record decides, once it is prepared."""
    return opening_of(raws if settings.prepare is None else _prepared(raws, settings), settings.given_shape)


def _prepared(raws: Iterable[Raw], settings: Settings) -> Iterator[Raw]:
    prepare: Any = settings.prepare
    for raw in raws:
        try:
            record = raw if isinstance(raw, BadRecord) else decode_record(raw)[0]
        except BadRecord as bad:
            record = bad.with_traceback(None)
        except RecursionError:
            record = BadRecord("too-deep", "the record is nested too deeply")
        if isinstance(record, BadRecord):
            yield record
        elif (result := prepare(record)) is None:
            yield BadRecord("prepare", "the prepare function returned None", fault=False)
        elif isinstance(result, Mapping):
            yield to_raw(result, settings.max_record_bytes)
        else:
            raise SettingsError(f"the function of --prepare must return a dict or None, not {type(result).__name__}")
