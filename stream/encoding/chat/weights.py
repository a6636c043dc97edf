"""Finds the turns and stretches of text that a conversation's weights keep out of the loss, or weigh otherwise."""

from collections.abc import Callable
from itertools import accumulate, groupby

from msgspec.structs import replace

from stream.errors import mask_unclear
from stream.model.records import REASONING_FIELDS, Chat, Message, content_text

# Goes on both sides of the text that is looked for. Like a template's marks, it is in no valid text.
_EDGE = "\ud805"
_WEIGHT_KEYS = ("weight", "reasoning_weight")

# Changes a text, given whether it is the first of its turn and whether the last.
Mark = Callable[[str, bool, bool], str]


def has_weights(chat: Chat) -> bool:
    for message in chat.messages:
        has_parts = type(message.get("content")) is list
        if "weight" in message or "reasoning_weight" in message or (has_parts and _part_weights(message)):
            return True
    return False


def turns_off(chat: Chat) -> frozenset[int]:
    return frozenset(turn for turn, message in enumerate(chat.messages) if message.get("weight") == 0)


def own_weights(chat: Chat) -> set[float]:
    """Those of parts and of reasoning that differ from their turn's."""
    return {
        weight
        for message in chat.messages
        for weight in (*_part_weights(message), message.get("reasoning_weight"))
        if weight not in (None, message.get("weight", 1))
    }


def without_weights(chat: Chat, mark: Mark | None = None, weight: float = 0) -> Chat:
    """The conversation as a template gets it. `mark` changes each text that has `weight` as its own."""
    return replace(chat, messages=[_without_weights(message, mark, weight) for message in chat.messages])


def stretches_of(weight: float, chat: Chat, texts: list[str], render: Callable[[Chat], list[str]]) -> list[list[int]]:
    """The starts and ends, in each of the renderings, of the parts of turns that have `weight` as their own."""
    for mark in (_around, _inside_outer_space):
        cut = [text.split(_EDGE) for text in render(without_weights(chat, mark, weight))]
        if all(len(pieces) % 2 for pieces in cut) and list(map("".join, cut)) == texts:
            return [list(accumulate(map(len, pieces[:-1]))) for pieces in cut]
    raise mask_unclear("the chat template edits a turn whose parts count differently")


def _part_weights(message: Message) -> list[float]:
    parts = content if type(content := message.get("content")) is list else ()
    return [part["weight"] for part in parts if "weight" in part]


def _without_weights(given: Message, mark: Mark | None, weight: float) -> Message:
    message = {key: value for key, value in given.items() if key not in _WEIGHT_KEYS}
    mark = None if weight == given.get("weight", 1) else mark
    if _part_weights(given):
        runs = [
            (is_meant, content_text({"content": list(parts)}))
            for is_meant, parts in groupby(given["content"], lambda part: part.get("weight") == weight)
        ]
        message["content"] = "".join(
            mark(text, place == 0, place == len(runs) - 1) if is_meant and mark and text else text
            for place, (is_meant, text) in enumerate(runs)
        )
    if mark and given.get("reasoning_weight") == weight:
        message |= {key: mark(given[key], True, True) for key in REASONING_FIELDS if given.get(key)}
    return message


def _around(text: str, is_first: bool, is_last: bool) -> str:
    return _EDGE + text + _EDGE


def _inside_outer_space(text: str, is_first: bool, is_last: bool) -> str:
    """For a template that trims a turn, which a mark at its very edge would hinder."""
    start = len(text) - len(text.lstrip()) if is_first else 0
    end = len(text.rstrip()) if is_last else len(text)
    return text[:start] + _EDGE + text[start:end] + _EDGE + text[end:] if start < end else text
