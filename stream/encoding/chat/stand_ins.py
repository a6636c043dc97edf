"""A conversation's outline, and a stand-in with that outline whose every text is a unique label.

The stand-in's rendering shows where a template puts each text, which no search of the real rendering could.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from stream.encoding.chat.forms import function_of
from stream.errors import BadRecord
from stream.model.records import REASONING_FIELDS, Chat, Message, content_text

LABEL = re.compile(r"[zZ][qQ](\d+)[qQ][zZ]")  # A template may change its case.
_ABSENT, _STRING = -2, -1
# Shows in a rendering only if the template prints a list of parts as it would print any Python value.
_PART_KEY = "zqpartqz"
# A call's arguments, printed as a Python dict or as JSON within a JSON string.
_GARBLED_ARGUMENTS = re.compile(r"""\{'key': 'zq\d|\{\\"key\\": """)


class CallOutline(NamedTuple):
    nested: bool = True
    string_arguments: bool = False


class TurnOutline(NamedTuple):
    role: str
    parts: int = _STRING
    has_text: bool = True
    reasoning: bool | None = None  # False where the field is there but empty.
    calls: tuple[CallOutline, ...] = ()
    holds_results: bool = False


class Outline(Struct, frozen=True, gc=False):
    """A conversation without its texts. Those with equal outlines share a layout. A plain turn is just its role."""

    turns: tuple[TurnOutline | str, ...]
    wrapped_tools: bool | None = None  # None where there are no tools.


def outline_of(chat: Chat) -> Outline:
    turns = [
        message["role"] if len(message) == 2 and type(message.get("content")) is str else _turn_outline(message)
        for message in chat.messages
    ]
    return Outline(tuple(turns), all("function" in tool for tool in chat.tools) if chat.tools else None)


def plain_outline(chat: Chat) -> Outline | None:
    """The quick way, for the usual conversation: it has no tools, and each turn is a role and a string."""
    roles = []
    for message in chat.messages:
        if len(message) != 2 or type(message.get("content")) is not str:
            return None
        roles.append(message["role"])
    return None if chat.tools else Outline(tuple(roles))


def _turn_outline(message: Message) -> TurnOutline:
    content, reasoning = message.get("content"), message.get("reasoning_content", message.get("thinking"))
    calls = tuple(
        CallOutline(function_of(call) is not call, isinstance(function_of(call).get("arguments"), str))
        for call in message.get("tool_calls", ())
    )
    return TurnOutline(
        message["role"],
        _ABSENT if content is None else _STRING if isinstance(content, str) else len(content),
        # An empty turn still needs a label, or it could not be found.
        bool(content_text(message)) or not (calls or reasoning),
        None if reasoning is None else bool(reasoning),
        calls,
        bool(message.get("tool_responses")),
    )


class Label(Struct, frozen=True, gc=False):
    turn: int
    what: str
    assistant: bool
    required: bool


class StandIn:
    """`chat` has the given outline, and `labels` says by number what each of its texts stands for."""

    def __init__(self, outline: Outline, variables: dict[str, Any] | None) -> None:
        self.labels: dict[str, Label] = {}
        self._open_calls: list[str] = []
        messages = [self._message(index, turn) for index, turn in enumerate(outline.turns)]
        self.chat = Chat(messages, variables=variables)
        if outline.wrapped_tools is not None:
            description = self._label(-1, "tools", assistant=False, required=False)
            properties = {"key": {"type": "string", "description": "A key."}}
            parameters = {"type": "object", "properties": properties, "required": ["key"]}
            tool: Message = {"name": "look_up", "description": description, "parameters": parameters}
            self.chat.tools = [{"type": "function", "function": tool} if outline.wrapped_tools else tool]

    def found_in(self, text: str) -> list[Label]:
        return self.numbered(LABEL.findall(text))

    def numbered(self, numbers: Iterable[str]) -> list[Label]:
        return [*filter(None, map(self.labels.get, numbers))]

    def first_own_turn(self, text: str) -> int | None:
        """The earliest of the assistant's turns that has a label in `text`."""
        first = None
        for number in LABEL.findall(text):
            if (label := self.labels.get(number)) and label.assistant and (first is None or label.turn < first):
                first = label.turn
        return first

    def has_own(self, text: str) -> bool:
        return self.first_own_turn(text) is not None

    def has_other(self, text: str) -> bool:
        return any(not label.assistant for label in self.found_in(text))

    def missing_from(self, text: str) -> list[Label]:
        """The labels that the rendering `text` lacks. Raises if it garbles or lacks one that cannot be done without."""
        if _PART_KEY in text:
            raise BadRecord("template-error", "the chat template cannot print a list of text parts", fault=False)
        if _GARBLED_ARGUMENTS.search(text):
            raise BadRecord("template-error", "the chat template garbles the arguments of a call", fault=False)
        shown = set(LABEL.findall(text))
        missing = [label for number, label in self.labels.items() if number not in shown]
        for label in missing:
            if label.required:
                raise omitted(label.turn, label.what)
        return missing

    def _label(self, turn: int, what: str, *, assistant: bool, required: bool) -> str:
        number = str(len(self.labels))
        self.labels[number] = Label(turn, what, assistant, required)
        return f"zq{number}qz"

    def _message(self, index: int, turn: TurnOutline | str) -> Message:
        if isinstance(turn, str) and turn != "tool":
            content = self._label(index, "content", assistant=turn == "assistant", required=True)
            return {"role": turn, "content": content}
        return self._full_message(index, TurnOutline(turn) if isinstance(turn, str) else turn)

    def _full_message(self, index: int, turn: TurnOutline) -> Message:
        assistant = turn.role == "assistant"
        message: Message = {"role": turn.role}

        def text() -> str:
            # Many templates print calls in place of the content, by design.
            required = not turn.calls
            return self._label(index, "content", assistant=assistant, required=required) if turn.has_text else ""

        if turn.parts >= 0:
            count = max(turn.parts, turn.has_text)
            message["content"] = [{"type": "text", "text": text(), _PART_KEY: True} for _ in range(count)]
        elif turn.parts == _STRING or turn.has_text:
            message["content"] = text()
        if turn.reasoning is not None:
            required = not (turn.has_text or turn.calls)
            thought = self._label(index, "reasoning", assistant=assistant, required=required) if turn.reasoning else ""
            message |= dict.fromkeys(REASONING_FIELDS, thought)
        if turn.calls:
            self._open_calls.clear()
            message["tool_calls"] = [self._call(index, call) for call in turn.calls]
        if turn.holds_results:
            result = self._label(index, "tool result", assistant=False, required=False)
            message["tool_responses"] = [{"name": "look_up", "response": result}]
        if turn.role == "tool":
            message |= {"name": "look_up", "tool_call_id": self._open_calls.pop(0) if self._open_calls else "0" * 9}
        return message

    def _call(self, index: int, call: CallOutline) -> Message:
        arguments = {"key": self._label(index, "tool call", assistant=True, required=True)}
        function = {"name": "look_up", "arguments": json.dumps(arguments) if call.string_arguments else arguments}
        self._open_calls.append(f"{len(self.labels):09}")  # Some templates insist on nine characters.
        return {"id": self._open_calls[-1], **({"type": "function", "function": function} if call.nested else function)}


def omitted(turn: int, what: str) -> BadRecord:
    reason = "template-omits-tool-call" if what == "tool call" else "template-omits-turn"
    return BadRecord(reason, f"the chat template leaves out the {what} of turn {turn + 1}", fault=False)
