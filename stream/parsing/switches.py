"""The values that say whether a record, a turn or a part of one counts in the loss."""

from typing import Any, NamedTuple

import msgspec

from stream.errors import BadRecord, excerpt, unless_ignored
from stream.parsing import spellings
from stream.parsing.fields import Record

LARGEST_WEIGHT = 1e9
WEIGH_IT, ROUND_IT = "start anew with --loss-weights data", "round it with --prepare"
_WORDS = {"true": 1.0, "false": 0.0}
_SWITCH_KEYS = frozenset((*spellings.SWITCHES, spellings.INVERTED_SWITCH))
_SWITCH_AND_WEIGHT_KEYS = _SWITCH_KEYS.union(spellings.WEIGHT_KEYS)


class Switch(NamedTuple):
    key: str
    weight: float

    @property
    def is_on(self) -> bool:
        return self.weight > 0


class _Range(msgspec.Struct):
    begin_offset: int
    end_offset: int
    train: bool


def weight_of(value: object) -> float | None:
    """A number or truth value, also where it was saved as text. None for anything else."""
    if isinstance(value, str) and value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None


def read_switch(key: str, value: object, *, weighs: bool = False) -> Switch:
    """Only a run that `weighs` tokens takes other numbers than 0 and 1."""
    weight = weight_of(value)
    if weight is None:
        detail = f"{key!r} must be true, false, 0 or 1, not {excerpt(value)}; {unless_ignored(key)}"
        raise BadRecord("wrong-type", detail)
    is_weight = key in (*spellings.WEIGHT_KEYS, spellings.REASONING_WEIGHT_KEY) and 0 <= weight <= LARGEST_WEIGHT
    if weight not in (0, 1) and not (weighs and is_weight):
        cause = f"{key!r} is {excerpt(value)}, and " + (
            "can be only a number from 0" if weighs and key in spellings.WEIGHT_KEYS else "a mask holds only 0 and 1"
        )
        advice = WEIGH_IT if is_weight else ROUND_IT
        raise BadRecord("bad-weight", f"{cause}; {advice}, or to train it in full, pass --ignore-fields {key}")
    return Switch(key, 1 - weight if key == spellings.INVERTED_SWITCH else weight)


def take_switches(holder: dict[str, Any], *, weighs: bool = False) -> list[Switch]:
    """Remove the switches of a turn or a part, and give them."""
    known = _SWITCH_AND_WEIGHT_KEYS if weighs else _SWITCH_KEYS
    keys = [key for key in holder if key in known or _is_rating(key, holder[key])]
    return [read_switch(key, holder.pop(key), weighs=weighs) for key in keys]


def check_obeyed(switches: list[Switch], role: str, *, is_answer: bool, trains_all: bool) -> None:
    """Answers are trained as their switches say, and other turns never; or else every token is."""
    for key, state in switches:
        advice = f"pass --ignore-fields {key if is_answer else spellings.PROMPT_PREFIX + key}"
        if trains_all and state not in (0, 1):
            detail = f"{key!r} weighs the {role} turn, and under --train-on all only whole records have weights"
            raise BadRecord("bad-weight", f"{detail}; leave that option out, or {advice}")
        if trains_all and not state:
            detail = f"{key!r} keeps text of the {role} turn out of the loss, and --train-on all trains every token"
            raise BadRecord("bad-switch", f"{detail}; leave that option out, or {advice}")
        if state and not (trains_all or is_answer):
            detail = f"{key!r} asks to train a {role} turn; to train every token, pass --train-on all"
            raise BadRecord("bad-switch", f"{detail}, and to train only answers, {advice}")


def judge_record(beside: Record, *, has_turns: bool, weighs: bool) -> dict[str, list[Any]]:
    """Raise if the record is not to be learned from. Gives the fields that hold a switch for each turn."""
    ratings = [key for key in spellings.RATING_KEYS if key in beside]
    for key in ratings + ["chosen"] * isinstance(beside.get("chosen"), bool):
        if (weight := weight_of(beside[key])) == 0:
            raise BadRecord("rated-false", f"{key!r} is {excerpt(beside[key])}; {unless_ignored(key)}", fault=False)
        if weight != 1:
            detail = f"{key!r} is {excerpt(beside[key])}, and a rating must be true or false; {unless_ignored(key)}"
            raise BadRecord("bad-rating", detail)
    lists = {}
    for key in (key for key in spellings.RECORD_SWITCHES if key in beside):
        if isinstance(value := beside[key], list) and has_turns:
            lists[key] = value
        elif not read_switch(key, value, weighs=weighs).is_on:
            raise BadRecord("switched-off", f"{key!r} is {excerpt(value)}; {unless_ignored(key)}", fault=False)
    if has_turns and (masked := beside.get(key := spellings.MASKED_ROLE_KEY)):
        roles = {spellings.ROLES.get(name.strip().lower()) for name in str(masked).split(",")}
        if not {"user"} <= roles <= {"user", "system", "tool"}:
            detail = f"{key!r} is {excerpt(masked)}, and can name only the user as untrained"
            raise BadRecord("bad-switch", f"{detail}; to train the answers, pass --ignore-fields {key}")
    return lists


def _is_rating(key: str, value: object) -> bool:
    """On a turn, a `label` that is no truth value is a note about it, such as NeMo's scores."""
    return key in spellings.RATING_KEYS and isinstance(value, bool)


def cut_by_ranges(text: str, key: str, stored: object) -> list[tuple[str, bool]]:
    """The stretches of `text`, each with whether it is trained. What no range covers is not."""
    try:
        ranges = sorted(msgspec.convert(stored, list[_Range]), key=lambda each: each.begin_offset)
    except msgspec.ValidationError as error:
        raise BadRecord("bad-mask", f"{key!r} is not a list of ranges ({error}); {unless_ignored(key)}") from None
    stretches, position = [], 0
    for each in ranges:
        if not position <= each.begin_offset <= each.end_offset or each.begin_offset >= len(text):
            raise BadRecord("bad-mask", f"the ranges of {key!r} overlap, or lie outside the {len(text)} characters")
        stretches.append((text[position : each.begin_offset], False))
        position = each.end_offset + 1
        stretches.append((text[each.begin_offset : position], each.train))
    return [stretch for stretch in [*stretches, (text[position:], False)] if stretch[0]]
