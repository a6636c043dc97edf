"""Plain text as records: a whole file, each line, or each paragraph. Also the lines that a spreadsheet is read from."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import Any

from stream.errors import BadRecord, DataError
from stream.reading.formats import ChooseColumns
from stream.reading.raw_records import Frames, Raw, too_large
from stream.settings import Settings, TxtRecord

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def raw_of(record: dict[str, Any], limit: int) -> Raw:
    """Bytes that are not UTF-8 stay as they were, for the parser to name if they are in a field that is used."""
    raw = _encode(record).encode(errors="surrogateescape")
    return raw if len(raw) <= limit else too_large(limit)


class Lines:
    """Whole lines of UTF-8, each ending in a line feed however the file ends them."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("surrogateescape"), True)
        # The line that has yet to end.
        self._rest = io.StringIO()

    @property
    def is_within_line(self) -> bool:
        return self._rest.tell() > 0

    def feed(self, chunk: bytes, *, final: bool = False) -> list[str]:
        lines = io.StringIO(self._decoder.decode(chunk, final)).readlines()
        rest = lines.pop() if lines and not lines[-1].endswith("\n") else ""
        if lines:
            lines[0], self._rest = self._rest.getvalue() + lines[0], io.StringIO()
        self._rest.write(rest)
        if self._rest.tell() > self._limit or max(map(len, lines), default=0) > self._limit + 1:
            raise DataError(f"a line is longer than --max-record-bytes ({self._limit})", self._name)
        if final and self.is_within_line:
            lines.append(self._rest.getvalue() + "\n")
            self._rest = io.StringIO()
        return lines


def cutter(name: str, settings: Settings, choose: ChooseColumns) -> "TextCutter":
    return TextCutter(name, settings.max_record_bytes, settings.txt_record or "file", settings.text_field or "text")


class TextCutter:
    """A record is numbered by its first line. It neither begins nor ends with a blank one, nor ends in a line feed."""

    def __init__(self, name: str, limit: int, unit: TxtRecord, field: str) -> None:
        self._name, self._limit, self._unit, self._field = name, limit, unit, field
        self._lines = Lines(name, limit)
        self._line = 0
        # The record so far: its first line's number, or 0, and its lines unless they have come to too many characters.
        self._first = self._size = 0
        self._held: list[str] = []

    def feed(self, chunk: bytes) -> Iterator[Frames]:
        yield self._frames(self._lines.feed(chunk))

    def finish(self) -> Iterator[Frames]:
        frames = self._frames(self._lines.feed(b"", final=True))
        self._end_record(frames)
        yield frames

    def catch_up(self) -> Iterator[Frames]:
        if self._unit == "file":
            advice = "give --txt-record line or paragraph, or pack finished files with --append"
            raise DataError(f"--follow cannot tell when a text file is whole; {advice}", self._name)
        return iter(())

    def at_record_boundary(self) -> bool:
        return not (self._first or self._lines.is_within_line)

    def _frames(self, lines: list[str]) -> Frames:
        frames = Frames([], [])
        for line in lines:
            self._line += 1
            is_blank = line.isspace()
            if is_blank and self._unit == "paragraph":
                self._end_record(frames)
            elif self._first or not is_blank:
                self._first, self._size = self._first or self._line, self._size + len(line)
                if self._size <= self._limit:
                    self._held.append(line)
                if self._unit == "line":
                    self._end_record(frames)
        return frames

    def _end_record(self, frames: Frames) -> None:
        if not self._first:
            return
        while self._held and self._held[-1].isspace():
            self._held.pop()
        raw = None if self._size > self._limit else raw_of({self._field: "".join(self._held)[:-1]}, self._limit)
        if not isinstance(raw, bytes):
            advice = "; --txt-record paragraph or line cuts a text file up" * (self._unit == "file")
            raw = BadRecord("too-large", too_large(self._limit).detail + advice)
        frames.numbers.append(self._first)
        frames.records.append(raw)
        self._first, self._size, self._held = 0, 0, []
