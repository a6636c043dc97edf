"""The one reader of turns. However a conversation was stored, it gives the same messages.

Each stored turn is taken apart into pieces, and the pieces are put together again as chat templates take them:

    {"role": "gpt", "value": "One moment."}               {"role": "assistant", "content": "One moment.",
    {"role": "tool_call", "value": "{\\"name\\": ...}"}  ->    "tool_calls": [{"type": "function", "function": ...}]}
"""

from itertools import groupby
from typing import Any

from stream.errors import BadRecord, unless_ignored
from stream.model.records import OPENING_ROLES, REASONING_FIELDS, Message
from stream.parsing import spellings
from stream.parsing.chat.replies import drop_call_text, drop_inline_reasoning, joined
from stream.parsing.chat.turn import ANSWER_ROLES, Piece, Turn
from stream.parsing.chat.turn_splitter import plain_messages, plain_turn, split_turn
from stream.parsing.fields import first_key, unused, wrong_type
from stream.parsing.ignored_fields import Ignored
from stream.parsing.nested_json import unpacked
from stream.parsing.switches import check_obeyed, read_switch

# What a pair in a list may have beside its question and answer, and hands on to the answer's turn.
OF_THE_ANSWER = frozenset((*spellings.SWITCHES, *spellings.REASONING_KEYS, *spellings.CALL_KEYS))
_BEARING_ON_A_PAIR = frozenset((*spellings.RECORD_KEYS, *spellings.QUESTION_KEYS, *spellings.ANSWER_KEYS))
_READ_IN_A_TURN = OF_THE_ANSWER | {*spellings.RATING_KEYS, *spellings.TOOL_KEYS, *spellings.MEDIA_KEYS}


class TurnReader:
    def __init__(self, ignored: Ignored, *, trains_all: bool = False, weighs: bool = False) -> None:
        self._weighs = weighs
        self._ignored = ignored
        self._trains_all = trains_all
        self._drops_reasoning = spellings.REASONING in ignored.keys

    def plain(self, stored: Any) -> list[Message] | None:
        """The messages, if they need no more than a look."""
        return plain_messages(stored) if type(stored) is list and not self._drops_reasoning else None

    def read(self, stored: Any, switch_lists: dict[str, list[Any]] | None = None) -> list[Message]:
        """`switch_lists` are fields of the record with one switch for each turn. `stored` is left unchanged."""
        listed = unpacked(stored, "the conversation")
        if not isinstance(listed, list):
            raise wrong_type("the conversation", "a list of turns", stored)
        if not switch_lists and (plain := self.plain(listed)) is not None:
            return plain
        turns = self._split(listed)
        for key, values in (switch_lists or {}).items():
            self._apply_list(turns, key, values)
        for turn in turns:
            self._settle(turn)
        replies = joined([turn for turn in turns if turn.pieces or turn.extras])
        if spellings.CALL_TEXT in self._ignored.keys:
            for reply in replies:
                drop_call_text(reply)
        return [message for turn in replies for message in _messages(turn)]

    def _split(self, listed: list[Any]) -> list[Turn]:
        turns: list[Turn] = []
        last_system = None
        for number, stored in enumerate(listed, 1):
            if turn := plain_turn(stored, self._ignored):
                turns.append(turn)
                continue
            try:
                system, spoken = self._unpaired(stored)
                if system and system != last_system:  # Each pair of a conversation may repeat it.
                    spoken, last_system = [{"role": "system", "content": system}, *spoken], system
                turns += (split_turn(each, self._ignored, weighs=self._weighs) for each in spoken)
            except BadRecord as error:
                raise BadRecord(error.reason, f"turn {number}: {error.detail}") from None
        return turns

    def _unpaired(self, stored: Any) -> tuple[Any, list[Any]]:
        """A question with its answer, as in a `history`, is two turns. Gives any system text, and the turns."""
        if isinstance(stored, str) and stored.lstrip().startswith("{"):
            stored = unpacked(stored, "it")
        if isinstance(stored, list) and len(stored) == 2 and all(isinstance(text, str) for text in stored):
            return None, [{"role": "user", "content": stored[0]}, {"role": "assistant", "content": stored[1]}]
        if not (keys := pair_keys(stored)):
            return None, [stored]
        rest = {key: each for key, each in stored.items() if key not in keys and key not in self._ignored.keys}
        system = rest.pop(first_key(rest, spellings.SYSTEM_KEYS) or "", None)
        for key in rest:
            if key in _BEARING_ON_A_PAIR and key not in _READ_IN_A_TURN and rest[key]:
                raise unused(key, f"has no place beside {keys[0]!r} and {keys[1]!r} in a list of pairs")
        question, answer = (stored[key] for key in keys)
        return system, [{"role": "user", "content": question}, rest | {"role": "assistant", "content": answer}]

    def _apply_list(self, turns: list[Turn], key: str, values: list[Any]) -> None:
        spoken = [turn for turn in turns if turn.role not in OPENING_ROLES]
        answers = [turn for turn in turns if turn.role in ANSWER_ROLES]
        meant = next((each for each in (turns, spoken, answers) if len(each) == len(values)), None)
        if meant is None:
            detail = f"{key!r} has {len(values)} entries for {len(turns)} turns; {unless_ignored(key)}"
            raise BadRecord("bad-mask", detail)
        for turn, value in zip(meant, values, strict=True):
            if value is not None and (turn.role in ANSWER_ROLES or key not in self._ignored.in_prompts):
                turn.switches.append(read_switch(key, value, weighs=self._weighs))
                turn.scale(turn.switches[-1].weight)

    def _settle(self, turn: Turn) -> None:
        is_answer = turn.role in ANSWER_ROLES
        if is_answer and self._drops_reasoning:
            drop_inline_reasoning(turn)
        if turn.switches:
            check_obeyed(turn.switches, turn.role, is_answer=is_answer, trains_all=self._trains_all)
            if not is_answer:  # It is untrained in any case, and needs no weights.
                turn.pieces = [piece._replace(weight=1) for piece in turn.pieces]


