"""Finds the turns and stretches of text that a conversation's weights keep out of the loss."""

from collections.abc import Callable
from itertools import accumulate, groupby

from msgspec.structs import replace

from stream.errors import mask_unclear
from stream.model.records import REASONING_FIELDS, Chat, Message, content_text

# Goes on both sides of untrained text. Like a template's marks, it is in no valid text.
_EDGE = "\ud805"
_WEIGHT_KEYS = ("weight", "reasoning_weight")


def has_weights(chat: Chat) -> bool:
    for message in chat.messages:
        has_parts = type(message.get("content")) is list
        if "weight" in message or "reasoning_weight" in message or (has_parts and _has_part_off(message)):
            return True
    return False


def turns_off(chat: Chat) -> frozenset[int]:
    return frozenset(turn for turn, message in enumerate(chat.messages) if message.get("weight") == 0)


def without_weights(chat: Chat, mark: Callable[[str, bool, bool], str] | None = None) -> Chat:
    """The conversation as a template gets it. `mark` changes each untrained text, given if it is first and if last."""
    return replace(chat, messages=[_without_weights(message, mark) for message in chat.messages])


def untrained_stretches(chat: Chat, texts: list[str], render: Callable[[Chat], list[str]]) -> list[list[int]]:
    """The starts and ends, in each of its renderings, of the untrained parts of turns that are otherwise trained."""
    if without_weights(chat, _around) == without_weights(chat):
        return [[] for _ in texts]
    for mark in (_around, _inside_outer_space):
        cut = [text.split(_EDGE) for text in render(without_weights(chat, mark))]
        if all(len(pieces) % 2 for pieces in cut) and list(map("".join, cut)) == texts:
            return [list(accumulate(map(len, pieces[:-1]))) for pieces in cut]
    raise mask_unclear("the chat template edits a turn of which only a part is trained")


def _has_part_off(message: Message) -> bool:
    return type(content := message.get("content")) is list and any(part.get("weight") == 0 for part in content)


def _without_weights(given: Message, mark: Callable[[str, bool, bool], str] | None) -> Message:
    message = {key: value for key, value in given.items() if key not in _WEIGHT_KEYS}
    if _has_part_off(given):
        runs = [
            (is_off, content_text({"content": list(parts)}))
            for is_off, parts in groupby(given["content"], lambda part: part.get("weight") == 0)
        ]
        message["content"] = "".join(
            mark(text, place == 0, place == len(runs) - 1) if is_off and mark and text else text
            for place, (is_off, text) in enumerate(runs)
        )
    if mark and given.get("reasoning_weight") == 0:
        message |= {key: mark(given[key], True, True) for key in REASONING_FIELDS if given.get(key)}
    return message


def _around(text: str, is_first: bool, is_last: bool) -> str:
    return _EDGE + text + _EDGE


def _inside_outer_space(text: str, is_first: bool, is_last: bool) -> str:
    """For a template that trims a turn, which a mark at its very edge would hinder."""
    start = len(text) - len(text.lstrip()) if is_first else 0
    end = len(text.rstrip()) if is_last else len(text)
    return text[:start] + _EDGE + text[start:end] + _EDGE + text[end:] if start < end else text
