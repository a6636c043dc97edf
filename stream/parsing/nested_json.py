"""Decodes the JSON that a record nests in its strings, and bounds the depth of what a template may get."""

from contextlib import suppress
from typing import Any

import msgspec

from stream.errors import BadRecord, excerpt
from stream.parsing.python_literals import as_json

# Far below Python's own limit, so that no later step fails or succeeds according to how deep the stack is.
_DEEPEST_NESTING = 100


def parse_nested(text: str, name: str) -> Any:
    """Decode JSON, or else a Python literal, that is nested in a string. The decoder also refuses lone surrogates."""
    try:
        return _decode(text.encode())
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        if text.lstrip().startswith(("[", "{")):
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                return _decode(as_json(text).encode())
        raise BadRecord("invalid-json", f"{name} is not valid JSON ({error}): {excerpt(text)}") from None


def unpacked(value: Any, name: str) -> Any:
    """A list or object, whether it was stored as one or in a string. A blank string is None."""
    if not isinstance(value, str):
        return value
    return parse_nested(value, name) if value.strip() else None


def plain_copy(value: object) -> Any:
    """A copy made of JSON's types alone, and not nested too deeply for a template."""
    try:
        return _decode(msgspec.json.encode(value))
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise BadRecord("wrong-type", f"it holds a value that a template cannot take: {error}") from None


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
