"""Takes a field from a decoded record, or says exactly why it cannot."""

from typing import Any

from stream.errors import BadRecord, excerpt

Record = dict[str, Any]

_TYPE_NAMES: dict[type, str] = {str: "a string", list: "a list"}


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
