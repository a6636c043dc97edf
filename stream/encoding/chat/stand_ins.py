"""A conversation of a given outline whose every text is a unique label.

The stand-in's rendering shows where a template puts each text, which no search of the real rendering could.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from stream.encoding.chat.outline import STRING, CallOutline, Outline, Turn, TurnOutline
from stream.errors import BadRecord
from stream.model.records import REASONING_FIELDS, Chat, Message

LABEL = re.compile(r"[zZ][qQ](\d+)[qQ][zZ]")  # A template may change its case.
# Shows in a rendering only if the template prints a list of parts as it would print any Python value.
_PART_KEY = "zqpartqz"
# A call's arguments, printed as a Python dict or as JSON within a JSON string.
_GARBLED_ARGUMENTS = re.compile(r"""\{'key': 'zq\d|\{\\"key\\": """)

What = Literal["content", "reasoning", "tool call", "text beside the call", "tools"]


class Label(Struct, frozen=True, gc=False):
    """The turn is -1 for the list of tools."""

    turn: int
    role: str
    what: What


class StandIn:
    """`chat` has the given outline, and `labels` says by number what each of its texts stands for.

    In one that is `padded`, the answers' texts have whitespace around them.
    """

    def __init__(self, outline: Outline, variables: dict[str, Any] | None, *, padded: bool = False) -> None:
        self.labels: dict[str, Label] = {}
        self._padding = "\n \n" * padded
        self._open_calls: list[str] = []
        tools = [self._tool()] if outline.has_tools else None
        messages = [self._message(index, turn) for index, turn in enumerate(outline.turns)]
        self.chat = Chat(messages, tools, variables=variables)

    def found_in(self, text: str) -> Iterator[tuple[Label, int, int]]:
        """Each label of a rendering, with its start and end."""
        for match in LABEL.finditer(text):
            if label := self.labels.get(match[1]):
                yield label, match.start(), match.end()

    def has_own(self, text: str) -> bool:
        return any(label.role == "assistant" for label, _, _ in self.found_in(text))

    def has_other(self, text: str) -> bool:
        return any(label.role != "assistant" for label, _, _ in self.found_in(text))

    def missing_from(self, text: str) -> list[Label]:
        """The labels that the rendering `text` lacks. Raises if it garbles one."""
        if _PART_KEY in text:
            raise BadRecord("template-error", "the chat template cannot print a list of text parts")
        if _GARBLED_ARGUMENTS.search(text):
            raise BadRecord("template-error", "the chat template garbles the arguments of a call")
        shown = set(LABEL.findall(text))
        return [label for number, label in self.labels.items() if number not in shown]

    def _label(self, turn: int, role: str, what: What) -> str:
        number = str(len(self.labels))
        self.labels[number] = Label(turn, role, what)
        padding = self._padding if role == "assistant" and what != "tool call" else ""
        return f"{padding}zq{number}qz{padding}"

    def _tool(self) -> Message:
        properties = {"key": {"type": "string", "description": "A key."}}
        parameters = {"type": "object", "properties": properties, "required": ["key"]}
        tool = {"name": "look_up", "description": self._label(-1, "", "tools"), "parameters": parameters}
        return {"type": "function", "function": tool}

    def _message(self, index: int, turn: Turn) -> Message:
        if isinstance(turn, str) and turn != "tool":
            return {"role": turn, "content": self._label(index, turn, "content")}
        return self._full_message(index, TurnOutline(turn) if isinstance(turn, str) else turn)

    def _full_message(self, index: int, turn: TurnOutline) -> Message:
        message: Message = {"role": turn.role}

        def text() -> str:
            what: What = "text beside the call" if turn.calls else "content"
            return self._label(index, turn.role, what) if turn.has_text else ""

        if turn.parts >= 0:
            count = max(turn.parts, turn.has_text)
            message["content"] = [{"type": "text", "text": text(), _PART_KEY: True} for _ in range(count)]
        elif turn.parts == STRING or turn.has_text:
            message["content"] = text()
        if turn.reasoning is not None:
            thought = self._label(index, turn.role, "reasoning") if turn.reasoning else ""
            message |= dict.fromkeys(REASONING_FIELDS, thought)
        if turn.calls:
            self._open_calls.clear()
            message["tool_calls"] = [self._call(index, call) for call in turn.calls]
        if turn.role == "tool":
            message |= {"name": "look_up", "tool_call_id": self._open_calls.pop(0) if self._open_calls else "0" * 9}
        return message

    def _call(self, index: int, call: CallOutline) -> Message:
        arguments = {"key": self._label(index, "assistant", "tool call")}
        function = {"name": "look_up", "arguments": json.dumps(arguments) if call.string_arguments else arguments}
        self._open_calls.append(f"{len(self._open_calls) + 1:09}")  # Some templates insist on nine characters.
        return {"id": self._open_calls[-1], **({"type": "function", "function": function} if call.nested else function)}


# For each thing that a template may leave out: the reason, and the name by which a user can leave it out on purpose.
_OMISSIONS: dict[What, tuple[str, str | None]] = {
    "content": ("template-omits-turn", None),
    "tool call": ("template-omits-tool-call", None),
    "text beside the call": ("template-omits-text", "call_text"),
    "reasoning": ("template-omits-reasoning", "reasoning"),
    "tools": ("template-omits-tools", "tools"),
}


def omitted(what: What, where: str = "") -> BadRecord:
    reason, field = _OMISSIONS[what]
    advice = f"pass --ignore-fields {field} to train without" if field else "--on-error skip leaves such records out"
    detail = f"the chat template leaves out the {what}{where and ' of '}{where}"
    return BadRecord(reason, f"{detail}; use a --chat-template that prints all of it, or {advice}")
