"""Tells a file that begins with a list of records from one whose every list is a conversation."""

import json
import re
from collections.abc import Callable
from typing import Literal

from stream.errors import DataError
from stream.storage.inputs import uncompressed_name

# A "pair" is a bare question with its answer, which may be a record or a part of a conversation.
# With more, such as an id, it is likelier to stand by itself.
ItemKind = Literal["record", "turn", "pair", "pair with more"]
KindOfItem = Callable[[object], ItemKind]
# What the records are: the items of a list, the lines of the file, or its values, which may each take several lines.
Layout = Literal["items", "lines", "values"]

# Only so much of the file has a say.
_WINDOW_BYTES = 4 << 20
# No conversation is expected to have more, and no data set to have so few.
_MOST_PAIRS = 100
_NEXT_ITEM = re.compile(r"[ \t\r\n]*[\[,][ \t\r\n]*")
_END_OF_LINE = re.compile(r"[ \t]*\][ \t]*[\r\n][ \t\r\n]*\[")
_MAY_GO_ON = re.compile(r"[ \t]*(\][ \t\r\n]*)?\Z")
_decode = json.JSONDecoder(strict=False).raw_decode


def layout_of(start: bytes, name: str, kind_of: KindOfItem, *, is_whole: bool) -> Layout | None:
    """For a file whose `start` opens a list of objects. None while more bytes could change the answer."""
    is_final = is_whole or len(start) >= _WINDOW_BYTES
    return _layout(start[:_WINDOW_BYTES].decode("latin-1"), name, kind_of, is_final) or ("items" if is_final else None)


def _layout(text: str, name: str, kind_of: KindOfItem, is_final: bool) -> Layout | None:
    opening, position, are_bare = text.index("["), 0, True
    for count in range(_MOST_PAIRS + 1):
        if not (step := _NEXT_ITEM.match(text, position)):
            break
        try:
            item, position = _decode(text, step.end())
        except (ValueError, RecursionError):
            return None
        kind, is_one_line = kind_of(item), text.find("\n", opening, position) < 0
        if kind == "turn" and not count:
            return _layout_of_turns(text, position, is_final) if is_one_line else "values"
        if kind in ("record", "turn") or not is_one_line or count == _MOST_PAIRS:
            return "items"
        are_bare &= kind == "pair"
    if not _END_OF_LINE.match(text, position):
        return None if _MAY_GO_ON.match(text, position) else "items"
    # Joined arrays look the same, so the name must not speak against what the pairs suggest.
    if uncompressed_name(name).lower().endswith(".json" if are_bare else (".jsonl", ".ndjson")):
        advice = (
            "pass --shape messages if each list is one conversation, or --shape completion if each pair is a record"
        )
        raise DataError(f"it has several lists of questions and answers; {advice}", name, 1)
    return "lines" if are_bare else "items"


def _layout_of_turns(text: str, position: int, is_final: bool) -> Layout | None:
    end = text.find("\n", position)
    if end < 0:
        return "lines" if is_final else None
    return "lines" if text[position:end].rstrip().endswith("]") else "values"
