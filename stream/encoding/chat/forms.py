"""The ways to spell one conversation for a template. Most templates understand only some of them."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from stream.encoding.chat.outline import Outline, TurnOutline, function_of, role_of
from stream.errors import BadRecord, excerpt
from stream.model.records import Chat, Message, content_text

Result = TypeVar("Result")

_TOOL_ROLES = ("environment", "ipython", "function")
# If all forms fail, the last of these that any showed says the most.
_SIGNS_OF_AN_UNKNOWN_FORM = (
    "template-error",
    "template-omits-turn",
    "template-omits-tools",
    "template-omits-tool-call",
)


class Form(NamedTuple):
    """How to spell tools, their results, calls and contents. The defaults leave a conversation as it is."""

    tool_role: str | None = None
    flat_calls: bool = False
    bare_tools: bool = False
    developer_as_system: bool = False
    arguments: Literal["object", "string"] | None = None
    content: Literal["string", "parts"] | None = None

    def apply(self, chat: Chat) -> Chat:
        if not any(self):
            return chat
        tools = [function_of(tool) for tool in chat.tools] if self.bare_tools and chat.tools else chat.tools
        return replace(chat, messages=[self._message(message) for message in chat.messages], tools=tools)

    def _message(self, given: Message) -> Message:
        message = dict(given)
        if self.tool_role and given["role"] == "tool":
            message["role"] = self.tool_role
        elif self.developer_as_system and given["role"] == "developer":
            message["role"] = "system"
        if self.content == "string":
            message["content"] = content_text(given)
        elif self.content == "parts" and not isinstance(given.get("content"), list):
            message["content"] = [{"type": "text", "text": content_text(given)}]
        if (self.arguments or self.flat_calls) and "tool_calls" in given:
            message["tool_calls"] = [self._call(call) for call in given["tool_calls"]]
        return message

    def _call(self, call: Message) -> Message:
        function = function_of(call)
        arguments = function.get("arguments") or {}
        if self.arguments == "string" and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif self.arguments == "object" and isinstance(arguments, str):
            try:
                arguments = dict(**json.loads(arguments))
            except (ValueError, TypeError, RecursionError):
                detail = f"the chat template needs a call's arguments as a JSON object, not {excerpt(arguments)}"
                raise BadRecord("template-error", detail) from None
        identity = {"id": call["id"]} if "id" in call else {}
        function = function | {"arguments": arguments}
        return identity | (function if self.flat_calls else {"type": "function", "function": function})


def in_first_form(outline: Outline, template_words: Set[str], attempt: Callable[[Form], Result]) -> Result:
    """What `attempt` gives for the first form that the template understands."""
    failures = []
    for form in _forms_of(outline, template_words):
        try:
            return attempt(form)
        except BadRecord as error:
            if error.reason not in _SIGNS_OF_AN_UNKNOWN_FORM:
                raise
            failures.append(error)
    raise max(failures, key=lambda error: _SIGNS_OF_AN_UNKNOWN_FORM.index(error.reason))


def _forms_of(outline: Outline, template_words: Set[str]) -> Iterator[Form]:
    """The forms that could differ for a conversation, starting with its own."""
    turns = set(outline.turns)
    roles = set(map(role_of, turns))
    has_calls = any(isinstance(turn, TurnOutline) and turn.calls for turn in turns)
    choices: list[Sequence[Any]] = [
        # Only a role that the template names: many would print any other, which their model has never seen.
        [None, *(role for role in _TOOL_ROLES if "tool" in roles and role in template_words)],
        (False, True) if has_calls else (False,),
        (False, True) if outline.has_tools else (False,),
        (False, True) if "developer" in roles else (False,),
        (None, "object", "string") if has_calls else (None,),
        (None, "string", "parts"),
    ]
    return itertools.starmap(Form, itertools.product(*choices))


def with_system_in_question(chat: Chat) -> Chat:
    """For a template that takes no system turn, whose model is told such things at the start of the first question."""
    system, *turns = chat.messages
    if not turns or turns[0]["role"] != "user":
        return chat
    turns[0] = turns[0] | {"content": "\n\n".join(filter(None, map(content_text, (system, turns[0]))))}
    return replace(chat, messages=turns, prompt_turns=max(chat.prompt_turns - 1, 0))
