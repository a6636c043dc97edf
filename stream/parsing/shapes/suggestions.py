"""What to try for a record of no known shape, worked out from its own keys and values."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stream.errors import BadRecord
from stream.parsing import spellings
from stream.parsing.chat.turn_reader import pair_keys
from stream.parsing.fields import Record, first_key
from stream.parsing.nested_json import unpacked

_PROMPTS = (*spellings.QUESTION_KEYS, "source", "src")
_ANSWERS = (*spellings.ANSWER_KEYS, "tgt")
_DEEPEST = 3
_TO_ROWS = ". as $table | first(.[]) | keys_unsorted[] as $row | $table | map_values(.[$row])"
_TO_NAMED_CELLS = '.columns as $names | .data[] | [$names, .] | transpose | map({"\\(.[0])": .[1]}) | add'
_GENERAL = "name yours with --text-field, --prompt-field and --completion-field, or --messages-field"


def suggestion_for(record: Record) -> str:
    fields = dict(_fields(record, "", _DEEPEST))
    if turns := next((path for path, value in fields.items() if _is_conversation(value)), None):
        return f"try --messages-field {turns!r}"
    if _is_turn(record):
        key = first_key(record, spellings.CONVERSATION_ID_KEYS)
        if key is None:
            return "if the records are the turns of one conversation, pipe the file through: jq -cs ."
        return f"if the records are turns, pipe the file through: jq -cs 'flatten | group_by(.{key})[]'"
    if advice := advice_for_a_table(record):
        return advice
    texts = {path: value for path, value in fields.items() if isinstance(value, str)}
    if query := _unwrapping(record, max(map(len, texts.values()), default=0)):
        return f"if it is a list of records, pipe the file through: jq -c {shlex.quote(query)}"
    by_name = {path.rpartition(".")[2].lower(): path for path in reversed(texts)}
    prompt, answer = (
        next((by_name[name] for name in names if name in by_name), None) for names in (_PROMPTS, _ANSWERS)
    )
    if prompt and answer:
        return f"try --prompt-field {prompt!r} --completion-field {answer!r}"
    # Where there is other prose, or a list, one field alone is seldom all that is meant.
    prose = [path for path, text in texts.items() if " " in text.strip()]
    lists = ("".join(map(str, each)) for each in fields.values() if isinstance(each, list))
    has_more = first_key(record, spellings.QUESTION_KEYS + spellings.ANSWER_KEYS) or any(" " in each for each in lists)
    candidates = [by_name["text"]] if "text" in by_name else prose or list(texts)
    if len(candidates) == 1 and not has_more:
        return f"try --text-field {candidates[0]!r}"
    return _GENERAL


def advice_for_a_table(record: Record) -> str | None:
    """For a whole table in one object. pandas' `orient="split"` sets its names apart from its rows."""
    is_split = all(isinstance(record.get(key), list) for key in ("columns", "data"))
    query = _TO_NAMED_CELLS if is_split else _TO_ROWS if _is_by_column(record) else None
    return query and f"if it is a whole table, pipe the file through: jq -c {shlex.quote(query)}"


def _fields(record: Record, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each value that a dotted path can name."""
    for key, value in record.items():
        if len(key) <= 60 and not (prefix and "." in key):
            yield prefix + key, value
            if isinstance(value, dict) and depth and "." not in key:
                yield from _fields(value, f"{prefix}{key}.", depth - 1)


def _is_conversation(value: Any) -> bool:
    if isinstance(value, str) and value.startswith("["):  # As a table's cell holds one.
        with suppress(BadRecord):
            value = unpacked(value, "")
    first = value[0] if isinstance(value, list) and value else None
    # Other pairs in a list may as well be records that a file keeps under one key.
    return _is_turn(first) or pair_keys(first) in (("human", "assistant"), ("user", "assistant"))


def _is_turn(item: Any) -> bool:
    keys = spellings.ROLE_KEYS, spellings.CONTENT_KEYS
    return isinstance(item, dict) and all(first_key(item, each) for each in keys)


def _is_by_column(record: Record) -> bool:
    """As pandas' `to_json` and datasets' `to_dict` give a table: each column by row number, or as a list."""
    first, *others = list(record.values()) or [None]
    if isinstance(first, dict):
        is_numbered = bool(first) and all(map(str.isdecimal, first))
        return is_numbered and all(isinstance(each, dict) and each.keys() == first.keys() for each in others)
    lists = [each for each in record.values() if isinstance(each, list) and each]
    are_alike = len(lists) == len(record) > 1 and len(set(map(len, lists))) == 1
    return are_alike and any(isinstance(each[0], str) for each in lists)


def _unwrapping(record: Record, longest_text: int) -> str | None:
    """A query of `jq` for the records within, where those outweigh any text beside them."""
    values = list(record.values())
    if len(values) > 1 and all(isinstance(each, dict) and each.keys() == values[0].keys() for each in values):
        return ".[]"
    sizes = {key: len(str(value)) for key, value in record.items() if isinstance(value, list)}
    sizes = {key: size for key, size in sizes.items() if size > longest_text and key not in spellings.MEDIA_KEYS}
    key = "train" if isinstance(record.get("train"), list) else max(sizes, key=sizes.__getitem__, default=None)
    if key is None or len(key) > 60 or not (items := record[key]):
        return None
    path = f".{key}[]" if re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII) else f".[{json.dumps(key)}][]"
    # Beside any other field, strings are more likely tags, files or choices than the texts.
    are_texts = isinstance(items[0], str) and len(record) == 1 and key not in spellings.TURNS_KEYS
    return path if isinstance(items[0], dict) else f"{{text: {path}}}" if are_texts else None
