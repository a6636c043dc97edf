"""Tool calls and lists of tools, in the one form that chat templates are written for."""

from contextlib import suppress
from typing import Any

import msgspec

from stream.errors import BadRecord, excerpt
from stream.model.records import Message
from stream.parsing.spellings import ARGUMENT_KEYS, CALL_ID_KEYS, SWITCHES
from stream.parsing.values import first_key, parse_json, plain_copy, unpacked, wrong_type

# In a schema, null is a value of these alone. Anywhere else it is a gap that Arrow filled to give rows the same keys.
_NULLABLE = ("default", "const")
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
    id_key = first_key(call, CALL_ID_KEYS)
    return {
        **({"id": call[id_key]} if id_key else {}),
        "type": "function",
        "function": {"name": function["name"], "arguments": _arguments(function[key]) if key else {}},
        **{switch: call[switch] for switch in SWITCHES if call.get(switch) is not None},
    }


def _arguments(stored: Any) -> Any:
    """An object, unless it is a string that holds none. Some templates print such a string as it is."""
    arguments = stored
    with suppress(BadRecord):
        while isinstance(arguments, str):  # Converters encode it twice.
            arguments = parse_json(arguments, "") if arguments.strip() else {}
    if isinstance(arguments, dict):
        return arguments
    if not isinstance(stored, str):
        raise wrong_type("a tool call's 'arguments'", "an object or a string", stored)
    return stored


def read_tools(stored: Any, key: str = "tools") -> list[Message] | None:
    """A bare tool under `tools` stays bare, as it does in transformers. Those of other formats are wrapped."""
    listed = unpacked(stored, repr(key)) if isinstance(stored, str) else plain_copy(stored)
    if listed is None:
        return None
    tools = [unpacked(tool, "a tool") for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise wrong_type(repr(key), "a list of objects", listed)
    tools = [tool for tool in tools if tool]
    if b"null" in msgspec.json.encode(tools):  # Much quicker than going through them.
        tools = _without_gaps(tools)
    return [_tool(tool, must_wrap=key == "functions") for tool in tools] or None


def _tool(tool: Message, must_wrap: bool) -> Message:
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _function(tool["function"])}
    if must_wrap or "input_schema" in tool or (tool.get("type") == "function" and "name" in tool):
        return {"type": "function", "function": _function({key: tool[key] for key in tool if key != "type"})}
    return _function(tool)


def _function(stored: Message) -> Message:
    function = {"parameters" if key == "input_schema" else key: value for key, value in stored.items()}
    if isinstance(function.get("parameters"), str):
        with suppress(BadRecord):
            function["parameters"] = parse_json(function["parameters"], "")
    return function


def _without_gaps(value: Any, has_names: bool = False) -> Any:
    """With `has_names`, the keys of `value` are names that the data chose, and no keywords of a schema."""
    if isinstance(value, list):
        return [_without_gaps(each) for each in value]
    if not isinstance(value, dict):
        return value
    kept = () if has_names else _NULLABLE
    return {
        key: each if key in kept else _without_gaps(each, key == "properties" and not has_names)
        for key, each in value.items()
        if each is not None or key in kept
    }


def drop_stray_nulls(messages: list[Message], tools: list[Message]) -> None:
    """Remove each null argument that its tool does not declare: Arrow added it from the calls of other records."""
    functions = [tool.get("function", tool) for tool in tools]
    declared = {
        str(function.get("name")): schema.get("properties", schema)
        for function in functions
        if isinstance(function, dict)
        and isinstance(schema := function.get("parameters", {}), dict)
        and not schema.get("additionalProperties")
    }
    for called in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        names, arguments = declared.get(called["name"]), called["arguments"]
        if isinstance(names, dict) and isinstance(arguments, dict):
            called["arguments"] = {name: each for name, each in arguments.items() if each is not None or name in names}
