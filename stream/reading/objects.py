"""Python objects as records. Each becomes a line of JSON, so that one parser, limit and checksum serve all sources."""

import json
import threading
from collections.abc import AsyncIterable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from stream.errors import BadRecord, DataError, SettingsError
from stream.reading.chunks import CHUNK_BYTES
from stream.reading.framing import Frames, FrameStream, Raw, too_large
from stream.threads import TICK, Channel, start_thread, until

_SCALARS = frozenset({str, int, bool, type(None)})


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    # In a field that is not used this does no harm. In one that is, the parser shows it.
    return dict(value) if isinstance(value, Mapping) else {"python type": type(value).__name__}


_encode = json.JSONEncoder(default=_plain, skipkeys=True, separators=(",", ":"), ensure_ascii=False).encode


def to_raw(record: Any, limit: int) -> Raw:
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


def numbered(groups: Iterable[list[Raw]]) -> FrameStream:
    count = 0
    for records in groups:
        yield Frames(list(range(count + 1, count + len(records) + 1)), records, "record")
        count += len(records)


def _weight(raw: Raw) -> int:
    return 64 + (len(raw) if isinstance(raw, bytes) else 0)


def iterable_frames(items: Iterable[Any] | AsyncIterable[Any], limit: int, loop_token: Any) -> FrameStream:
    """Draw from `items` on the side, since only that shows whether the next one is slow in coming."""
    channel: Channel[Raw] = Channel(CHUNK_BYTES)
    if not isinstance(items, AsyncIterable) or (loop_token is None and isinstance(items, Iterable)):
        thread = start_thread("source", lambda: channel.fill(_raws(items, limit), _weight), channel.close)
    elif loop_token is None:
        raise SettingsError("an async source needs `async for`")
    else:
        thread = _start_async(items, limit, channel, loop_token)
    try:
        yield from numbered(channel.takes(CHUNK_BYTES))
    finally:
        channel.close()
        # A user's iterator cannot be interrupted. If it is stuck, its thread ends when it returns.
        thread.join(10 * TICK)


def _raws(items: Any, limit: int) -> Iterable[Raw]:
    return (to_raw(item, limit) for item in items)


def _start_async(items: AsyncIterable[Any], limit: int, channel: Channel[Raw], loop_token: Any) -> threading.Thread:
    """Run the source as a task of its own on the caller's loop, outside every scope of the caller's."""
    import anyio
    import anyio.from_thread

    cancelled = DataError("the source was cancelled, or its event loop has ended")

    async def draw(group: Any) -> None:
        iterator = aiter(items)
        try:
            try:
                count = 0
                async for item in iterator:
                    raw = to_raw(item, limit)
                    count += 1
                    # A source that never awaits must not hog the loop.
                    if count % 256 == 0 or not channel.has_room():
                        await until(channel.has_room)
                    channel.put(raw, _weight(raw))
            finally:
                if hasattr(iterator, "aclose"):
                    with anyio.CancelScope(shield=True):
                        await iterator.aclose()
        except Exception as error:
            channel.finish(error)
        except BaseException:
            channel.finish(cancelled)
            raise
        else:
            channel.finish()
        finally:
            group.cancel_scope.cancel()

    async def draw_until_closed() -> None:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(draw, group)
                await until(lambda: channel.closed)
                group.cancel_scope.cancel()
        except anyio.get_cancelled_exc_class():
            # Only the end of the loop cancels this task, and asyncio would log that as an unhandled error.
            channel.finish(cancelled)

    def run() -> None:
        try:
            anyio.from_thread.run(draw_until_closed, token=loop_token)
        except BaseException:
            channel.finish(cancelled)

    return start_thread("source", run, channel.close)
