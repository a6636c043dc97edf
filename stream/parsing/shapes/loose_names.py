"""Finds a record's turns, segments, prompt, answer or reasoning under other names than its shape's own."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from stream.parsing import spellings
from stream.parsing.fields import Record, number_as_text

_LIST_IN_A_STRING = re.compile(r"\s*\[\s*[\[{(\]]")


def turns_key(record: Record) -> str | None:
    """A `dialogue` may also be a transcript to sum up, and `turns` a count or a list of questions."""
    return next((key for key in spellings.TURNS_KEYS if _may_be_turns(record.get(key))), None)


def has_segments(record: Record) -> bool:
    return _may_be_turns(record.get(spellings.SEGMENTS_KEY))


def side_keys(record: Record, keys: Iterable[str], ignored: Collection[str] = ()) -> list[str]:
    """Those of `keys` that hold a text or turns. The ones that are not empty come first."""
    found = [key for key in keys if key in record and key not in ignored and _is_side(record[key])]
    return sorted(found, key=lambda key: record[key] in ("", [])) if len(found) > 1 else found


@lru_cache(1024)
def may_name_reasoning(key: str) -> bool:
    is_known = key in spellings.RECORD_KEYS
    return not is_known and any(word in spellings.REASONING_WORDS for word in re.split(r"[\W_]", key.lower()))


def _is_side(value: Any) -> bool:
    return isinstance(number_as_text(value), str | list)


def _may_be_turns(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_LIST_IN_A_STRING.match(value))
    return isinstance(value, list) and all(isinstance(first, dict | list) for first in value[:1])
