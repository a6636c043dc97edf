"""What a record is at each point of its way: parsed (str, Completion, Chat, Tokens, Pair), then a Sequence."""

import struct
from collections.abc import Iterable
from itertools import accumulate, pairwise, takewhile
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

ID_BYTES = 4
IGNORED_LABEL = -100
# Templates read a turn's reasoning under one or another of these, so a message has it under all.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# The turns that stand before all exchanges.
OPENING_ROLES = ("system", "developer")

Message = dict[str, Any]


class Completion(Struct):
    """A prompt and the text to learn from it."""

    prompt: str
    completion: str
    # Texts that follow, which are by turns untrained and trained.
    rest: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return "".join((self.prompt, self.completion, *self.rest))

    @property
    def bounds(self) -> list[int]:
        """The starts and ends of the trained stretches of `text`."""
        edges = list(accumulate(map(len, (self.prompt, self.completion, *self.rest))))
        return edges[: len(edges) // 2 * 2]


class Chat(Struct):
    """A conversation in the `messages` form that chat templates take.

    `"weight": 0` keeps a turn or a text part out of the loss, and `"reasoning_weight": 0` a turn's reasoning. Under
    `loss_weights="data"` they may be other numbers. That of a part or of the reasoning stands in for the turn's.
    """

    messages: list[Message]
    tools: list[Message] | None = None
    # The number of leading messages that are never trained, as in a conversational prompt + completion.
    prompt_turns: int = 0
    # What this record alone passes to the chat template.
    variables: dict[str, Any] | None = None


def content_text(message: Message) -> str:
    """A message's content as one string."""
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class TokenColumn(NamedTuple):
    """A value for each token, beside its id. A sequence that lacks the column has the `usual` value throughout."""

    # Its field in `Tokens`, which holds bytes, and in `Bin` and `Bins`, which hold arrays.
    name: str
    in_bins: str
    dtype: str
    usual: bytes
    padding: bytes


MASK = TokenColumn("mask", "loss_mask", "bool", usual=b"\1", padding=b"\0")
_ONE = struct.pack("f", 1)
# Padding is masked, so its weight does not count.
WEIGHTS = TokenColumn("weights", "loss_weights", "float32", usual=_ONE, padding=_ONE)
# All that lies between the encoder and the formats carries, cuts and pads each of these alike.
TOKEN_COLUMNS = (MASK, WEIGHTS)


class _Weighted(Struct, kw_only=True, gc=False):
    # Each token's weight in the loss, as float32. None gives all the same.
    weights: bytes | None = None


class Tokens(_Weighted, gc=False):
    """Token ids as int32 bytes, and one byte a token that is 1 where it is trained. No mask trains every token."""

    ids: bytes
    mask: bytes | None = None

    def __len__(self) -> int:
        return len(self.ids) // ID_BYTES

    @property
    def trained(self) -> int:
        return len(self) if self.mask is None else self.mask.count(1)


class Sequence(Tokens, gc=False):
    """Tokens bound for one bin, with their origin. It owns its bytes, so an open bin pins no batch."""

    file: str = ""
    line: int = 0
    first_token: int = 0
    # The fields of `--keep`, as a JSON object.
    kept: str | None = None
    # It shares a bin with the sequence before it, which is of the same record.
    tied: bool = False
    # Both sequences of a preference pair have its margin, and no other has one.
    margin: float | None = None


class Pair(Struct):
    """Two answers to one prompt. Each side is a `Chat`, a `Completion` or `Tokens`, and holds the whole prompt."""

    chosen: Any
    rejected: Any
    margin: float = 0.0


# Sequences that share a bin, side by side. Most are alone, and need no tuple.
Group = Sequence | tuple[Sequence, ...]


def groups_of(sequences: list[Sequence]) -> list[Group]:
    if not any(map(attrgetter("tied"), sequences)):
        return list(sequences)
    starts = [place for place, each in enumerate(sequences) if not (place and each.tied)]
    spans = pairwise([*starts, len(sequences)])
    return [tuple(sequences[start:stop]) if stop > start + 1 else sequences[start] for start, stop in spans]


def members_of(groups: Iterable[Group]) -> list[Sequence]:
    return [each for group in groups for each in (group if isinstance(group, tuple) else (group,))]


def opening_turns(roles: Iterable[str]) -> int:
    """How many turns stand before the first exchange."""
    return len(list(takewhile(OPENING_ROLES.__contains__, roles)))
