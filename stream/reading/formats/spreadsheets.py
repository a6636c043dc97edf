"""CSV and TSV as records, as spreadsheets save them. The header decides the delimiter."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from stream.errors import BadRecord, DataError, excerpt
from stream.reading.formats import ChooseColumns
from stream.reading.formats.plain_text import Lines, raw_of
from stream.reading.raw_records import Frames, Raw, too_large
from stream.settings import Settings

_DELIMITERS = "\t;,"
# All that an empty row is made of, whatever the delimiter.
_NO_INK = f' "\n{_DELIMITERS}'
_INK = re.compile(rf"[^\s{_NO_INK}]")
# For a table of one column. A spreadsheet quotes only its own delimiter, and there nothing shows which that is.
_NO_DELIMITER = "\ud800"
# The header is looked for among so many first lines.
_HEAD_LINES = 30
# A line above the header is a title only if it has no more cells than this, as "Exported,2026-01-01" has.
_TITLE_CELLS = 2
# A number or a sentence, which seldom names a column.
_LIKE_DATA = re.compile(r"[-\d.,:/]+\Z|\S+\s+\S+\s+\S")
_EXCEL_HINT = re.compile(r'"?sep=."?[,;\t]*\n', re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    """`start` lines come before it."""

    start: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip().casefold() for cell in self.cells]

    @property
    def is_spaced(self) -> bool:
        """Someone typed a space after each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=True)

    def are_empty_rows(self, lines: str) -> bool:
        """It may miss some, but is far quicker than reading each."""
        blank, edge = rf"[\s{self.delimiter}]*", rf"{self.delimiter}\n"
        return re.fullmatch(rf'{blank}(?:(?<![^{edge}])" *"[{edge}]{blank})*', lines) is not None

    def stay_in_quotes(self, lines: str) -> bool:
        """Whether a row that has reached these lines within a quoted cell goes on after them."""
        if '"' not in lines:
            return True
        try:
            next(self.reader(chain('"', io.StringIO(lines))))
        except csv.Error as error:
            return _is_unfinished(error)
        return False


def cutter(name: str, settings: Settings, choose: ChooseColumns) -> "SheetCutter":
    return SheetCutter(name, settings, choose)


