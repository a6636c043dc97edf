"""Checks a conversation from the data, and puts it in the form that chat templates take."""

from collections.abc import Callable
from typing import Any

import msgspec

from stream.errors import BadRecord, excerpt
from stream.records import Chat

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

# Far below Python's own limit, so that no later step fails or succeeds according to how deep the stack is.
_DEEPEST_NESTING = 100

# A closed list: under any other name, an assistant's turns would go untrained without a word.
_ROLES = ("user", "assistant", "system", "tool", "developer", "function", "ipython", "environment")
_SHAREGPT_ROLES = {role: role for role in _ROLES} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def read_chat(turns: object, tools: object = None, system: object = None) -> Chat:
    """A Chat from decoded JSON, each turn in `messages` or ShareGPT form. The arguments are left unchanged."""
    if not isinstance(turns, list):
        raise _wrong_type("the conversation", "a list of turns", turns)
    if not turns:
        raise BadRecord("empty-conversation", "the conversation has no turns", fault=False)
    messages: list[Message] = []
    try:
        for turn in turns:
            messages.append(_read_turn(turn))
    except BadRecord as error:
        raise BadRecord(error.reason, f"turn {len(messages) + 1}: {error.detail}") from None
    if system is not None and not isinstance(system, str):
        raise _wrong_type("'system'", "a string", system)
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Chat(messages, _read_tools(tools))


def map_text(chat: Chat, change: Callable[[str], str]) -> Chat:
    """Apply `change` to contents, text parts and reasoning. Tools and calls are structure, and stay as they are."""

    def changed(key: str, value: Any) -> Any:
        if key != "content" and key not in REASONING_FIELDS:
            return value
        return change(value) if isinstance(value, str) else [part | {"text": change(part["text"])} for part in value]

    messages = [{key: changed(key, value) for key, value in message.items()} for message in chat.messages]
    return Chat(messages, chat.tools, chat.prompt_turns)


def content_text(message: Message) -> str:
    """A message's content as one string."""
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def function_of(call: Message) -> Message:
    """The part of a tool call that holds its name and arguments."""
    function: Message = call.get("function") or call
    return function


def parse_json(text: str, name: str) -> Any:
    """Decode JSON that is nested in a string. The decoder also refuses lone surrogates."""
    try:
        return _decode(text.encode())
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadRecord("invalid-json", f"{name} is not valid JSON ({error}): {excerpt(text)}") from None


def _read_turn(turn: object) -> Message:
    if not isinstance(turn, dict):
        raise _wrong_type("a turn", "an object", turn)
    if len(turn) == 2 and type(turn.get("content")) is str and type(role := turn.get("role")) is str and role in _ROLES:
        return turn
    message = {key: value for key, value in _plain(turn).items() if value is not None}
    if "role" not in message:
        message = _from_sharegpt(message)
    if message["role"] not in _ROLES:
        raise BadRecord("unknown-role", f"the role {excerpt(message['role'])} is not one of {', '.join(_ROLES)}")
    _settle_calls(message)
    reasoning = [name for name in REASONING_FIELDS if name in message]
    for name in reasoning:
        if not isinstance(message[name], str):
            raise _wrong_type(repr(name), "a string", message[name])
    if reasoning:
        # Templates read it under either of these two names.
        message = {"thinking": message[reasoning[0]], **message, "reasoning_content": message[reasoning[0]]}
    if "content" in message:
        _check_content(message["content"])
    elif not (message["role"] == "assistant" and (reasoning or "tool_calls" in message)):
        raise BadRecord("missing-field", "it has no 'content'")
    return message


def _from_sharegpt(turn: Message) -> Message:
    if "from" not in turn:
        raise BadRecord("missing-field", "it has neither 'role' nor 'from'")
    speaker = turn.pop("from")
    if not isinstance(speaker, str) or speaker not in _SHAREGPT_ROLES:
        raise BadRecord("unknown-role", f"the speaker {excerpt(speaker)} is not one of {', '.join(_SHAREGPT_ROLES)}")
    if "value" not in turn:
        raise BadRecord("missing-field", "it has no 'value'")
    value = turn.pop("value")
    if speaker != "function_call":
        return {"role": _SHAREGPT_ROLES[speaker], **turn, "content": value}
    called = parse_json(value, "the function call") if isinstance(value, str) else value
    calls = [
        {"type": "function", "function": each} for each in (called if called and type(called) is list else [called])
    ]
    return {"role": "assistant", **turn, "content": "", "tool_calls": calls}


def _settle_calls(message: Message) -> None:
    """Leave `tool_calls` either absent or a checked list with something in it, since templates test for the key."""
    if "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list):
        raise _wrong_type("'tool_calls'", "a list", calls)
    if not calls:
        message.pop("tool_calls", None)
    elif message["role"] != "assistant":
        raise BadRecord("wrong-type", f"only an assistant can call tools, and this is a {message['role']} turn")
    for call in calls:
        function = function_of(call) if isinstance(call, dict) else call
        if not isinstance(function, dict):
            raise _wrong_type("a tool call", "an object", function)
        if not isinstance(function.get("name"), str):
            raise BadRecord("missing-field", f"a tool call has no 'name': {excerpt(function)}")
        if not isinstance(function.get("arguments"), dict | str | None):
            raise _wrong_type("a tool call's 'arguments'", "an object or a string", function["arguments"])


def _check_content(content: object) -> None:
    if isinstance(content, str):
        return
    if not isinstance(content, list):
        raise _wrong_type("the content", "a string or a list of text parts", content)
    for part in content:
        if not isinstance(part, dict):
            raise _wrong_type("a content part", "an object", part)
        if part.get("type") != "text":
            raise BadRecord("non-text-content", f"a content part has the type {excerpt(part.get('type'))}, not 'text'")
        if not isinstance(part.get("text"), str):
            raise _wrong_type("a content part's 'text'", "a string", part.get("text"))


def _read_tools(tools: object) -> list[Message] | None:
    if tools is None or (isinstance(tools, str) and not tools.strip()):
        return None
    listed = parse_json(tools, "'tools'") if isinstance(tools, str) else _plain(tools)
    if listed is not None and not (isinstance(listed, list) and all(isinstance(tool, dict) for tool in listed)):
        raise _wrong_type("'tools'", "a list of objects", listed)
    return listed or None


def _plain(value: object) -> Any:
    """A copy made of JSON's types alone. A template must not reach the methods of a caller's objects."""
    try:
        return _decode(msgspec.json.encode(value))
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise BadRecord("wrong-type", f"it holds a value that a template cannot take: {error}") from None


def _decode(encoded: bytes) -> Any:
    value = msgspec.json.decode(encoded)
    if encoded.count(b"{") + encoded.count(b"[") <= _DEEPEST_NESTING:
        return value
    level = [value]
    for _ in range(_DEEPEST_NESTING + 1):
        containers = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not containers:
            return value
        level = [inner for container in containers for inner in container]
    raise ValueError(f"nested more than {_DEEPEST_NESTING} deep")


def _wrong_type(name: str, expected: str, value: object) -> BadRecord:
    return BadRecord("wrong-type", f"{name} must be {expected}, not {excerpt(value)}")
