"""A conversation without its texts. Those with equal outlines are rendered by one plan."""

from typing import NamedTuple

from msgspec import Struct

from stream.model.records import Chat, Message, content_text

# In place of a number of parts: the turn has no content, or a string.
_ABSENT, STRING = -2, -1


class CallOutline(NamedTuple):
    nested: bool = True
    string_arguments: bool = False


class TurnOutline(NamedTuple):
    role: str
    parts: int = STRING
    has_text: bool = True
    reasoning: bool | None = None  # False where the field is there but empty.
    calls: tuple[CallOutline, ...] = ()


# A plain turn is just its role.
Turn = TurnOutline | str


class Outline(Struct, frozen=True, gc=False):
    turns: tuple[Turn, ...]
    has_tools: bool = False


def role_of(turn: Turn) -> str:
    return turn if isinstance(turn, str) else turn.role


def outline_of(chat: Chat) -> Outline:
    turns = [
        message["role"] if len(message) == 2 and type(message.get("content")) is str else _turn_outline(message)
        for message in chat.messages
    ]
    return Outline(tuple(turns), bool(chat.tools))


def plain_outline(chat: Chat) -> Outline | None:
    """The quick way, for the usual conversation: each turn is a role and a string."""
    roles = []
    for message in chat.messages:
        if len(message) != 2 or type(message.get("content")) is not str:
            return None
        roles.append(message["role"])
    return Outline(tuple(roles), bool(chat.tools))


def _turn_outline(message: Message) -> TurnOutline:
    content, reasoning = message.get("content"), message.get("reasoning_content", message.get("thinking"))
    calls = tuple(
        CallOutline(function_of(call) is not call, isinstance(function_of(call).get("arguments"), str))
        for call in message.get("tool_calls", ())
    )
    return TurnOutline(
        message["role"],
        _ABSENT if content is None else STRING if isinstance(content, str) else len(content),
        # An empty turn still needs a label, or it could not be found.
        not calls or bool(content_text(message).strip()),
        None if reasoning is None else bool(reasoning),
        calls,
    )


def function_of(call: Message) -> Message:
    """The part of a tool or a call that holds its name."""
    function: Message = call.get("function") or call
    return function
