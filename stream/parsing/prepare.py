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
# Bounds the memory, where a function drops more records than this before it keeps one.
_MOST_PREVIEWS = 100_000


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
            if isinstance(function := _function_of(settings), FileFunction):
                raise DataError(function.failure(error), batch.file, line, batch.unit) from error
            error.add_note(f"while preparing {batch.file} {batch.unit} {line}")
            raise
    return batch.holding(results)


def first_opening(raws: Iterable[Raw], settings: Settings) -> Opening | None:
    """What the first record decides, once it is prepared."""
    return opening_of(raws if settings.prepare is None else _attempted(raws, settings), settings.given_shape)


def with_previews(settings: Settings) -> Settings:
    """With these, a record that `first_opening` has shown to the function is not shown to it again."""
    return settings if settings.prepare is None else replace(settings, prepare=_Previewed(_function_of(settings)))


def with_fresh_function(settings: Settings) -> Settings:
    """A function from a file then remembers nothing, since its copy runs the file anew. No other can be copied."""
    function = _function_of(settings)
    return replace(settings, prepare=copy.copy(function) if isinstance(function, FileFunction) else function)


class _WrongResult(Exception):
    pass


class _Previewed:
    """A function, and its results for the records that it has seen ahead of the run, until the run gets to them."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._results: dict[int, list[Raw]] = {}

    def __call__(self, record: Any) -> Any:
        return self.function(record)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Previewed, (self.function,)

    def keep(self, raw: Raw, result: Raw) -> None:
        if len(self._results) < _MOST_PREVIEWS or isinstance(result, bytes):
            self._results.setdefault(hash(raw), []).append(result)

    def take(self, raw: Raw) -> Raw | None:
        if not (self._results and (results := self._results.get(hash(raw)))):
            return None
        if len(results) == 1:
            del self._results[hash(raw)]
        return results.pop(0)


def _attempted(raws: Iterable[Raw], settings: Settings) -> Iterator[Raw]:
    for raw in raws:
        # The run meets the record again, and then knows its line.
        with suppress(Exception, SystemExit):
            result = _applied(raw, settings)
            if isinstance(settings.prepare, _Previewed):
                settings.prepare.keep(raw, result)
            yield result


def _prepared(raw: Raw, settings: Settings) -> Raw:
    previewed = settings.prepare.take(raw) if isinstance(settings.prepare, _Previewed) else None
    return _applied(raw, settings) if previewed is None else previewed


def _function_of(settings: Settings) -> Any:
    return settings.prepare.function if isinstance(settings.prepare, _Previewed) else settings.prepare


def _applied(raw: Raw, settings: Settings) -> Raw:
    if isinstance(raw, BadRecord):
        return raw
    try:
        record = decode_record(raw)[0]
    except BadRecord as bad:
        return bad.with_traceback(None)
    except RecursionError:
        return too_deep()
    prepare = _function_of(settings)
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
