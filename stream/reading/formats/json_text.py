"""JSON as records: the lines of JSONL, or the values of a document."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from stream.errors import DataError
from stream.reading.raw_records import Frames, too_large

_SPACE = re.compile(r"[ \t\r\n]*")
# (what is expected, the character met) -> what is expected next. Arrays may follow one another, as `cat` joins them.
_ARRAY_STEPS = {("[", "["): "first", ("first", "]"): "[", (",", "]"): "[", (",", ","): "value"}


class LineCutter:
    """JSONL. Only a line feed ends a line, so no character that is legal inside a string does."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = 1
        self._held = bytearray()
        self._discarding = False

    def feed(self, chunk: bytes) -> Iterator[Frames]:
        if self._discarding:
            _, newline, chunk = chunk.partition(b"\n")
            self._discarding = not newline
            self._line += len(newline)
        if chunk.isspace() and not self._held and len(chunk) <= self._limit:
            self._line += chunk.count(b"\n")
            chunk = chunk.rpartition(b"\n")[2]
        lines = io.BytesIO(chunk).readlines()
        unfinished = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        if lines:
            if self._held:
                lines[0] = b"".join((self._held, lines[0]))
                self._held = bytearray()
            yield self._frames(lines, may_be_large=len(lines[0]) + len(chunk) > self._limit)
        self._held += unfinished
        if len(self._held) > self._limit + 1:  # One more byte may be the CR of a CRLF.
            self._held, self._discarding = bytearray(), True
            yield Frames([self._line], [too_large(self._limit)])

    def _frames(self, lines: list[bytes], may_be_large: bool) -> Frames:
        first = self._line
        self._line += len(lines)
        if not (may_be_large and max(map(len, lines)) > self._limit) and not any(map(bytes.isspace, lines)):
            return Frames(list(range(first, self._line)), lines)  # type: ignore[arg-type]
        frames = Frames([], [])
        for number, line in enumerate(lines, first):
            oversize = len(line) - 1 - line.endswith(b"\r\n") > self._limit
            if oversize or not line.isspace():
                frames.numbers.append(number)
                frames.records.append(too_large(self._limit) if oversize else line)
        return frames

    def finish(self) -> Iterator[Frames]:
        if self._held:
            yield from self.feed(b"\n")

    def catch_up(self) -> Iterator[Frames]:
        """A followed file may never get its last newline, so a line that is a whole JSON value is taken now."""
        if self._held[-2:].rstrip().endswith((b"}", b"]")):
            with suppress(ValueError, RecursionError):
                json.loads(self._held.decode("latin-1"))
                yield from self.finish()
                self._line -= 1  # Its newline may yet come.

    def at_record_boundary(self) -> bool:
        return not self._held or self._held.isspace()


class DocumentCutter:
    """A JSON array, or indented objects one after another. The `json` module finds where each value ends.

    Bytes are viewed as Latin-1, which keeps offsets and leaves bad UTF-8 for the parser to blame on one record.
    """

    def __init__(self, name: str, limit: int, is_array: bool) -> None:
        self._name = name
        self._limit = limit
        self._is_array = is_array
        self._expected = "[" if is_array else "value"
        # Only the end of a value is wanted, so as little as possible is built of it.
        self._scan = json.JSONDecoder(strict=False, parse_int=len, parse_float=len, object_pairs_hook=len).raw_decode
        self._held = bytearray()
        self._line = 1
        self._count = 0
        self._tried = 0

    def feed(self, chunk: bytes) -> Iterator[Frames]:
        self._held += chunk
        # Rescanning a large record only once it has doubled keeps the cost linear.
        if len(self._held) >= min(2 * self._tried, self._limit + 1):
            yield from self.catch_up()

    def catch_up(self) -> Iterator[Frames]:
        return self._cut(final=False) if len(self._held) > self._tried else iter(())

    def at_record_boundary(self) -> bool:
        return not self._held and self._expected == ("[" if self._is_array else "value")

    def finish(self) -> Iterator[Frames]:
        return self._cut(final=True)

    def _cut(self, final: bool) -> Iterator[Frames]:
        text = self._held.decode("latin-1")
        frames = Frames([], [], "record")
        position, cause = 0, ""
        while not cause and (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            char = text[position]
            if self._is_array and (after := _ARRAY_STEPS.get((self._expected, char))):
                self._expected, position = after, position + 1
            elif self._expected in (",", "["):
                cause = "bad JSON: expected ',' or ']'" if self._expected == "," else "junk follows the array"
            elif char == "]":
                cause = "bad JSON: a comma with no record after it" if self._is_array else "bad JSON: a stray ']'"
            else:
                end, cause = self._value_end(text, position, final)
                if cause or end == position:
                    position = end
                    break
                self._count += 1
                frames.numbers.append(self._count)
                frames.records.append(text[position:end].encode("latin-1"))
                self._expected, position = "," if self._is_array else "value", end
        self._line += text.count("\n", 0, position)
        del self._held[:position]
        self._tried = len(self._held)
        if frames.records:
            yield frames
        if not cause and final and self._is_array and self._expected != "[":
            cause = "the array is never closed, so the file is truncated"
        if cause:
            raise DataError(f"{cause}; a JSON document cannot be read past this", self._name, self._line)

    def _value_end(self, text: str, start: int, final: bool) -> tuple[int, str]:
        """Where the value ends, or `start` if more data is needed; or else where it is at fault, and why."""
        cause = ""
        try:
            end = reached = self._scan(text, start)[1]
            if not final and end > len(text) - 3 and text[start] not in '{["':  # A number may go on.
                end = start
        except RecursionError:
            return start, "the record is nested too deeply"
        except json.JSONDecodeError as error:
            # A cut inside a literal or an escape is reported a few characters before the end.
            cut_off = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            end, reached = start, len(text) if cut_off else error.pos
            if final or not cut_off:
                end, cause = error.pos, f"bad JSON{' or a truncated file' if cut_off else ''}: {error.msg}"
        return (
            (start, f"{too_large(self._limit).detail}; raise that, or use JSONL")
            if reached - start > self._limit
            else (end, cause)
        )
