"""Reads a preference record as a pair. The rejected side is read just as the chosen one is, with the two swapped."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from stream.errors import BadRecord, excerpt, unless_ignored
from stream.model.records import Chat, Completion, Pair
from stream.parsing import spellings
from stream.parsing.chat.turn_splitter import plain_messages
from stream.parsing.fields import Record, first_key, unused
from stream.parsing.shapes.loose_names import may_name_reasoning
from stream.parsing.shapes.reader import Parsed
from stream.parsing.switches import weight_of

_LARGEST_MARGIN = 1e38
# What becomes of these depends on whether an answer has their text.
_HELD_AGAINST_ANSWERS = frozenset((*spellings.CONTEXT_KEYS, *spellings.REASONING_KEYS, "instructions"))


def read_pair(record: Record, read_chosen: Callable[[Record], Parsed], ignored: frozenset[str]) -> Pair:
    # pandas writes a missing value as NaN, which is unequal to itself.
    fields = {
        key: value for key, value in record.items() if value is not None and value == value and key not in ignored
    }
    good, bad = (first_key(fields, keys) for keys in (spellings.CHOSEN_KEYS, spellings.REJECTED_KEYS))
    if bad is None or not all(isinstance(fields[key], str | list | dict) for key in filter(None, (good, bad))):
        raise BadRecord("missing-field", "it has no chosen answer with a 'rejected' one; pack such records apart")
    for key in fields:
        if key.startswith(("chosen_", "rejected_")) and may_name_reasoning(key) and fields[key]:
            raise unused(key, "may be an answer's reasoning; work it into that with --prepare")
    chosen = read_chosen(record)
    is_usual = not ignored and _HELD_AGAINST_ANSWERS.isdisjoint(fields)
    if good and is_usual and (twin := _twin(chosen, record[good], record[bad])):
        return Pair(chosen, twin, _margin(fields))
    # With no field for it, the chosen answer is the record's own.
    stand_in = good or next(key for key in spellings.CHOSEN_KEYS if key not in ignored)
    try:
        rejected = read_chosen(record | {stand_in: record[bad], bad: good and record[good]})
    except BadRecord as error:
        detail = error.detail.replace(repr(stand_in), repr(bad)).replace(f"fields {stand_in}", f"fields {bad}")
        raise BadRecord(error.reason, detail, fault=error.fault) from None
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        chosen, rejected = _from_where_they_part(chosen, rejected)
    if _prompt_of(chosen) is None or _prompt_of(chosen) != _prompt_of(rejected):
        advice = "give them one prompt with --prepare, or pass --on-error skip"
        raise BadRecord("prompts-differ", f"its two answers do not follow one and the same prompt; {advice}")
    return Pair(chosen, rejected, _margin(fields))


def _from_where_they_part(one: Chat, other: Chat) -> tuple[Chat, Chat]:
    """The steps of a tool loop that both sides share belong to the prompt."""
    start, last = max(one.prompt_turns, other.prompt_turns), min(len(one.messages), len(other.messages)) - 1
    for turn in range(last, start - 1, -1):
        are_answers = one.messages[turn]["role"] == other.messages[turn]["role"] == "assistant"
        if are_answers and one.messages[:turn] == other.messages[:turn]:
            return replace(one, prompt_turns=turn), replace(other, prompt_turns=turn)
    return one, other


def _twin(chosen: Parsed, good: Any, bad: Any) -> Chat | None:
    """The quick way, for the usual record: its sides are turns that differ only in the text of the last."""
    good, bad = (each if type(each) is list else [each] for each in (good, bad))
    if type(chosen) is not Chat or not (good and bad) or good[:-1] != bad[:-1]:
        return None
    own, other = (plain_messages(each[-1:]) for each in (good, bad))
    if (
        not (own and other and chosen.prompt_turns)
        or own != chosen.messages[chosen.prompt_turns :]
        or other[0]["role"] != "assistant"
    ):
        return None
    return Chat(chosen.messages[:-1] + other, chosen.tools, chosen.prompt_turns, chosen.variables)


def _prompt_of(side: Parsed) -> object:
    if isinstance(side, Chat):
        return side.messages[: side.prompt_turns] or None
    return side.prompt if isinstance(side, Completion) and not side.rest else None


def _margin(fields: Record) -> float:
    stored = fields.get(key := spellings.MARGIN_KEY, 0)
    margin = weight_of(stored)
    if margin is None or math.isnan(margin) or abs(margin) > _LARGEST_MARGIN:
        raise BadRecord("wrong-type", f"{key!r} must be a number, not {excerpt(stored)}; {unless_ignored(key)}")
    return margin
