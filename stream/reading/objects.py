"""Python objects as records. Each becomes a line of JSON, so that one parser, limit and checksum serve all sources."""

import json
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from typing import Any, TypeVar

import msgspec

from stream.errors import BadRecord, SettingsError
from stream.reading.raw_records import Frames, FrameStream, Raw, too_large
from stream.storage.data_frames import BareRow
from stream.storage.inputs import has_data_suffix
from stream.storage.local import CHUNK_BYTES
from stream.storage.paths import is_url
from stream.threads import TICK, Handoff, Job, pump_on_loop

Item = TypeVar("Item")

_SCALARS = frozenset({str, int, bool, type(None)})
_PLACEHOLDER = "python type"


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    # In a field that is not used this does no harm. In one that is, the parser shows it.
    return dict(value) if isinstance(value, Mapping) else {_PLACEHOLDER: type(value).__name__}


def stands_for(value: Any) -> str | None:
    """If it is the placeholder of a Python object that JSON cannot hold, the name of that object's type."""
    return str(value[_PLACEHOLDER]) if isinstance(value, dict) and list(value) == [_PLACEHOLDER] else None


_encode = json.JSONEncoder(default=_plain, skipkeys=True, separators=(",", ":"), ensure_ascii=False).encode


def to_raw(record: Any, limit: int) -> Raw:
    if type(record) is not dict and hasattr(record, "seq_lengths") and hasattr(record, "to_dict"):  # A Bin.
        record = record.to_dict()
    if (
        type(record) is not dict
        and not isinstance(record, Mapping | str | list | tuple | int | float | None)
        and not hasattr(record, "tolist")
    ):
        several = "several sources are a list of paths alone, or of DataFrames and Datasets that yield dicts"
        advice = "paths cannot follow records" if isinstance(record, os.PathLike) else several
        return BadRecord("wrong-type", f"a record must be a dict, not a {type(record).__name__}; {advice}")
    try:
        raw = None
        # msgspec is faster, but would pass bytes and dates off as strings.
        if type(record) is dict and _SCALARS.issuperset(map(type, record.values())):
            with suppress(ValueError, TypeError):
                raw = msgspec.json.encode(record)
        # A lone surrogate becomes its JSON escape, for the parser to name.
        raw = raw or _encode(record).encode(errors="backslashreplace")
    except (ValueError, RecursionError) as error:
        return BadRecord("bad-json", f"the record cannot be expressed as JSON: {error}")
    return raw if len(raw) <= limit else too_large(limit)


class RestoredRow(bytes):
    """A row as it was before Arrow stored it. Checkpoints hold checksums of `stored`: its main columns as read."""

    stored: bytes
    # By column, the cells that were read and that `stored` does not show.
    other_cells: dict[str, bytes]


def restored_raw(raw: Raw, stored: Raw, other_cells: dict[str, bytes] | None = None) -> Raw:
    if isinstance(raw, BadRecord):
        return raw
    restored = RestoredRow(raw)
    restored.stored = stored if isinstance(stored, bytes) else b""
    restored.other_cells = other_cells or {}
    return restored


def numbered(groups: Iterable[list[Raw]]) -> FrameStream:
    count = 0
    for records in groups:
        yield Frames(list(range(count + 1, count + len(records) + 1)), records, "record")
        count += len(records)


def weight_of(raw: Raw) -> int:
    return 64 + (len(raw) if isinstance(raw, bytes) else 0)


class NamedPath(bytes):
    """An item of an iterable that names a file."""


class _Items:
    """Converts the items of one iterable. The first decides whether they are records or paths."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._are_paths: bool | None = None

    def __call__(self, item: Any) -> Raw:
        if self._are_paths is None:
            is_name = isinstance(item, str) and (is_url(item) or os.path.isfile(item) or has_data_suffix(item))
            self._are_paths = is_name or isinstance(item, os.PathLike)
        if not self._are_paths:
            raw = to_raw(item, self._limit)
            return restored_raw(raw, to_raw(item.stored, self._limit)) if isinstance(item, BareRow) else raw
        if not isinstance(item, str | os.PathLike):
            raise SettingsError(f"the source began with a path, and then gave a {type(item).__name__}")
        return NamedPath(os.fsencode(item))


def iterable_frames(items: Any, limit: int, loop_token: Any, batch_bytes: int) -> FrameStream:
    with closing(drawn(items, _Items(limit), weight_of, loop_token, batch_bytes)) as groups:
        yield from numbered(groups)


def drawn(
    items: Iterable[Any] | AsyncIterable[Any],
    convert: Callable[[Any], Item],
    weigh: Callable[[Item], int],
    loop: Any,
    batch_bytes: int = CHUNK_BYTES,
) -> Generator[list[Item], None, None]:
    """Groups of converted items. They are drawn on the side, since only that shows whether the next is slow to come."""
    handoff = Handoff(batch_bytes, weigh)
    if isinstance(items, Iterable) and (loop is None or not isinstance(items, AsyncIterable)):
        job = Job("user", lambda: handoff.fill(convert(item) for item in items), holds_exit=False)
    elif loop is None:
        raise SettingsError("an async source needs `async for`, or a writer that is awaited")
    else:
        job = pump_on_loop(loop, lambda: _converted(items, convert), handoff)
    try:
        yield from handoff.in_groups()
    finally:
        handoff.close()
        # A user's iterator cannot be interrupted. If it is stuck, its thread ends when it returns.
        job.join(10 * TICK)


async def _converted(items: Any, convert: Callable[[Any], Item]) -> AsyncIterator[Item]:
    import anyio

    iterator = aiter(items)
    try:
        async for item in iterator:
            yield convert(item)
    finally:
        if hasattr(iterator, "aclose"):
            with anyio.CancelScope(shield=True):
                await iterator.aclose()
