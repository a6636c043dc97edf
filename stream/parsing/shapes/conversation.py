"""A record that holds a list of turns."""

from collections.abc import Callable

from stream.model.records import Chat, Message, content_text
from stream.parsing import spellings
from stream.parsing.chat.exchange import Exchange, Side, as_turns, at_last_question, end_alike, lacking
from stream.parsing.chat.turn import without_reasoning
from stream.parsing.chat.turn_reader import pair_keys
from stream.parsing.fields import Record, first_key, number_as_text, required, unused
from stream.parsing.shapes.fine_tuning import FineTuningReader, Found, refuse_unplaced_context
from stream.parsing.shapes.loose_names import side_keys, turns_key
from stream.parsing.shapes.preference import before_answer, is_preference, with_chosen
from stream.parsing.shapes.reader import ModelFacts, Parsed
from stream.settings import Settings


class ConversationReader(FineTuningReader):
    def __init__(self, keys: tuple[str, ...], settings: Settings, model: Callable[[], ModelFacts]) -> None:
        super().__init__(keys, settings, model)
        self._key = settings.messages_field or keys[0]
        self._beside_turns = self._meaningful.union(spellings.ANSWER_KEYS)
        self._not_answers = self._ignored.keys.union(settings.field_paths)

    def read(self, record: Record, met: set[str]) -> Parsed:
        if self._beside_turns.isdisjoint(record) and not self._settings.reasoning_field:  # The usual case.
            messages = self._turns.plain(record.get(self._key))
            if messages and messages[-1]["role"] != "user":
                return Chat(messages)
        found = self._found(record, has_turns=True)
        own = self._own(found)
        preferred = self._preferred(found.beside, own) if found.beside and is_preference(found.beside) else None
        if preferred:
            met.add("preference")
        refuse_unplaced_context(found.beside, preferred or own, has_turns=True)
        return self._parsed(found, preferred or own, met, is_preferred=bool(preferred))

    def _own(self, found: Found) -> Exchange:
        """The record's turns, whatever it may prefer to them."""
        record, key = found.record, self._key
        if record.get(key) is None and not self._settings.messages_field:
            key = turns_key(record) or key
        stored = required(record, key, list, str, flag="--messages-field")
        turns = self._turns.read(stored, found.switch_lists)
        # xtuner keeps a text as one pair with no question.
        if len(stored) == 1 and pair_keys(stored[0]) and len(turns) == 2 and turns[0]["content"] == "":
            is_text = len(turns[1]) == 2 and isinstance(turns[1]["content"], str)
            return Exchange("", turns[1]["content"] if is_text else turns[1:])
        if record.keys().isdisjoint(spellings.ANSWER_KEYS) or first_key(found.beside, spellings.CHOSEN_KEYS):
            return Exchange([], turns)
        own = turns
        for key in side_keys(record, spellings.ANSWER_KEYS, self._not_answers):
            # Beside turns that end in an answer, a result is what that answer was checked against.
            is_reference = key in spellings.RESULT_KEYS and turns and turns[-1]["role"] == "assistant"
            if (value := number_as_text(record[key])) and not is_reference:
                turns = _with_answer(turns, key, self._side({key: value}, key))
        if turns is not own:  # The question to that answer may stand beside the turns too.
            for key in sorted(lacking(record, spellings.QUESTION_KEYS, own).keys() - self._ignored.keys):
                raise unused(key, "stands beside the turns, and is in none of them")
        return Exchange([], turns)

    def _preferred(self, beside: Record, own: Exchange) -> Exchange | None:
        """What `--train-on chosen` trains. None where the record's own answer stands."""
        if self._settings.train_on not in ("chosen", "pairs"):
            self._check_own_answer_stands(own, beside)
            return None
        turns = as_turns(own.answer, "assistant")
        if (key := first_key(beside, spellings.CHOSEN_KEYS)) is None:
            return at_last_question(turns)
        chosen = self._side(beside, key)
        return with_chosen(before_answer(turns, chosen), chosen, as_chat=self._strings.as_chat)


def _with_answer(turns: list[Message], key: str, answer: Side) -> list[Message]:
    """The conversation with the `answer` that stands beside it."""
    said = as_turns(answer, "assistant")
    if not turns or turns[-1]["role"] != "assistant":
        return turns + said
    own = [content_text(turn) for turn in turns if turn["role"] == "assistant"]
    forms = {"", *(text.strip() for each in own for text in (each, without_reasoning(each)))}
    if (isinstance(answer, str) and answer.strip() in forms) or end_alike(turns, said):
        return turns
    raise unused(key, "differs from the answer in which the turns end")
