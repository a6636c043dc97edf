"""Lists of tools in the one form that chat templates are written for, and what they say of the calls' arguments."""

from contextlib import suppress
from typing import Any

import msgspec

from stream.errors import BadRecord
from stream.model.records import Message
from stream.parsing.fields import naming, unused, wrong_type
from stream.parsing.ignored_fields import either_of
from stream.parsing.nested_json import parse_nested, plain_copy, unpacked
from stream.parsing.spellings import INTEGER_TYPES

# In a schema, null is a value of these alone. Anywhere else it is a gap that Arrow filled to give rows the same keys.
_NULLABLE = ("default", "const")


def gathered_tools(found: list[tuple[str, Any]]) -> list[Message] | None:
    """One list of all that is `found`, each under its key. A tool that an earlier list has is not repeated."""
    if len(found) == 1:
        with naming(found[0][0]):
            return _read_tools(found[0][1]) or None
    tools: list[Message] = []
    earlier: dict[str, tuple[str, Message]] = {}
    for key, stored in found:
        with naming(key):
            listed = _read_tools(stored)
        for tool in listed:
            if (name := _name_of(tool)) not in earlier:
                tools.append(tool)
            elif earlier[name][1] != tool:
                raise unused(either_of(earlier[name][0], key), f"defines the tool {name!r} in a second way")
        earlier = {_name_of(tool): (key, tool) for tool in listed} | earlier
    return tools or None


def _name_of(tool: Message) -> str:
    function = tool.get("function")
    return str(function.get("name") if isinstance(function, dict) else tool)


def _read_tools(stored: Any) -> list[Message]:
    listed = unpacked(stored, "the list") if isinstance(stored, str) else plain_copy(stored)
    if listed is None:
        return []
    tools = [unpacked(tool, "a tool") for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise wrong_type("the tools", "a list of objects", listed)
    tools = [tool for tool in tools if tool]
    if b"null" in msgspec.json.encode(tools):  # Much quicker than going through them.
        tools = _without_gaps(tools)
    return list(map(_wrapped, tools))


def _wrapped(tool: Message) -> Message:
    """As an OpenAI-style server hands a tool to the template. A tool of another type, such as a search, stays so."""
    if isinstance(tool.get("function"), dict):
        return ({} if "type" in tool else {"type": "function"}) | tool | {"function": _function(tool["function"])}
    if "input_schema" in tool or "parameters" in tool or tool.get("type", "function") == "function":
        return {"type": "function", "function": _function({key: tool[key] for key in tool if key != "type"})}
    return tool


def _function(stored: Message) -> Message:
    function = {"parameters" if key == "input_schema" else key: value for key, value in stored.items()}
    if isinstance(function.get("parameters"), str):
        with suppress(BadRecord):
            function["parameters"] = parse_nested(function["parameters"], "")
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


def restore_arguments(messages: list[Message], tools: list[Message]) -> None:
    """To give all calls one type, Arrow adds the arguments of others as nulls, and makes 2 into 2.0. Undo both."""
    if not (calls := [call["function"] for message in messages for call in message.get("tool_calls", ())]):
        return
    schemas = {
        _name_of(tool): schema
        for tool in tools
        if isinstance(function := tool.get("function"), dict)
        and isinstance(schema := function.get("parameters", {}), dict)
    }
    for called in calls:
        schema, arguments = schemas.get(called["name"]), called["arguments"]
        if schema is None or not isinstance(arguments, dict):
            continue
        if isinstance(declared := schema.get("properties", schema), dict):
            called["arguments"] = {
                name: _with_integers(value, declared.get(name))
                for name, value in arguments.items()
                if value is not None or name in declared or schema.get("additionalProperties")
            }


def _with_integers(value: Any, schema: Any) -> Any:
    if type(value) is str or not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_with_integers(each, schema.get("items")) for each in value]
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        return {name: _with_integers(each, properties.get(name)) for name, each in value.items()}
    if isinstance(value, float) and value.is_integer():
        choices = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else [schema]
        stated = [each.get("type") for each in choices if isinstance(each, dict)]
        types = [name for each in stated for name in (each if isinstance(each, list) else [each])]
        if "number" not in types and any(name in types for name in INTEGER_TYPES):
            return int(value)
    return value
