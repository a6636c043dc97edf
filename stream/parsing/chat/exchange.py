"""The two sides of a fine-tuning record: what is given, and what is to be learned."""

from typing import NamedTuple

from stream.model.records import Message, content_text
from stream.parsing.fields import Record, is_within, number_as_text

# A text, or turns.
Side = str | list[Message]


class Exchange(NamedTuple):
    """Only `answer` is trained."""

    prompt: Side
    answer: Side


def as_turns(side: Side, role: str) -> list[Message]:
    return side if isinstance(side, list) else [{"role": role, "content": side}] if side or role != "user" else []


def at_last_question(turns: list[Message]) -> Exchange:
    """The answer is all that follows the last user's turn, tool calls included."""
    start = max((place + 1 for place, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    return Exchange(turns[:start], turns[start:])


def end_alike(one: Side, other: Side) -> bool:
    """Whether both end in the same turn."""
    ours, theirs = (as_turns(side, "assistant")[-1:] for side in (one, other))
    essences = [(turn["role"], content_text(turn).strip(), turn.get("tool_calls")) for turn in ours + theirs]
    return len(essences) == 2 and essences[0] == essences[1]


def texts_in(*sides: Side) -> list[str]:
    turns = [turn for side in sides for turn in as_turns(side, "user")]
    return [text for turn in turns for text in (content_text(turn), turn.get("reasoning", ""))]


def lacking(fields: Record, keys: tuple[str, ...], *sides: Side) -> dict[str, str]:
    """The texts under `keys` that the `sides` do not have. "on" and "off" name a mode, and are no texts."""
    if fields.keys().isdisjoint(keys):
        return {}
    found = {key: text for key in keys if isinstance(text := number_as_text(fields.get(key)), str)}
    texts = texts_in(*sides)
    absent = {}
    for key, text in found.items():
        if text not in ("on", "off") and not is_within(text, texts):
            absent[key] = text
            texts.append(text)
    return absent
