"""The ways to spell one conversation. Most templates understand only some of them."""

import itertools
import json
from typing import Literal, NamedTuple

from stream.chat.messages import Message, content_text, function_of, parse_json
from stream.errors import BadRecord
from stream.records import Chat


class Form(NamedTuple):
    """How to spell contents and call arguments, and whether to wrap bare tools. None leaves them as they are."""

    wrap_tools: bool = False
    arguments: Literal["object", "string"] | None = None
    content: Literal["string", "parts"] | None = None

    def apply(self, chat: Chat) -> Chat:
        if not any(self):
            return chat
        tools = [_wrapped(tool) for tool in chat.tools] if self.wrap_tools and chat.tools else chat.tools
        return Chat([self._message(message) for message in chat.messages], tools, chat.prompt_turns)

    def _message(self, given: Message) -> Message:
        message = dict(given)
        if self.content == "string":
            message["content"] = content_text(given)
        elif self.content == "parts" and not isinstance(given.get("content"), list):
            message["content"] = [{"type": "text", "text": content_text(given)}]
        if self.arguments and "tool_calls" in given:
            message["tool_calls"] = [self._call(call) for call in given["tool_calls"]]
        return message

    def _call(self, call: Message) -> Message:
        function = function_of(call)
        arguments = function.get("arguments") or {}
        if self.arguments == "string" and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif self.arguments == "object" and isinstance(arguments, str):
            try:
                arguments = parse_json(arguments, "a tool call's 'arguments'")
            except BadRecord as error:
                # Another template would take the string as it is, so this is no fault of the record.
                raise BadRecord("template-error", error.detail, fault=False) from None
        outer = {"type": "function"} if function is call else {"type": "function", **call}
        return {
            **outer,
            **({"id": call["id"]} if "id" in call else {}),
            "function": function | {"arguments": arguments},
        }


def _wrapped(tool: Message) -> Message:
    return tool if "function" in tool else {"type": "function", "function": tool}


# The record's own spelling comes first.
FORMS = [
    Form(*choice) for choice in itertools.product((False, True), (None, "object", "string"), (None, "string", "parts"))
]
