"""Tool calls in the one form that chat templates are written for."""

from contextlib import suppress
from typing import Any

from stream.errors import BadRecord, excerpt
from stream.model.records import Message
from stream.parsing.fields import first_key, wrong_type
from stream.parsing.nested_json import parse_nested, unpacked
from stream.parsing.spellings import ARGUMENT_KEYS, CALL_ID_KEYS, SWITCHES

_CALL_KEYS = {"name", "type", "index", "status", *CALL_ID_KEYS, *SWITCHES}


def read_calls(stored: Any) -> list[Message]:
    """One call or a list of them, each as `{"type": "function", "function": {"name", "arguments"}}` and any id."""
    calls = unpacked(stored, "the tool call")
    return [] if calls is None else [_call(each) for each in (calls if isinstance(calls, list) else [calls])]


def _call(stored: Any) -> Message:
    call = unpacked(stored, "the tool call")
    function = unpacked(call.get("function") or call, "the tool call") if isinstance(call, dict) else call
    if not isinstance(function, dict):
        raise wrong_type("a tool call", "an object", function)
    if not isinstance(function.get("name"), str):
        raise BadRecord("missing-field", f"a tool call has no 'name': {excerpt(function)}")
    key = first_key(function, ARGUMENT_KEYS)
    if key is None and (unread := [name for name in function if name not in _CALL_KEYS and function[name] is not None]):
        raise BadRecord("missing-field", f"a tool call has no 'arguments', but it has {excerpt(unread[0])}")
    id_key = next((key for key in CALL_ID_KEYS if call.get(key) not in (None, "")), None)
    return {
        **({"id": call[id_key]} if id_key else {}),
        "type": "function",
        "function": {"name": function["name"], "arguments": _arguments(function[key]) if key else {}},
        **{switch: call[switch] for switch in SWITCHES if call.get(switch) is not None},
    }


def _arguments(stored: Any) -> Any:
    """An object, unless it is a string of another kind, such as code. Some templates print that as it is."""
    arguments = stored
    with suppress(BadRecord):
        while isinstance(arguments, str):  # Converters encode it twice.
            arguments = parse_nested(arguments, "") if arguments.strip() else {}
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        detail = f"a call's arguments begin like an object, but are neither JSON nor Python: {excerpt(arguments)}"
        raise BadRecord("invalid-json", f"{detail}; mend them with --prepare, or pass --on-error skip")
    if isinstance(arguments, dict):
        return arguments
    if not isinstance(stored, str):
        raise wrong_type("a tool call's 'arguments'", "an object or a string", stored)
    return stored
