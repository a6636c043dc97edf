"""The raw records of one input, whatever it is: a file, a pipe, a URL or an iterable."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import IO, Any

from stream.errors import DataError, io_errors
from stream.reading.formats import ChooseColumns, cutter_for
from stream.reading.formats.json_lists import KindOfItem
from stream.reading.formats.json_text import LineCutter
from stream.reading.formats.spreadsheets import SheetCutter
from stream.reading.framing import Framer
from stream.reading.objects import iterable_frames, numbered
from stream.reading.raw_records import Frames, FrameStream
from stream.reading.tables import table_records
from stream.settings import Settings
from stream.storage.compression import decompressed
from stream.storage.input_formats import JSON, TEXT, InputFormat, table_format
from stream.storage.inputs import Input, format_named, uncompressed_name
from stream.storage.local import CHUNK_BYTES, IDLE, Chunks, bytes_at, cut, gathered
from stream.storage.opening import chunks_of, open_seekable
from stream.storage.paths import STDIN

# With the size of a chunk, this bounds a batch.
_MOST_RECORDS = 16_384
_SMALL_BYTES = 64 << 10


class FrameSource:
    """Opens inputs, and counts the bytes read from them as they are stored.

    An async iterable is drawn from on the loop of `loop_token`.
    """

    def __init__(
        self,
        settings: Settings,
        columns: ChooseColumns,
        kind_of: KindOfItem,
        loop_token: Any = None,
        batch_bytes: int = CHUNK_BYTES,
    ) -> None:
        self._kind_of = kind_of
        self._columns = columns
        self.settings = settings
        self.batch_bytes = batch_bytes
        self.limit = settings.max_record_bytes
        self.loop_token = loop_token
        self.bytes_read = 0

    def frames(self, each: Input) -> FrameStream:
        if whole := self._small_jsonl(each):
            yield whole
        else:
            yield from capped(self.unpacker()(self.stored_frames(each)), each.name)

    def _small_jsonl(self, each: Input) -> Frames | None:
        """The records of a small local file of ordinary JSONL, for a third of the cost. None leaves it to be streamed.

        So it is with any fault, and with anything that might be a packed row.
        """
        most = min(self.batch_bytes, self.limit)
        if not (each.inode and each.size and each.size <= min(most, _SMALL_BYTES) and format_named(each.name) is JSON):
            return None
        plain = _whole(each.name, each.size, most)
        if not plain.startswith(b'{"') or b'"seq_' in plain:
            return None
        [frames] = LineCutter(self.limit).feed(plain if plain.endswith(b"\n") else plain + b"\n")
        if len(frames.records) > _MOST_RECORDS:
            return None
        self.bytes_read += each.size
        return frames

    def unpacker(self) -> Callable[[FrameStream], FrameStream]:
        """What turns the stored records of one input into those to pack. Here they are the same."""
        return lambda stream: stream

    def table_frames(self, format: InputFormat, file: IO[bytes], name: str) -> FrameStream:
        return numbered(table_records(format, file, name, self._columns, self.limit, self.batch_bytes))

    def framer(self, name: str) -> Framer:
        """For a file that is no table. Its name decides, and failing that, the header of a spreadsheet does."""
        format = format_named(name)
        is_told = self.settings.txt_record is not None and (format is TEXT or name == STDIN)
        if is_told:
            format = TEXT
        if format is None:
            sheet = SheetCutter(name, self.settings, self._columns)
            return Framer(name, self.limit, sheet, is_header=sheet.is_header, kind_of=self._kind_of)
        other = cutter_for(format, name, self.settings, self._columns) if format.needs_suffix else None
        return Framer(name, self.limit, other, may_be_json=not is_told, kind_of=self._kind_of)

    def stored_frames(self, each: Input) -> FrameStream:
        if each.items is not None:
            yield from iterable_frames(each.items, self.limit, self.loop_token, self.batch_bytes)
            return
        # A small batch takes a smaller read still, where that is likely to be compressed.
        is_smaller = self.batch_bytes < CHUNK_BYTES and uncompressed_name(each.name) != each.name
        size = self.batch_bytes // 4 if is_smaller else self.batch_bytes
        with io_errors(each.name, "read it"), ExitStack() as stack:
            chunks = stack.enter_context(closing(chunks_of(each, size)))
            first = next(chunks, None)
            while first == IDLE and each.size is not None:
                yield Frames([], [])
                first = next(chunks, None)
            if first is not None and (table := table_format(first)) and each.size is not None:
                chunks.close()
                yield from self.table_frames(table, stack.enter_context(open_seekable(each)), each.name)
                self.bytes_read += each.size
            elif first is not None:
                plain = decompressed(self._counted([first], chunks), each.name)
                del first
                if self.batch_bytes < CHUNK_BYTES:  # One block of zstd can be several small batches.
                    plain = cut(plain, self.batch_bytes)
                stream = self.framer(each.name).all_frames(gathered(plain, self.batch_bytes))
                # The one record of a small text is whole only at its end. A pause would part it from its neighbours.
                yield from (frames for frames in islice(stream, 1) if frames.records or not each.inode)
                yield from stream

    def _counted(self, taken: list[bytes], rest: Iterator[bytes]) -> Chunks:
        while (chunk := taken.pop() if taken else next(rest, None)) is not None:
            self.bytes_read += len(chunk)
            yield chunk


def _whole(name: str, size: int, most: int) -> bytes:
    """The plain bytes of a local file. Empty if it has another size by now, a fault, or more of them than `most`."""
    try:
        stored, plain = bytes_at(name, 0, size + 1), b""
        if len(stored) != size:
            return b""
        if stored.startswith(b"{"):
            return stored
        for piece in decompressed(iter([stored]), name):
            if len(plain := plain + piece) > most:
                return b""
    except (OSError, DataError):
        return b""
    return plain


def capped(stream: FrameStream, name: str) -> FrameStream:
    """Frames of a bounded number of records. A fault in the stream gets the nearest place that there is."""
    place = ""
    try:
        with closing(stream):
            for numbers, records, unit in stream:
                for start in range(0, max(len(records), 1), _MOST_RECORDS):
                    stop = start + _MOST_RECORDS
                    yield Frames(numbers[start:stop], records[start:stop], unit)
                place = f" (read up to {unit} {numbers[-1]})" if numbers else place
    except DataError as error:
        if error.line is None and error.file == name:
            error.args = (f"{error}{place}",)
        raise