class SheetCutter:
    """A record is numbered by its first line. Its keys are in lower case, or as a flag spells them.

    A column that is kept stands under both spellings, since keeping `Label` must not hide a `label` from the parser.
    """

    def __init__(self, name: str, settings: Settings, choose: ChooseColumns) -> None:
        self._name, self._limit, self._choose = name, settings.max_record_bytes, choose
        self._asked = [*settings.field_paths, *(settings.keep or ())]
        self._known = {key.casefold() for key in choose([])[0].union(self._asked)}
        self._spellings = {key.casefold(): key for key in (*(settings.ignore_fields or ()), *settings.field_paths)}
        self._lines = Lines(name, self._limit, _INK)
        # The lines that are not yet rows, and the number of the first: those in which the header is to be looked for,
        # or below it the stretches of a row whose quoted cell is still open.
        self._head = ""
        self._open: list[str] = []
        self._first = 1
        self._header: _Header | None = None
        self._keys: list[str] = []
        # The header's cells, with any empty ones at its end.
        self._width = 0
        self._names: set[str] = set()
        # Each key of a record, with the place of its cell and whether it stays when that is empty.
        self._columns: list[tuple[str, int, bool]] = []

    def is_header(self, line: bytes) -> bool:
        """Whether an input whose name says nothing, and that begins with this line, is a table."""
        text = line.decode(errors="replace").strip()
        rows = ([_name_of(cell) for cell in next(csv.reader([text], delimiter=each), [])] for each in _DELIMITERS)
        is_known = any(self._known.union(self._choose(names)[0] if len(names) > 1 else ()) & {*names} for names in rows)
        # JSONL that was cut within a line begins with prose, which may have such a word between commas.
        return (is_known and not text.endswith("}")) or bool(_EXCEL_HINT.fullmatch(f"{text}\n"))

    def feed(self, chunk: bytes) -> Iterator[Frames]:
        return self._take(self._lines.feed(chunk), final=False)

    def catch_up(self) -> Iterator[Frames]:
        """A lone line may be a title, with the header yet to come."""
        return self._begin(final=False) if _has_ink(self._head.partition("\n")[2]) else iter(())

    def finish(self) -> Iterator[Frames]:
        return self._take(self._lines.feed(b"", final=True), final=True)

    def at_record_boundary(self) -> bool:
        return not (self._head or self._open or self._lines.is_within_line)

    def _take(self, lines: str, *, final: bool) -> Iterator[Frames]:
        if self._header:
            return self._frames(self._header, lines, final=final)
        if not self._head:
            start = lines.rfind("\n", 0, len(lines) - len(lines.lstrip(_NO_INK))) + 1
            self._first, lines = self._first + lines.count("\n", 0, start), lines[start:]
        self._head += lines
        is_due = self._head if final else lines and self._head.count("\n") >= _HEAD_LINES
        return self._begin(final=final) if is_due else iter(())

    def _begin(self, *, final: bool) -> Iterator[Frames]:
        csv.field_size_limit(max(csv.field_size_limit(), self._limit))
        text, self._head = self._head, ""
        head = [f"{line}\n" for line in text.split("\n", _HEAD_LINES)[:-1]]
        self._header = header = self._find_header(head)
        above = head[: header.start]
        titles = {number: line[:-1] for number, line in enumerate(above, self._first) if _has_ink(line)}
        dropped = (BadRecord("title", f"{excerpt(line)} is above the header", fault=False) for line in titles.values())
        yield Frames(list(titles), list(dropped))
        self._first += header.start
        yield from self._frames(header, text[sum(map(len, above)) :], final=final)

    def _frames(self, header: _Header, lines: str, *, final: bool) -> Iterator[Frames]:
        frames, cause = Frames([], []), None
        if self._open and header.stay_in_quotes(lines):
            self._open += filter(None, [lines])
        elif not self._open and header.are_empty_rows(lines):
            self._first += lines.count("\n")
        else:
            cause = self._read_rows(header, self._open + io.StringIO(lines).readlines(), frames)
        if not cause and final and self._open:
            cause = "a quoted cell is never closed, so the file is truncated or has a stray quote"
        if not cause and sum(map(len, self._open)) > self._limit:
            cause = f"{too_large(self._limit).detail}, or has a stray quote"
        yield frames
        if cause:
            raise DataError(f"{cause}; a table cannot be read past this", self._name, self._first)

    def _read_rows(self, header: _Header, lines: list[str], frames: Frames) -> str | None:
        """Adds the whole rows to `frames`, and keeps an unfinished one. Gives the cause if a row cannot be read."""
        reader, taken, self._open = header.reader(lines), 0, []
        try:
            for cells in reader:
                raw, count = self._record(cells, lines[taken : reader.line_num]), 1
                if reader.line_num > taken + 1:
                    count = (row := "".join(lines[taken : reader.line_num])).count("\n")
                    if header.delimiter == "\t" and _are_rows(row, len(header.cells)):
                        raw = _joined_rows(count)
                if raw is not None:
                    frames.numbers.append(self._first)
                    frames.records.append(raw)
                self._first, taken = self._first + count, reader.line_num
        except csv.Error as error:
            if not _is_unfinished(error):
                return 'a quoted cell goes on after its closing quote, or is too large; write a quote within it as ""'
            self._open = ["".join(lines[taken:])]
        return None

    def _find_header(self, head: list[str]) -> _Header:
        """The first row with a known column, if only titles are above it. Otherwise the first row."""
        found = [each for delimiter in _DELIMITERS for each in _possible_headers(head, delimiter)]
        known = [each for each in found if not self._known.isdisjoint(each.names)]
        # Looser names, such as `query`, also head the cells of a title, so they count only where no other does.
        known = known or [each for each in found if not self._choose(each.names)[0].isdisjoint(each.names)]
        header = min(known or found, key=lambda each: (each.start, -_filled(each.cells), -len(each.cells)))
        if doubt := self._doubt_of(header, head, is_known=bool(known)):
            raise DataError(f"{excerpt(head[header.start].strip())} {doubt}", self._name, self._first + header.start)
        return header if len(header.cells) > 1 else _Header(header.start, _NO_DELIMITER, header.cells)

    def _doubt_of(self, header: _Header, head: list[str], *, is_known: bool) -> str | None:
        """Why the header may be a title, with the real one below it, or a record of a table that has none."""
        below = list(filter(_has_ink, head[header.start + 1 :])) or [""]
        unknown = "is no header of a known column"
        if not is_known and _filled(header.cells) == 1 and _as_rows(below[0]):
            return f"{unknown}; if it is a title, remove it, or name the column below it with --text-field or its kin"
        is_read = is_known or any(keys.intersection(header.names) for keys in self._choose(header.names))
        if not is_read and (any(map(self._may_be_header, below)) or any(map(_LIKE_DATA.match, header.names))):
            advice = "if it is a title, remove it; if it is a record, put a header above it"
            return f"{unknown}; {advice}; or else name one of its columns with --text-field or its kin"
        if len(header.cells) == 1 and self._may_be_header(below[0]):
            return "may be a title or the header; remove it if it is a title, or else put the next line in quotes"
        return None

    def _may_be_header(self, line: str) -> bool:
        return any(_name_of(cell) in self._known for cells in _as_rows(line) for cell in cells)

    def _record(self, cells: list[str], lines: list[str]) -> Raw | None:
        if not _filled(cells):
            return None
        if not self._keys:
            self._take_header(cells)
            return None
        keys = self._keys
        if _name_of(cells[0]) in self._names and sorted(self._keys_of(cells)) == sorted(keys):
            if self._keys_of(cells) != keys:  # Either guess could swap the columns of all later rows.
                advice = "if another table begins here, give it a file of its own; if it is a record, remove it"
                raise DataError(f"the row has the header's names in another order; {advice}", self._name, self._first)
            self._take_header(cells)
            return BadRecord("title", "the header comes again", fault=False)
        # Even an empty cell too many may have been pushed out by a delimiter in an earlier one.
        if not len(keys) <= len(cells) <= self._width or _filled(cells[len(keys) :]):
            advice = "a cell that holds a delimiter or a line break must stand in quotes"
            return BadRecord("bad-row", f"it has {len(cells)} cells, and the header {len(keys)}; {advice}")
        record = {key: cells[at] for key, at, stays in self._columns if stays or cells[at]}
        return raw_of(record, self._limit, lines, self._first)

    def _keys_of(self, cells: list[str]) -> list[str]:
        names = list(map(_name_of, cells))
        while names and not names[-1]:
            names.pop()
        return [self._spellings.get(name, name) for name in names]

    def _take_header(self, cells: list[str]) -> None:
        self._keys = keys = self._keys_of(cells)
        self._width = len(cells)
        names = [key.casefold() for key in keys]
        main, side = self._choose(keys)
        if twice := sorted(key for key in main | side if key and names.count(key.casefold()) > 1):
            raise DataError(f"two columns are named {twice[0].casefold()!r}; rename one", self._name, self._first)
        places = {key: place for place, key in enumerate(keys) if key}
        places |= {key: names.index(key.casefold()) for key in self._asked if key.casefold() in names}
        # An empty cell is how a table leaves a field out, but an empty text is still a text.
        self._columns = [(key, place, key in main) for key, place in places.items()]
        self._names = set(names)


