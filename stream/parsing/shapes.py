"""The shapes of record: how each is recognised, and how its fields are taken from a decoded object."""

from array import array
from collections.abc import Callable
from typing import Any

import msgspec

from stream.chat.messages import read_chat
from stream.errors import BadRecord, excerpt
from stream.records import IGNORED_LABEL, Chat, Completion, Tokens
from stream.settings import LARGEST_ID, Settings, Shape

Parsed = str | Completion | Chat | Tokens

# The keys that give a shape away. The more specific comes first, since such sets often carry a `text` as well.
_SIGNS: dict[Shape, tuple[str, ...]] = {
    "input_ids": ("input_ids",),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "completion": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "text": ("text",),
}
_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "attention_mask")
_OPTIONAL_KEYS = ("labels", *_MASKS, "tools", "system", "input", "history")
_TYPE_NAMES: dict[type, str] = {str: "a string", list: "a list"}


def wanted_keys(settings: Settings) -> set[str]:
    """Every top-level key that parsing may look at."""
    paths = [settings.text_field, settings.prompt_field, settings.completion_field, settings.messages_field]
    flagged = {key for path in paths if path for key in (path, path.partition(".")[0])}
    return flagged | {key for keys in _SIGNS.values() for key in keys} | set(_OPTIONAL_KEYS)


def _keys(record: dict[str, Any]) -> str:
    return ", ".join(excerpt(key, 30) for key in list(record)[:20]) + (", ..." if len(record) > 20 else "") or "none"


def detect_shape(record: dict[str, Any]) -> Shape:
    for shape, keys in _SIGNS.items():
        if all(record.get(key) is not None for key in keys):
            return shape
    if null := [key for keys in _SIGNS.values() for key in keys if record.get(key, "") is None]:
        raise BadRecord("null-field", f"field {null[0]!r} is null; keys found: {_keys(record)}")
    raise BadRecord(
        "missing-field",
        f"no known field such as 'text' or 'messages'; keys found: {_keys(record)}; "
        "name yours with --text-field, --prompt-field and --completion-field, or --messages-field",
    )


def _field(record: dict[str, Any], path: str, *kinds: type, flag: str = "") -> Any:
    value: Any = record
    for key in [path] if path in record else path.split("."):
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            found = _keys(value if isinstance(value, dict) else record)
            raise BadRecord("missing-field", f"no field {path!r}; keys found: {found}" + (flag and f"; see {flag}"))
    if value is None:
        raise BadRecord("null-field", f"field {path!r} is null; keys found: {_keys(record)}")
    if not isinstance(value, kinds):
        expected = " or ".join(_TYPE_NAMES[kind] for kind in kinds)
        raise BadRecord(
            "wrong-type", f"field {path!r} is {excerpt(value)}, not {expected}; keys found: {_keys(record)}"
        )
    return value


def _optional(record: dict[str, Any], key: str, kind: type) -> Any:
    return None if record.get(key) is None else _field(record, key, kind)


def _text(record: dict[str, Any], settings: Settings) -> Parsed:
    text: str = _field(record, settings.text_field or "text", str, flag="--text-field")
    return text


def _completion(record: dict[str, Any], settings: Settings) -> Parsed:
    prompt = _field(record, settings.prompt_field or "prompt", str, list, flag="--prompt-field")
    completion = _field(record, settings.completion_field or "completion", type(prompt), flag="--completion-field")
    if isinstance(prompt, str):
        return Completion(prompt, completion)
    chat = read_chat(prompt + completion, record.get("tools"))
    chat.prompt_turns = len(read_chat(prompt).messages) if prompt else 0
    return chat


def _alpaca(record: dict[str, Any], settings: Settings) -> Parsed:
    if record.get("history"):
        raise BadRecord("wrong-type", "an Alpaca record with a 'history' is a conversation; convert it to 'messages'")
    parts = [_optional(record, "system", str), _field(record, "instruction", str), _optional(record, "input", str)]
    return Completion("".join(f"{part}\n\n" for part in parts if part), _field(record, "output", str))


def _chat(key: str) -> Callable[[dict[str, Any], Settings], Parsed]:
    def read(record: dict[str, Any], settings: Settings) -> Parsed:
        turns = _field(record, settings.messages_field or key, list, flag="--messages-field")
        return read_chat(turns, record.get("tools"), record.get("system"))

    return read


def _input_ids(record: dict[str, Any], settings: Settings) -> Parsed:
    import numpy as np

    def integers(key: str, values: list[Any], reason: str) -> Any:
        try:
            return np.frombuffer(array("i", msgspec.convert(values, list[int])), np.int32)
        except (msgspec.ValidationError, OverflowError):
            wrong = next(value for value in values if type(value) is not int or abs(value) > LARGEST_ID)
            raise BadRecord(reason, f"{key} holds {excerpt(wrong)}, not an integer of 32 bits") from None

    def per_token(key: str) -> Any:
        values = _optional(record, key, list)
        if values is not None and len(values) != len(ids):
            raise BadRecord("bad-mask", f"{key} has {len(values)} entries for {len(ids)} input_ids")
        return values

    ids = integers("input_ids", _field(record, "input_ids", list), "bad-ids")
    if len(ids) and ids.min() < 0:
        raise BadRecord("bad-ids", f"input_ids holds {ids.min()}, which is negative")
    masks = []
    real: Any = slice(None)
    if (labels := per_token("labels")) is not None:
        labels = integers("labels", labels, "bad-mask")
        masks.append(labels == ids)
        if not (masks[0] | (labels == IGNORED_LABEL)).all():
            raise BadRecord("bad-mask", "labels must be unshifted: each is its token's id or -100")
    for key in _MASKS:
        if (values := per_token(key)) is not None:
            if values.count(0) + values.count(1) != len(values):
                raise BadRecord("bad-mask", f"{key} must hold only 0 and 1")
            if key == "attention_mask":  # What it hides is padding, which packing does away with.
                real = np.array(values, bool)
            else:
                masks.append(np.array(values, bool))
    return Tokens(ids[real].tobytes(), np.logical_and.reduce(masks)[real].tobytes() if masks else None)


READERS: dict[Shape, Callable[[dict[str, Any], Settings], Parsed]] = {
    "text": _text,
    "input_ids": _input_ids,
    "completion": _completion,
    "alpaca": _alpaca,
    "messages": _chat("messages"),
    "sharegpt": _chat("conversations"),
}
