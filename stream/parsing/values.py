"""JSON values from a record: decoding those that are nested in strings, and naming those of the wrong type."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from stream.errors import BadRecord, excerpt

# Far below Python's own limit, so that no later step fails or succeeds according to how deep the stack is.
_DEEPEST_NESTING = 100
_PRINTED_TURNS = re.compile(r"\[\{'(role|from|content|value)': .*\}\]\Z", re.DOTALL)
PRINTED_TURNS_ADVICE = "save the data as JSONL or Parquet, since its turns are as Python prints them, which is not JSON"


def first_key(holder: dict[str, Any], keys: Iterable[str]) -> str | None:
    """The first of `keys` under which `holder` has a value."""
    for key in keys:
        if holder.get(key) is not None:
            return key
    return None


def parse_json(text: str, name: str) -> Any:
    """Decode JSON that is nested in a string. The decoder also refuses lone surrogates."""
    try:
        return _decode(text.encode())
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadRecord("invalid-json", f"{name} is not valid JSON ({error}): {excerpt(text)}") from None


def unpacked(value: Any, name: str) -> Any:
    """A list or object, whether it was stored as one or as a JSON string. A blank string is None."""
    if not isinstance(value, str):
        return value
    return parse_json(value, name) if value.strip() else None


def is_printed_turns(value: Any) -> bool:
    """As pandas and datasets write a conversation into a CSV."""
    return isinstance(value, str) and bool(_PRINTED_TURNS.match(value))


def plain_copy(value: object) -> Any:
    """A copy made of JSON's types alone. A template must not reach the methods of a caller's objects."""
    try:
        return _decode(msgspec.json.encode(value))
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise BadRecord("wrong-type", f"it holds a value that a template cannot take: {error}") from None


def wrong_type(name: str, expected: str, value: object) -> BadRecord:
    return BadRecord("wrong-type", f"{name} must be {expected}, not {excerpt(value)}")


def unless_ignored(key: str) -> str:
    return f"if {key!r} means something else here, pass --ignore-fields {key}"


def _decode(encoded: bytes) -> Any:
    value = msgspec.json.decode(encoded)
    if len(encoded) <= 2 * _DEEPEST_NESTING or encoded.count(b"{") + encoded.count(b"[") <= _DEEPEST_NESTING:
        return value
    level = [value]
    for _ in range(_DEEPEST_NESTING + 1):
        containers = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not containers:
            return value
        level = [inner for container in containers for inner in container]
    raise ValueError(f"nested more than {_DEEPEST_NESTING} deep")