def pair_keys(item: object) -> tuple[str, str] | None:
    """If an item of a list is no turn but a question with its answer, the keys of the two."""
    if not isinstance(item, dict) or first_key(item, spellings.ROLE_KEYS) or str(item.get("type")) in spellings.PARTS:
        return None
    question, answer = (first_key(item, keys) for keys in (spellings.QUESTION_KEYS, spellings.ANSWER_KEYS))
    return (question, answer) if question and answer else None


def _messages(turn: Turn) -> list[Message]:
    """Anthropic's format holds tool results in a user's turn. Each becomes a turn of its own."""
    if len(turn.pieces) == 1 and (only := turn.pieces[0]).kind == "text" and only.weight == 1 and not turn.extras:
        return [{"role": turn.role, "content": only.value}]
    messages: list[Message] = []
    for are_results, group in groupby(turn.pieces or [Piece("text", "")], lambda piece: piece.kind == "result"):
        pieces = list(group)
        messages += [piece.value for piece in pieces] if are_results else [_message(turn, pieces)]
    return messages


def _message(turn: Turn, pieces: list[Piece]) -> Message:
    texts, thoughts, calls = ([each for each in pieces if each.kind == kind] for kind in ("text", "reasoning", "call"))
    message: Message = {"role": turn.role, "content": texts[0].value if texts else ""}
    if len(texts) > 1:
        message["content"] = [{"type": "text", "text": each.value} for each in texts]
    if thoughts:
        reasoning = "".join(each.value for each in thoughts)
        message |= dict.fromkeys(REASONING_FIELDS, reasoning if reasoning.strip() else "")
    if calls:  # Never an empty list, since templates test for the key.
        message["tool_calls"] = [each.value for each in calls]
    if any(piece.weight != 1 for piece in pieces):
        message |= _weights([piece for piece in pieces if piece.value], turn)
    return message | {key: value for key, value in turn.extras.items() if key not in message}


def _weights(pieces: list[Piece], turn: Turn) -> Message:
    """The keys by which a message says how its pieces count. The turn's own weight is also that of its stop token."""
    if not any(piece.is_trained for piece in pieces):
        return {"weight": 0 if pieces or turn.weight == 1 else _plain(turn.weight)}
    of_kind = {kind: {each.weight for each in pieces if each.kind == kind} for kind in ("text", "reasoning", "call")}
    own = turn.weight
    if of_kind["call"] - {own} or len(of_kind["reasoning"]) > 1:
        what = "a tool call" if of_kind["call"] - {own} else "part of the reasoning"
        key, weight = min((switch for switch in turn.switches if switch.weight != 1), key=lambda switch: switch.weight)
        cause = "has another weight than the rest" if weight else "is switched off, and the rest"
        advice = f"treat the whole turn alike with --prepare, or to train all of it, pass --ignore-fields {key}"
        raise BadRecord("bad-switch", f"{what} {cause} of its turn{' is not' * (not weight)}; {advice}")
    weights: Message = {} if own == 1 else {"weight": own}
    for each in of_kind["reasoning"] - {own}:
        weights["reasoning_weight"] = _plain(each)
    if of_kind["text"] - {own}:
        texts = (piece for piece in pieces if piece.kind == "text")
        weights["content"] = [{"type": "text", "text": each.value, "weight": _plain(each.weight)} for each in texts]
    return weights


def _plain(weight: float) -> float:
    return int(weight) if weight in (0, 1) else weight
