"""Looks at the first record of some inputs, ahead of a run."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from stream.dataset.unpacking import UnpackingSource
from stream.parsing.parser import Opening
from stream.parsing.prepare import first_opening
from stream.parsing.shapes import keys_to_read, kind_of_item
from stream.reading.objects import numbered, to_raw
from stream.reading.raw_records import Raw
from stream.settings import Settings
from stream.storage.inputs import Input
from stream.storage.local import CHUNK_BYTES

_PEEK_BYTES = 64 << 10


def frame_source(settings: Settings, loop_token: Any = None, batch_bytes: int = CHUNK_BYTES) -> UnpackingSource:
    columns, kind_of = partial(keys_to_read, settings), partial(kind_of_item, settings)
    return UnpackingSource(settings, columns, kind_of, loop_token, batch_bytes)


def _listed_records(items: Iterable[Any], settings: Settings) -> Iterator[Raw]:
    stored = numbered([to_raw(record, settings.max_record_bytes)] for record in items)
    return (record for frames in frame_source(settings).unpacker()(stored) for record in frames.records)


def peek(listed: list[Input], settings: Settings) -> Opening | None:
    """Shards that are dealt whole files all look at the first record of the first one, whoever packs it.

    None if no record decides before a stream comes, which could not be read again.
    """
    if opening := first_opening([], settings):
        return opening
    for each in listed:
        if isinstance(each.items, list | tuple):
            return first_opening(_listed_records(each.items, settings), settings)
        if each.is_stream:
            return None
        with closing(frame_source(settings, batch_bytes=_PEEK_BYTES).frames(each)) as stream:
            for frames in stream:
                if opening := first_opening(frames.records, settings):
                    return opening
    return None
