"""A source that cannot be replayed, and goes on from a cursor: a function that gives (cursor, record) pairs."""

import ast
import inspect
import zlib
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from operator import length_hint
from typing import Any

from msgspec.structs import replace

from stream.errors import DataError, ResumeError, SettingsError, excerpt
from stream.model.batches import Batch
from stream.model.positions import BatchPosition, InputPosition
from stream.reading.frame_source import FrameSource
from stream.reading.objects import drawn, to_raw, weight_of
from stream.reading.raw_records import Raw, too_large
from stream.reading.tracking import Batches
from stream.storage.inputs import QUEUE


def cursor_of(position: InputPosition) -> Any:
    """Cursors are stored as Python literals: JSON would turn Kafka's partition numbers into strings, unnoticed."""
    return None if position.cursor is None else ast.literal_eval(position.cursor)


def queue_batches(
    index: int, position: InputPosition, function: Callable[[Any], Any], source: FrameSource, *, sealed: bool
) -> Batches:
    """The records after `position`. A `sealed` queue had ended, and may have none."""
    _require_one_argument(function)
    start, pairs = position, function(cursor_of(position))
    if not isinstance(pairs, Iterable | AsyncIterable):
        if inspect.iscoroutine(pairs):
            pairs.close()
        raise SettingsError(f"a source function must yield (cursor, record) pairs, not return a {type(pairs).__name__}")
    convert = partial(_message, limit=source.limit)
    with closing(drawn(pairs, convert, lambda message: weight_of(message[1]), source.loop_token)) as groups:
        for group in groups:
            if not group:
                yield Batch("")
                continue
            cursors, records = [cursor for cursor, _ in group], [record for _, record in group]
            _require_advancing(start, position, cursors)
            if sealed:
                raise ResumeError("the folder is finished, and the source has more; --append adds it")
            if position.first_crc is None:
                position = replace(position, first_crc=zlib.crc32(cursors[0].encode()))
            lines = list(range(position.line + 1, position.line + len(records) + 1))
            before = partial(_before, position, cursors)
            position = before(lines[-1] + 1)
            weight, progress = sum(map(length_hint, records)), BatchPosition(index, position, before)
            yield Batch(QUEUE, lines, records, unit="record", weight=weight, progress=progress)
    yield Batch(QUEUE, progress=BatchPosition(index, replace(position, done=True)))


def _require_one_argument(function: Callable[[Any], Any]) -> None:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        advice = "if it yields plain records, call it and pass the result"
        raise SettingsError(f"a source function must take the cursor as its one argument; {advice}") from None
    except ValueError:  # Some built-in functions have no signature.
        pass


def _message(pair: Any, limit: int) -> tuple[str, Raw]:
    """The cursor is spelled out at once, since a consumer may change one dict of offsets in place."""
    if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] is None:
        raise SettingsError(f"a source function must yield (cursor, record) pairs, not {excerpt(pair)}")
    cursor, record = pair
    if not isinstance(record, bytes | str):
        return repr(cursor), to_raw(record, limit)
    raw = record if isinstance(record, bytes) else record.encode(errors="surrogatepass")
    return repr(cursor), raw if len(raw) <= limit else too_large(limit)


def _require_advancing(start: InputPosition, position: InputPosition, cursors: list[str]) -> None:
    """A commit may fall between any two records, and the source must then go on with the second.

    The run began at `start`. Only whole numbers have a known order, so other cursors are caught when they come again.
    """
    advice = "the source must go on after the cursor that it is given"
    if position.line == start.line and zlib.crc32(cursors[0].encode()) == start.first_crc:
        raise DataError(f"the source began again with {cursors[0]}; {advice}", QUEUE)
    earlier = position.cursor or ""
    for line, cursor in enumerate(cursors, position.line + 1):
        if cursor in (earlier, start.cursor):
            cause = f"the cursor {cursor} came twice; each record needs its own"
        elif cursor.isdecimal() and earlier.isdecimal() and int(cursor) < int(earlier):
            cause = f"the cursor {cursor} came after {earlier}; whole numbers must rise"
        else:
            earlier = cursor
            continue
        raise DataError(f"{cause}, and {advice}", QUEUE, line, "record")


def _before(start: InputPosition, cursors: list[str], line: int) -> InputPosition:
    if line <= start.line + 1:
        return start
    position = replace(start, line=line - 1, cursor=cursors[line - start.line - 2])
    with suppress(ValueError, SyntaxError):
        cursor_of(position)
        return position
    kinds = "numbers, strings, bytes, and plain tuples, lists or dicts of those"
    raise SettingsError(f"the cursor {excerpt(position.cursor)} cannot be stored; use {kinds}")
