"""A turn as a row of pieces: texts, reasoning, calls and results, each with its weight in the loss."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stream.model.records import Message
from stream.parsing.switches import Switch

# A server whose prompt opens the block gives an answer that only closes it, at the start or the end of a line.
INLINE_REASONING = re.compile(r"(?:\s*<think>.*?</think>|(?!.*<think>).*?(?:\n</think>|</think>\n))\s*", re.DOTALL)
ANSWER_ROLES = ("assistant", "call")


class Piece(NamedTuple):
    """`value` is a string for "text" and "reasoning", a call for "call", and a tool's message for "result"."""

    kind: str
    value: Any
    weight: float = 1

    @property
    def is_trained(self) -> bool:
        return self.weight > 0


@dataclass(slots=True)
class Turn:
    """`role` is a value of `spellings.ROLES`. `extras` are the keys that go to the template unread."""

    role: str
    pieces: list[Piece]
    extras: Message
    # Those of the turn and of its parts.
    switches: list[Switch] = field(default_factory=list)
    # Its own, which is also a factor of each piece's.
    weight: float = 1

    def scale(self, weight: float) -> None:
        self.weight *= weight
        self.pieces = [piece._replace(weight=piece.weight * weight) for piece in self.pieces]

    def text_of(self, kind: str) -> str:
        return "".join(piece.value for piece in self.pieces if piece.kind == kind)

    def has(self, kind: str) -> bool:
        return any(piece.kind == kind for piece in self.pieces)


def without_reasoning(answer: str) -> str:
    return answer[inline.end() :] if (inline := INLINE_REASONING.match(answer)) else answer
