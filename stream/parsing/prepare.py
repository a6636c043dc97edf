"""Applies `--prepare` to raw records."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stream.errors import BadRecord, DataError, SettingsError
from stream.functions import FileFunction
from stream.model.batches import Batch
from stream.parsing.parser import Opening, decode_record, opening_of, too_deep
from stream.reading.objects import to_raw
from stream.reading.raw_records import Raw
from stream.settings import Settings

# These say nothing about the record, so skipping bad records must not hide them.
_OWN_FAULTS = (OSError, MemoryError, ImportError, NameError, SystemExit)


def prepared(batch: Batch[Raw], settings: Settings) -> Batch[Raw]:
    if settings.prepare is None or not batch.records:
        return batch
    results: list[Raw] = []
    for line, raw in zip(batch.lines, batch.records, strict=True):
        try:
            results.append(_prepared(raw, settings))
        except _WrongResult as error:
            raise SettingsError(str(error), f"{batch.file}: {batch.unit} {line}: ") from None
        except (Exception, SystemExit) as error:
            if isinstance(settings.prepare, FileFunction):
                raise DataError(settings.prepare.failure(error), batch.file, line, batch.unit) from error
            error.add_note(f"while preparing {batch.file} {batch.unit} {line}")
            raise
    return batch.holding(results)


def first_opening(raws: Iterable[Raw], settings: Settings) -> Opening | None:
    """What the first record decides, once it is prepared."""
    return opening_of(raws if settings.prepare is None else _attempted(raws, settings), settings.given_shape)


class _WrongResult(Exception):
    pass


def _attempted(raws: Iterable[Raw], settings: Settings) -> Iterator[Raw]:
    # A copy runs the file anew, so a function that drops repeats will not take the first record for one.
    if isinstance(settings.prepare, FileFunction):
        settings = replace(settings, prepare=copy.copy(settings.prepare))
    for raw in raws:
        # The run meets the record again, and then knows its line.
        with suppress(Exception, SystemExit):
            yield _prepared(raw, settings)


def _prepared(raw: Raw, settings: Settings) -> Raw:
    if isinstance(raw, BadRecord):
        return raw
    try:
        record = decode_record(raw)[0]
    except BadRecord as bad:
        return bad.with_traceback(None)
    except RecursionError:
        return too_deep()
    prepare: Any = settings.prepare
    try:
        result = prepare(record)
    except Exception as error:
        if not isinstance(prepare, FileFunction) or isinstance(error, _OWN_FAULTS):
            raise
        # An edited file could not resume the run, so there must be another way past the record.
        return BadRecord("prepare-error", prepare.failure(error))
    if result is None:
        return BadRecord("prepare", "the prepare function returned None", fault=False)
    if not isinstance(result, Mapping):
        raise _WrongResult(f"the function of --prepare must return a dict or None, not {type(result).__name__}")
    return to_raw(result, settings.max_record_bytes)
