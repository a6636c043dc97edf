"""The input formats, and how a file of each is recognised. Each is a row here and a module in `reading/formats/`."""

import re
from typing import NamedTuple


class InputFormat(NamedTuple):
    name: str
    # Its module in `reading/formats/`.
    module: str
    # In lower case. A suffix of compression may follow one.
    suffixes: tuple[str, ...]
    # The first and last bytes of a table: a file that is read by seeking, and is known by these whatever its name.
    # Any other format is cut into records as its bytes come.
    start: bytes = b""
    end: bytes = b""
    # Such files often stand beside the data and are only about it, so a folder gives one only if the user says so.
    is_doubtful: bool = False

    @property
    def needs_suffix(self) -> bool:
        """Nothing in such a file shows what it is."""
        return not self.start and self is not JSON


# A file that nothing else claims is taken for this.
JSON = InputFormat("JSON", "json_text", (".json", ".jsonl", ".ndjson", ".jsonlines"))
TEXT = InputFormat("text", "plain_text", (".txt",), is_doubtful=True)
PARQUET = InputFormat("Parquet", "parquet", (".parquet", ".pq"), b"PAR1", b"PAR1")
ARROW_STREAM = InputFormat("Arrow", "arrow", (".arrow",), b"\xff" * 4, b"\xff" * 4 + bytes(4), is_doubtful=True)

INPUT_FORMATS = (
    JSON,
    TEXT,
    InputFormat("CSV", "spreadsheets", (".csv", ".tsv"), is_doubtful=True),
    PARQUET,
    InputFormat("Arrow", "arrow", (".arrow", ".feather"), b"ARROW1", b"ARROW1", is_doubtful=True),
    ARROW_STREAM,
)
TABLE_FORMATS = tuple(each for each in INPUT_FORMATS if each.start)
# A text may begin with the letters that a table does, but only a table has such a byte among its first eight.
_BINARY = re.compile(rb"(?s).{0,7}[\0-\x08\x0e-\x1f\xff]")


def table_format(start: bytes) -> InputFormat | None:
    """The format of the file that begins so, if that is a table."""
    for table in TABLE_FORMATS:
        if start.startswith(table.start):
            return table if start == table.start or _BINARY.match(start) else None
    return None
