"""Records as they are read: JSON that is not yet parsed, with its place in the input."""

from collections.abc import Generator
from typing import Literal, NamedTuple

from stream.errors import BadRecord

Raw = bytes | BadRecord


class Frames(NamedTuple):
    """Consecutive records with their line or record numbers. None at all means that the source is idle."""

    numbers: list[int]
    records: list[Raw]
    unit: Literal["line", "record"] = "line"


FrameStream = Generator[Frames, None, None]


class FlawedRecord(bytes):
    """A record that was made from lines which are not UTF-8. `flaw` says where in the file, as its JSON cannot."""

    flaw: str


def too_large(limit: int) -> BadRecord:
    return BadRecord("too-large", f"the record is larger than --max-record-bytes ({limit})")
