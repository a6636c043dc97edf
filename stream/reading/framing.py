"""Cuts the plain bytes of a file into records, once its start has shown how they are laid out."""

import codecs
import re
from collections.abc import Callable, Iterator

from stream.errors import DataError
from stream.reading.formats import BlankSpace, Cutter
from stream.reading.formats.json_lists import KindOfItem, layout_of
from stream.reading.formats.json_text import DocumentCutter, LineCutter
from stream.reading.raw_records import Frames, FrameStream

# A list of objects or of lists of them, or an object that is indented over several lines.
_DOCUMENT = re.compile(rb'\s*(\[\s*[{\]]|\[\s*\[\s*\{|\{\r?\n[ \t]+")')
# A start that more bytes may yet make one of those.
_UNDECIDED = re.compile(rb"\s*((\[\s*){1,2}|\{\r?(\n[ \t]*)?)?\Z")
_LIST_OF_OBJECTS = re.compile(rb"[ \t\r\n]*\[[ \t\r\n]*\{")
# JSON under the name of another format, and a start that may yet become that.
_FIRST_KEY = re.compile(rb'\s*(\[\s*)?\{\s*"')
_BEFORE_A_KEY = re.compile(rb"\s*(\[\s*)?(\{\s*)?")
# A first line that is no JSON record, as far as it has come.
_FIRST_LINE = re.compile(rb"[\r\n]*(?!\s*[{\[])([^\r\n]+)")
_SNIFF_BYTES = 4096
_WIDE_TEXT = {
    "UTF-32": re.compile(rb"\xff\xfe\0\0|\0\0\xfe\xff|[^\0]\0\0\0|\0\0\0[{\[]"),
    "UTF-16": re.compile(rb"\xff\xfe|\xfe\xff|[^\0]\0[^\0]\0|\0[^\0]\0[^\0]"),
}


class Framer:
    """The records of a file, whose layout is recognised from its start.

    Its name may call for an `other` than JSON. If it `may_be_json` all the same and begins like that, it is.
    Where the name says nothing, the file is the `other` only if its first line `is_header`.
    Without `kind_of`, the items of a list are always the records.
    """

    def __init__(
        self,
        name: str,
        limit: int,
        other: Cutter | None = None,
        *,
        may_be_json: bool = True,
        is_header: Callable[[bytes], bool] | None = None,
        kind_of: KindOfItem | None = None,
    ) -> None:
        self._name = name
        self._limit = limit
        self._other = other
        self._may_be_json = may_be_json
        self._is_header = is_header
        self._kind_of = kind_of
        self._cutter: Cutter | None = None
        # Until there is a cutter: the bytes so far, and how many of them have been searched for the layout of a list.
        self._start = b""
        self._searched = 0
        self._blank = BlankSpace(name)

    def frames(self, chunks: Iterator[bytes]) -> FrameStream:
        """The records that the next stretch of the file completes."""
        for chunk in chunks:
            frames = None
            for frames in self._feed(chunk) if chunk else self.catch_up(follow=False):
                yield frames
            if frames is None or not chunk:
                yield Frames([], [])  # Also a chance to stop inside an endless line.

    def all_frames(self, chunks: Iterator[bytes]) -> FrameStream:
        yield from self.frames(chunks)
        yield from self.finish()

    def catch_up(self, *, follow: bool) -> Iterator[Frames]:
        """The records that are held back only in case more bytes come."""
        if self._cutter is None and len(self._start) > self._searched:
            yield from self._begin(is_whole=False)
        if self._cutter is not None and (follow or isinstance(self._cutter, DocumentCutter)):
            yield from _filled(self._cutter.catch_up())

    def at_record_boundary(self) -> bool:
        """Whether the file could end here."""
        return self._cutter is not None and self._cutter.at_record_boundary()

    def finish(self) -> Iterator[Frames]:
        if self._cutter is None:
            yield from self._begin(is_whole=True)
        assert self._cutter
        yield from _filled(self._cutter.finish())

    def _feed(self, chunk: bytes) -> Iterator[Frames]:
        self._blank.count(len(chunk), is_blank=chunk.isspace())
        if self._cutter is not None:
            return _filled(self._cutter.feed(chunk))
        self._start += chunk
        # Searching again only once the bytes have doubled keeps the cost linear.
        return self._begin(is_whole=False) if len(self._start) >= 2 * self._searched else iter(())

    def _begin(self, *, is_whole: bool) -> Iterator[Frames]:
        start = self._start.removeprefix(codecs.BOM_UTF8)
        self._cutter = self._choose(start, is_whole) if is_whole or self._shows_layout() else None
        if self._cutter is None:
            return iter(())
        self._start = b""
        return _filled(self._cutter.feed(start))

    def _shows_layout(self) -> bool:
        head = self._start[:_SNIFF_BYTES].removeprefix(codecs.BOM_UTF8)
        is_open = _UNDECIDED.match(head) or (
            _FIRST_LINE.fullmatch(head) if self._is_header else self._other and _BEFORE_A_KEY.fullmatch(head)
        )
        return len(head) >= 4 and (len(self._start) >= _SNIFF_BYTES or not is_open)

    def _choose(self, start: bytes, is_whole: bool) -> Cutter | None:
        """None for a list of objects that has yet to show what a record of it is."""
        for encoding, pattern in _WIDE_TEXT.items():
            if pattern.match(start):
                advice = f"convert it with: iconv -f {encoding} -t UTF-8"
                if (
                    self._other and not self._is_header
                ):  # Once converted, such a .txt would be packed as prose, header and all.
                    advice += "; Excel's Unicode text is a table, so name the result .tsv, or save it as CSV UTF-8"
                raise DataError(f"the text is {encoding}; {advice}", self._name, 1)
        head = start[: _SNIFF_BYTES - len(codecs.BOM_UTF8)]
        if self._is_header:
            if (line := _FIRST_LINE.match(head)) and self._is_header(line[1]):
                return self._other
        elif self._other and not (self._may_be_json and _FIRST_KEY.match(head)):
            return self._other
        if self._kind_of and _LIST_OF_OBJECTS.match(head):
            self._searched = len(self._start)
            layout = layout_of(start, self._name, self._kind_of, is_whole=is_whole)
        elif document := _DOCUMENT.match(head):
            layout = "items" if document[1].startswith(b"[") else "values"
        else:
            layout = "lines"
        if layout is None:
            return None
        if layout == "lines":
            return LineCutter(self._limit)
        return DocumentCutter(self._name, self._limit, is_array=layout == "items")


def _filled(stream: Iterator[Frames]) -> Iterator[Frames]:
    """Empty frames would read as an idle source."""
    return (frames for frames in stream if frames.records)


def framed(chunks: Iterator[bytes], name: str, limit: int) -> FrameStream:
    """The records of JSON or JSONL."""
    return Framer(name, limit).all_frames(chunks)
