"""Estimates how many bytes of records some inputs hold, from a sample of each kind of file."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from operator import length_hint
from pathlib import PurePath
from typing import Any

from stream.errors import io_errors
from stream.reading.formats import open_table
from stream.reading.frame_source import FrameSource
from stream.reading.objects import to_raw
from stream.storage.compression import Decompressor
from stream.storage.data_frames import Rows
from stream.storage.input_formats import InputFormat, table_format
from stream.storage.inputs import Input
from stream.storage.opening import chunks_of, open_seekable

_SAMPLE_BYTES = 1 << 20
_SAMPLE_RECORDS = 1000


def is_measurable(each: Input) -> bool:
    """Its size is known before it is read, and it can be read again."""
    is_table = isinstance(each.items, Rows) and each.items.count is not None
    return each.size is not None or isinstance(each.items, list | tuple) or is_table


def record_bytes(inputs: list[Input], limit: int, expansion: Callable[[Input], float]) -> int | None:
    """Of a shard's inputs, its own share. None if one of them cannot be measured."""
    kinds, total = defaultdict(list), 0.0
    for each in inputs:
        if not is_measurable(each):
            return None
        if each.items is None:
            kinds[PurePath(each.name).suffix].append(each)
        else:
            total += _bytes_in_memory(each.items, limit) * len(each.residues) / each.stride
    for files in kinds.values():
        stored = sum((each.size or 0) * len(each.residues) / each.stride for each in files)
        total += stored and stored * expansion(max(files, key=lambda each: each.size or 0))
    return round(total)


def _bytes_in_memory(items: Any, limit: int) -> float:
    if isinstance(items, Rows):
        count, sample = items.count or 0, list(islice(items, _SAMPLE_RECORDS))
    else:
        count, sample = len(items), items[:: len(items) // _SAMPLE_RECORDS + 1]
    return count * sum(length_hint(to_raw(record, limit)) for record in sample) / max(len(sample), 1)


def expansion_of(each: Input, source: FrameSource) -> float:
    """The bytes of records that each stored byte of a file gives."""
    decompressor, stored, plain = Decompressor(each.name), 0, 0
    with io_errors(each.name, "read it"), closing(chunks_of(each, _SAMPLE_BYTES)) as chunks:
        for chunk in filter(None, chunks):
            if not stored and (table := table_format(chunk)):
                return _table_bytes(table, each, source) / (each.size or 1)
            stored, plain = stored + len(chunk), plain + sum(map(len, decompressor.feed(chunk)))
            if stored >= _SAMPLE_BYTES:
                break
    return plain / stored if plain else 1


def _table_bytes(format: InputFormat, each: Input, source: FrameSource) -> float:
    with open_seekable(each) as file:
        with closing(source.table_frames(format, file, each.name)) as stream:
            sample = [record for frames in islice(stream, 1) for record in frames.records]
        rows = open_table(format, file, _SAMPLE_BYTES).rows
    return rows * sum(map(length_hint, sample)) / max(len(sample), 1)
