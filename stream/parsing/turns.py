"""The one reader of turns. However a conversation was stored, it gives the same messages.

Each stored turn is taken apart into pieces, and the pieces are put together again as chat templates take them:

    {"role": "gpt", "value": "One moment."}               {"role": "assistant", "content": "One moment.",
    {"role": "tool_call", "value": "{\\"name\\": ...}"}  ->    "tool_calls": [{"type": "function", "function": ...}]}
"""

from collections.abc import Collection
from itertools import groupby
from operator import attrgetter
from typing import Any

from stream.errors import BadRecord
from stream.model.notices import Remark
from stream.model.records import REASONING_FIELDS, Message
from stream.parsing import spellings
from stream.parsing.pieces import Piece, Turn, TurnSplitter, plain_messages
from stream.parsing.switches import is_on
from stream.parsing.values import unless_ignored, unpacked, wrong_type

_IS_TRAINED = attrgetter("is_trained")


class TurnReader:
    """Reads the turns of one record. Fields in `ignored` are taken to be absent, and `remarks` is appended to."""

    def __init__(self, ignored: Collection[str], remarks: list[Remark], *, trains_all: bool = False) -> None:
        self._splitter = TurnSplitter(ignored, remarks)
        self._remarks = remarks
        self._trains_all = trains_all

    def read(self, stored: Any, switch_lists: dict[str, list[Any]] | None = None) -> list[Message]:
        """`switch_lists` are fields of the record with one switch for each turn. `stored` is left unchanged."""
        listed = unpacked(stored, "the conversation")
        if not isinstance(listed, list):
            raise wrong_type("the conversation", "a list of turns", stored)
        if not switch_lists and (plain := plain_messages(listed)) is not None:
            return plain
        turns: list[Turn] = []
        for number, each in enumerate(listed, 1):
            try:
                turns += map(self._splitter.split, _unpaired(each))
            except BadRecord as error:
                raise BadRecord(error.reason, f"turn {number}: {error.detail}") from None
        for key, values in (switch_lists or {}).items():
            self._apply_list(turns, key, values)
        for turn in turns:
            self._apply_switch(turn)
        return [message for turn in _joined(turns) for message in _messages(turn)]

    def _apply_list(self, turns: list[Turn], key: str, values: list[Any]) -> None:
        spoken = [turn for turn in turns if turn.role not in ("system", "developer")]
        answers = [turn for turn in turns if turn.role in ("assistant", "call")]
        meant = next((each for each in (turns, spoken, answers) if len(each) == len(values)), None)
        if meant is None:
            detail = f"{key!r} has {len(values)} entries for {len(turns)} turns; {unless_ignored(key)}"
            raise BadRecord("bad-mask", detail)
        for turn, value in zip(meant, values, strict=True):
            if value is not None:
                turn.switch = is_on(key, value, self._remarks) and turn.switch is not False

    def _apply_switch(self, turn: Turn) -> None:
        is_answer = turn.role in ("assistant", "call")
        is_off = turn.switch is False or not all(map(_IS_TRAINED, turn.pieces))
        if self._trains_all and is_off:
            self._remarks.append(("switch-not-applied", "--train-on all trains every token"))
        elif turn.switch and not is_answer and not self._trains_all:
            self._remarks.append(("switch-not-applied", f"only --train-on all trains a {turn.role} turn"))
        if (is_off or not turn.pieces) and (self._trains_all or not is_answer or turn.switch is False):
            is_trained = self._trains_all or not is_answer
            turn.pieces = [piece._replace(is_trained=is_trained) for piece in turn.pieces or [Piece("text", "")]]


def _unpaired(stored: Any) -> list[Any]:
    """A question with its answer, as in a `history`, is two turns."""
    if isinstance(stored, str) and stored.lstrip().startswith("{"):
        stored = unpacked(stored, "it")
    if isinstance(stored, dict) and stored.keys() in spellings.PAIR_KEYS:
        return [{"role": role, "content": stored[role]} for role in sorted(stored, reverse=True)]
    if isinstance(stored, list) and len(stored) == 2 and all(isinstance(text, str) for text in stored):
        return [{"role": "user", "content": stored[0]}, {"role": "assistant", "content": stored[1]}]
    return [stored]


def _joined(turns: list[Turn]) -> list[Turn]:
    joined: list[Turn] = []
    for turn in turns:
        last = joined[-1] if joined else None
        if last and last.role == "assistant" and (turn.role == "call" or (last.continues and turn.role == "assistant")):
            joined[-1] = Turn("assistant", last.pieces + turn.pieces, turn.extras | last.extras, None, turn.continues)
        else:
            turn.role = "assistant" if turn.role == "call" else turn.role
            joined.append(turn)
    return joined


def _messages(turn: Turn) -> list[Message]:
    """Anthropic's format holds tool results in a user's turn. Each becomes a turn of its own."""
    if len(turn.pieces) == 1 and (only := turn.pieces[0]).kind == "text" and only.is_trained and not turn.extras:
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
        message |= dict.fromkeys(REASONING_FIELDS, "".join(each.value for each in thoughts))
    if calls:  # Never an empty list, since templates test for the key.
        message["tool_calls"] = [each.value for each in calls]
    if not all(piece.is_trained for piece in pieces):
        message |= _weights([piece for piece in pieces if piece.value])
    return message | {key: value for key, value in turn.extras.items() if key not in message}


def _weights(pieces: list[Piece]) -> Message:
    """The keys by which a message says which of its pieces are not trained."""
    if not any(piece.is_trained for piece in pieces):
        return {"weight": 0}
    off = {piece.kind for piece in pieces if not piece.is_trained}
    if "call" in off or ("reasoning" in off and any(each.is_trained for each in pieces if each.kind == "reasoning")):
        what = "a tool call" if "call" in off else "part of the reasoning"
        raise BadRecord("mask-unclear", f"{what} is switched off, and the rest of its turn is not", fault=False)
    weights: Message = {"reasoning_weight": 0} if "reasoning" in off else {}
    if "text" in off:
        texts = (piece for piece in pieces if piece.kind == "text")
        weights["content"] = [{"type": "text", "text": each.value, "weight": int(each.is_trained)} for each in texts]
    return weights
