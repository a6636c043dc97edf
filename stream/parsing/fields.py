"""Takes a field from a decoded record or turn, or says exactly why it cannot."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from stream.errors import BadRecord, excerpt, unless_ignored
from stream.parsing import spellings

Record = dict[str, Any]

_TYPE_NAMES: dict[type, str] = {str: "a string", list: "a list"}
_MEDIA_KEYS = frozenset(spellings.MEDIA_KEYS)


def keys_found(record: Record) -> str:
    listed = ", ".join(excerpt(key, 30) for key in list(record)[:20]) + (", ..." if len(record) > 20 else "")
    return f"keys found: {listed or 'none'}"


def value_at(record: Record, path: str, flag: str = "") -> Any:
    """The value at a name or dotted path. `flag` is the option that names another."""
    value: Any = record
    for key in [path] if path in record else path.split("."):
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            found = keys_found(value if isinstance(value, dict) else record)
            raise BadRecord("missing-field", f"no field {path!r}; {found}" + (flag and f"; see {flag}"))
    return value


def required(record: Record, path: str, *kinds: type, flag: str = "") -> Any:
    if (value := value_at(record, path, flag)) is None:
        raise BadRecord("null-field", f"field {path!r} is null; {keys_found(record)}")
    if not isinstance(value, kinds):
        expected = " or ".join(_TYPE_NAMES[kind] for kind in kinds)
        raise BadRecord("wrong-type", f"field {path!r} is {excerpt(value)}, not {expected}; {keys_found(record)}")
    return value


def optional(record: Record, key: str, kind: type) -> Any:
    return None if record.get(key) is None else required(record, key, kind)


def first_key(holder: dict[str, Any], keys: Iterable[str]) -> str | None:
    """The first of `keys` under which `holder` has a value."""
    for key in keys:
        if holder.get(key) is not None:
            return key
    return None


def number_as_text(value: Any) -> Any:
    """Spreadsheets and pandas store an answer such as 9 as a number. NaN, unequal to itself, is a gap and no number."""
    return str(value) if type(value) in (int, float) and value == value else value


def is_within(value: Any, texts: Iterable[Any]) -> bool:
    """Data sets often keep the raw fields from which they made a text, and then nothing is lost with those."""
    if isinstance(value, dict | list):
        texts = list(texts)
        return all(is_within(each, texts) for each in (value.values() if isinstance(value, dict) else value))
    wanted = "" if value is None else str(value).strip()
    return not wanted or any(wanted in str(text) for text in texts)


def refuse_media(holder: dict[str, Any]) -> None:
    if _MEDIA_KEYS.isdisjoint(holder):
        return
    for key in spellings.MEDIA_KEYS:
        if holder.get(key) and holder[key] != "[]":
            detail = f"{key!r} holds {excerpt(holder[key])}, and only text can be packed; {unless_ignored(key)}"
            raise BadRecord("non-text-content", detail)


def wrong_type(name: str, expected: str, value: object) -> BadRecord:
    return BadRecord("wrong-type", f"{name} must be {expected}, not {excerpt(value)}")


def unused(key: str, cause: str, reason: str = "unused-field") -> BadRecord:
    return BadRecord(reason, f"{key!r} {cause}; to leave it out, pass --ignore-fields {key}")


@contextmanager
def naming(key: str) -> Iterator[None]:
    """A fault in what is read meanwhile lies in the field `key`."""
    try:
        yield
    except BadRecord as error:
        raise BadRecord(error.reason, f"in {key!r}, {error.detail}; {unless_ignored(key)}", fault=error.fault) from None