def _name_of(cell: str) -> str:
    return cell.lstrip("\ufeff").strip().casefold()


def _as_rows(line: str) -> list[list[str]]:
    """Its cells, for each delimiter that gives it several."""
    return [cells for each in _DELIMITERS if _filled(cells := next(csv.reader([line], delimiter=each), [])) > 1]


def _is_unfinished(error: csv.Error) -> bool:
    return "end of data" in str(error)


def _are_rows(lines: str, width: int) -> bool:
    """Many programs quote nothing in a TSV, and there two texts with a quote each would take in the rows between.

    Lines that begin with a tab are more likely indented code.
    """
    return all(line.count("\t") == width - 1 and line[0] != "\t" for line in io.StringIO(lines) if not line.isspace())


def _joined_rows(count: int) -> BadRecord:
    cause = f"a quote joins {count} lines that each have the cells of a whole row"
    return BadRecord("bad-row", f'{cause}; a cell that begins with a quote must stand in quotes, with its own as ""')


def _possible_headers(head: list[str], delimiter: str) -> Iterator[_Header]:
    """The first row, and each later one that has more cells than the titles above it, or as they do just one."""
    start = skipped = 1 if _EXCEL_HINT.fullmatch(head[0]) and any(map(_has_ink, head[1:])) else 0
    reader, widest = csv.reader(islice(head, skipped, None), delimiter=delimiter), 0
    with suppress(csv.Error):  # The rows are read again, and then this is reported.
        for cells in reader:
            if not widest or _filled(cells) > widest or _filled(cells) == widest == 1:
                yield from [_Header(start, delimiter, cells)] if cells else []
            if (widest := max(widest, _filled(cells))) > _TITLE_CELLS:
                return
            start = skipped + reader.line_num


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())


def _has_ink(line: str) -> bool:
    return bool(line.strip(_NO_INK))
