"""Plain text as records: a whole file, each line, or each paragraph. Also the lines that a spreadsheet is read from."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator

import msgspec

from stream.errors import BadRecord, DataError
from stream.reading.formats import BlankSpace, ChooseColumns
from stream.reading.raw_records import FlawedRecord, Frames, Raw, too_large
from stream.settings import Settings, TxtRecord

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_NOT_UTF8 = re.compile("([\udc80-\udcff])")
_INK = re.compile(r"\S")
# The end of a line, and the blank lines after it.
_GAP = re.compile(r"\n\s*\n")


def raw_of(record: dict[str, str], limit: int, lines: Iterable[str], first: int) -> Raw:
    """It was made from the stretches of text in `lines`, which begin with line number `first`.

    Bytes that are not UTF-8 stay as they were, for the parser to name if they are in a field that is used.
    """
    try:
        raw = msgspec.json.encode(record)
    except UnicodeEncodeError:
        raw = FlawedRecord(_encode(record).encode(errors="surrogateescape"))
        raw.flaw = _first_flaw("".join(lines), first)
    return raw if len(raw) <= limit else too_large(limit)


def _first_flaw(lines: str, first: int) -> str:
    before, byte, _ = _NOT_UTF8.split(lines, maxsplit=1)
    line, offset = first + before.count("\n"), len(before.rpartition("\n")[2].encode())
    return f"byte 0x{ord(byte) & 0xFF:02X} at offset {offset} of line {line}"


class Lines:
    """Whole lines of UTF-8, each ending in a line feed however the file ends them. Without `ink`, text is blank.

    They come as one string, since a short line would take thirty times its size as a string of its own.
    """

    def __init__(self, name: str, limit: int, ink: re.Pattern[str] = _INK) -> None:
        self._name, self._limit, self._ink = name, limit, ink
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("surrogateescape"), True)
        self._blank = BlankSpace(name)
        # The line that has yet to end.
        self._rest = io.StringIO()

    @property
    def is_within_line(self) -> bool:
        return self._rest.tell() > 0

    def feed(self, chunk: bytes, *, final: bool = False) -> str:
        text = self._decoder.decode(chunk, final)
        self._blank.count(len(chunk), is_blank=not self._ink.search(text))
        end = text.rfind("\n") + 1
        lines = ""
        if end:
            lines, self._rest = self._rest.getvalue() + text[:end], io.StringIO()
        self._rest.write(text[end:])
        longest = max(map(len, lines.split("\n"))) if len(lines) > self._limit else 0
        if max(longest, self._rest.tell()) > self._limit:
            raise DataError(f"a line is longer than --max-record-bytes ({self._limit})", self._name)
        if final and self.is_within_line:
            lines, self._rest = f"{lines}{self._rest.getvalue()}\n", io.StringIO()
        return lines


def cutter(name: str, settings: Settings, choose: ChooseColumns) -> "TextCutter":
    return TextCutter(name, settings.max_record_bytes, settings.txt_record or "file", settings.text_field or "text")


class TextCutter:
    """A record is numbered by its first line. It neither begins nor ends with a blank one, nor ends in a line feed."""

    def __init__(self, name: str, limit: int, unit: TxtRecord, field: str) -> None:
        self._name, self._limit, self._unit, self._field = name, limit, unit, field
        self._lines = Lines(name, limit)
        # The number of the next line.
        self._line = 1
        # The record so far: its first line's number, or 0, and its text unless that has come to too many characters.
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

    def _frames(self, lines: str) -> Frames:
        frames = Frames([], [])
        if self._unit == "line":
            for number, line in enumerate([] if lines.isspace() else lines.split("\n"), self._line):
                if line and not line.isspace():
                    frames.numbers.append(number)
                    frames.records.append(raw_of({self._field: line}, self._limit, [line], number))
            self._line += lines.count("\n")
            return frames
        # With the end of the line before them, blank lines at the start are a gap too.
        text, start = "\n" + lines, 1
        for gap in _GAP.finditer(text):
            if self._unit == "file" and (self._first or gap.start()):
                break
            self._add(text[start : gap.start() + 1], frames)
            self._end_record(frames)
            self._line, start = self._line + gap[0].count("\n") - 1, gap.end()
        self._add(text[start:], frames)
        return frames

    def _add(self, lines: str, frames: Frames) -> None:
        """A record that is too large is reported at once, since its end may be gigabytes away."""
        if not lines:
            return
        self._first = self._first or self._line
        self._line += lines.count("\n")
        self._size += len(lines)
        if self._size <= self._limit:
            self._held.append(lines)
        elif self._size - len(lines) <= self._limit:
            self._held = []
            frames.numbers.append(self._first)
            frames.records.append(self._too_large())

    def _end_record(self, frames: Frames) -> None:
        if text := "".join(self._held):
            raw = raw_of({self._field: text[: text.index("\n", len(text.rstrip()))]}, self._limit, [text], self._first)
            frames.numbers.append(self._first)
            frames.records.append(raw if isinstance(raw, bytes) else self._too_large())
        self._first, self._size, self._held = 0, 0, []

    def _too_large(self) -> BadRecord:
        advice = "; --txt-record paragraph or --txt-record line cuts a text file up" * (self._unit == "file")
        return BadRecord("too-large", too_large(self._limit).detail + advice)
