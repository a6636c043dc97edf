"""What the fine-tuning shapes share. Whatever in a record bears on what is learned is used, or the record is bad."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stream.errors import BadRecord, unless_ignored
from stream.model.records import REASONING_FIELDS, Message, content_text
from stream.parsing import spellings
from stream.parsing.chat.chat_maker import ChatMaker
from stream.parsing.chat.exchange import Exchange, Side, as_turns, end_alike, lacking, texts_in
from stream.parsing.chat.turn import INLINE_REASONING, without_reasoning
from stream.parsing.chat.turn_reader import TurnReader
from stream.parsing.fields import Record, first_key, is_within, naming, refuse_media, unused, value_at
from stream.parsing.ignored_fields import Ignored
from stream.parsing.nested_json import unpacked
from stream.parsing.shapes.reader import ModelFacts, Parsed, ShapeReader
from stream.parsing.shapes.string_pairs import StringPairs
from stream.parsing.switches import judge_record
from stream.settings import Settings

_STORED_TURNS = re.compile(r"""\s*(\[\s*)?\{\s*(["'])(role|from|content|value)\2""")
_PRINTED_TURNS = re.compile(r"\[\{'(role|from|content|value)': .*\}\]\Z", re.DOTALL)
_NO_TURNS = ("invalid-json", "missing-field", "unknown-role", "wrong-type")


class Found(NamedTuple):
    """One record, with its fields that bear on what is learned, and those of them that hold a switch for each turn."""

    record: Record
    beside: Record
    switch_lists: dict[str, list[Any]]


class FineTuningReader(ShapeReader):
    """A shape's `read` begins with `_found`, takes the record's `Exchange`, and gives that to `_parsed`."""

    def __init__(self, keys: tuple[str, ...], settings: Settings, model: Callable[[], ModelFacts]) -> None:
        super().__init__(keys, settings, model)
        self._ignored = Ignored(settings.ignore_fields or ())
        # A field that a flag names is the text, whatever it is called.
        self._meaningful = frozenset(spellings.RECORD_KEYS) - self._ignored.keys - set(settings.field_paths)
        self._weighs = settings.loss_weights == "data"
        self._turns = TurnReader(self._ignored, trains_all=settings.train_on == "all", weighs=self._weighs)
        self._chats = ChatMaker(self._turns, self._ignored)
        self._strings = StringPairs(settings, model, self._ignored, self._chats)

    def _found(self, record: Record, *, has_turns: bool) -> Found:
        """Raises if the record is not to be learned from, or holds more than text."""
        # pandas writes a missing value as NaN, which is unequal to itself.
        beside = {
            key: each for key, each in record.items() if key in self._meaningful and each is not None and each == each
        }
        if self._settings.reasoning_field:
            beside[spellings.REASONING] = value_at(record, self._settings.reasoning_field, "--reasoning-field")
        switch_lists = judge_record(beside, has_turns=has_turns, weighs=self._weighs) if beside else {}
        refuse_media(beside)
        return Found(record, beside, switch_lists)

    def _parsed(
        self,
        found: Found,
        exchange: Exchange,
        met: set[str],
        *,
        is_preferred: bool,
        more: Sequence[str] = (),
        leads_in: bool = False,
    ) -> Parsed:
        """`more` are texts that follow the prompt. One that `leads_in` needs no blank line after it in plain text."""
        beside, (prompt, answer) = found.beside, exchange
        if isinstance(prompt, str) and isinstance(answer, str):
            met.add("string pair")
            if not answer.strip() and prompt:
                raise BadRecord("empty", "its answer is empty", fault=False)
            if not is_preferred:
                self._strings.check_nothing_else_is_meant(found.record, prompt, answer)
            if (plain := self._strings.plain(beside, [prompt, *more], answer, leads_in=leads_in)) is not None:
                return plain
        if more:
            prompt = "\n".join(filter(None, [str(prompt), *more]))
        for key, reasoning in lacking(beside, spellings.REASONING_KEYS, prompt, answer).items():
            if is_preferred and first_key(beside, spellings.CHOSEN_KEYS):
                raise unused(key, "stands beside two answers, and it is unclear to which it belongs")
            answer = _with_reasoning(as_turns(answer, "assistant"), key, reasoning)
        # Those of a `history` are answers like any other, unless the record sets its prompt apart.
        trains_history = not (is_preferred or (isinstance(prompt, list) and prompt))
        return self._chats.chat(Exchange(prompt, answer), beside, trains_history=trains_history)

    def _check_own_answer_stands(self, own: Exchange | None, beside: Record) -> None:
        """Without `--train-on chosen`, a preference record is trained as it would be without its chosen answer."""
        if (key := first_key(beside, spellings.CHOSEN_KEYS)) and not (own and self._stands(own.answer, beside, key)):
            detail = f"it is a preference record, whose answer lies only in {key!r}; --train-on chosen trains that"
            raise BadRecord("preference-pair", f"{detail}, --train-on pairs both answers, and {unless_ignored(key)}")

    def _stands(self, answer: Side, beside: Record, key: str) -> bool:
        settings, rejected = self._settings, first_key(beside, spellings.REJECTED_KEYS)
        if [turn["role"] for turn in as_turns(answer, "assistant")[-1:]] != ["assistant"]:
            return False
        # A flag that names the answer settles it, and so does an answer that nothing is set against.
        if settings.completion_field or settings.messages_field in spellings.REJECTED_KEYS or not rejected:
            return True
        return end_alike(answer, self._side(beside, key))

    def _side(self, fields: Record, key: str) -> Side:
        """The answer under `key`, as turns if it is any."""
        with naming(key):
            turns = self._stored_turns(fields[key])
        return self._text(fields[key]) if turns is None else turns

    def _text(self, answer: str) -> str:
        return without_reasoning(answer) if spellings.REASONING in self._ignored.keys else answer

    def _stored_turns(self, stored: Any) -> list[Message] | None:
        """The turns of a list, of one object, or of either in a string. None for any other text."""
        if not isinstance(stored, str):
            return self._turns.read(stored if isinstance(stored, list) else [stored])
        try:
            return self._stored_turns(unpacked(stored, "the conversation")) if _STORED_TURNS.match(stored) else None
        except BadRecord as error:
            if error.reason not in _NO_TURNS or _PRINTED_TURNS.match(stored):
                raise
            return None


def refuse_unplaced_context(beside: Record, exchange: Exchange, *, has_turns: bool) -> None:
    """Only a string can follow a prompt, and turns have no place for any."""
    for key in filter(beside.__contains__, spellings.CONTEXT_KEYS):
        listed = beside[key]
        is_texts = isinstance(listed, list) and all(isinstance(each, str) for each in listed)
        if is_texts and not is_within(listed, texts_in(*exchange)):
            raise unused(key, "is a list of texts that the prompt does not have; work it in with --prepare")
    for key in lacking(beside, spellings.CONTEXT_KEYS, *exchange) if has_turns else ():
        raise unused(key, "stands beside the turns, and is in none of them")


def _with_reasoning(answer: list[Message], key: str, reasoning: str) -> list[Message]:
    """The turns with the `reasoning` that stands beside them, which only a lone answer can take."""
    places = [place for place, turn in enumerate(answer) if turn["role"] == "assistant"]
    if len(places) != 1:
        raise unused(key, f"stands beside {len(places)} answers, and it is unclear to which it belongs")
    turn = answer[places[0]]
    if turn.get("reasoning") or INLINE_REASONING.match(content_text(turn)):
        raise unused(key, "differs from the reasoning that the answer has")
    return [each | dict.fromkeys(REASONING_FIELDS, reasoning) if each is turn else each for each in answer]
