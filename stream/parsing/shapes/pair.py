"""A record that holds a prompt and its answer, each a string or turns."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stream.errors import BadRecord
from stream.model.records import Message
from stream.parsing import spellings
from stream.parsing.chat.exchange import Exchange, Side, lacking
from stream.parsing.fields import Record, first_key, is_within, number_as_text, required, unused, value_at
from stream.parsing.shapes.fine_tuning import FineTuningReader, Found, refuse_unplaced_context
from stream.parsing.shapes.loose_names import has_segments, side_keys
from stream.parsing.shapes.preference import is_preference, repeat_prompt, with_chosen
from stream.parsing.shapes.reader import ModelFacts, Parsed
from stream.parsing.shapes.segments import read_segments
from stream.settings import Settings

_CALLS = re.compile(r'\s*\[\s*\{\s*"name":\s*"[^"]*",\s*"arguments":.*\]\s*\Z', re.DOTALL)


class _PairKeys(NamedTuple):
    """`is_loose` where one was found under another name than the shape's own or a flag's."""

    prompt: str
    answer: str
    is_loose: bool


class PairReader(FineTuningReader):
    def __init__(self, keys: tuple[str, ...], settings: Settings, model: Callable[[], ModelFacts]) -> None:
        super().__init__(keys, settings, model)
        self._passage_keys = frozenset(spellings.PASSAGE_KEYS) - self._ignored.keys

    def read(self, record: Record, met: set[str]) -> Parsed:
        found = self._found(record, has_turns=False)
        keys = self._pair_keys(found)
        preferred = self._preferred(found, keys) if found.beside and is_preference(found.beside) else None
        if preferred:
            met.add("preference")
        exchange = preferred or self._own(found, keys)
        refuse_unplaced_context(found.beside, exchange, has_turns=not isinstance(exchange.prompt, str))
        more = self._more_of_the_prompt(found, keys, exchange.prompt) if isinstance(exchange.prompt, str) else []
        leads_in = keys.prompt in ("prompt", self._settings.prompt_field)
        return self._parsed(found, exchange, met, is_preferred=bool(preferred), more=more, leads_in=leads_in)

    def _pair_keys(self, found: Found) -> _PairKeys:
        record, settings = found.record, self._settings
        own_prompt, own_answer = self._keys
        prompt, answer = usual = settings.prompt_field or own_prompt, settings.completion_field or own_answer
        if not settings.prompt_field and record.get(prompt) is None:
            prompt = next(iter(self._side_keys(record, spellings.QUESTION_KEYS, answer)), prompt)
        # A null answer beside the shape's own prompt is a gap, which no other field should fill.
        is_absent = answer not in record or (record[answer] is None and prompt != usual[0])
        if is_absent and not (settings.completion_field or first_key(found.beside, spellings.CHOSEN_KEYS)):
            answer = next(iter(self._side_keys(record, spellings.ANSWER_KEYS, prompt)), answer)
        return _PairKeys(prompt, answer, (prompt, answer) != usual)

    def _own(self, found: Found, keys: _PairKeys) -> Exchange:
        """The record's prompt and answer, whatever it may prefer to them."""
        record = found.record
        prompt, answer = self._prompt(record, keys.prompt), _stored_side(record, keys.answer, "--completion-field")
        if keys.is_loose:
            self._check_loose(record, keys)
        if isinstance(answer, str) and _CALLS.match(answer) and first_key(found.beside, spellings.TOOL_KEYS):
            return Exchange(prompt, self._turns.read([{"role": "tool_call", "content": answer}]))  # As in xLAM.
        # A text that only looks like turns stays text, unless the record is a conversation in any case.
        if asked := self._stored_turns(prompt) if isinstance(prompt, str) else prompt:
            if said := self._stored_turns(answer):
                return Exchange(asked, said)
            prompt = asked if isinstance(prompt, list) or self._strings.as_chat() else prompt
        return Exchange(prompt, self._text(answer) if isinstance(answer, str) else self._listed(answer, keys))

    def _preferred(self, found: Found, keys: _PairKeys) -> Exchange | None:
        """What `--train-on chosen` trains. None where the record's own answer stands."""
        beside = found.beside
        key = first_key(beside, spellings.CHOSEN_KEYS)
        try:
            own = self._own(found, keys)
        except BadRecord as error:
            if key is None or error.reason not in ("missing-field", "null-field"):
                raise
            own = None
        if self._settings.train_on not in ("chosen", "pairs"):
            self._check_own_answer_stands(own, beside)
            return None
        if key is None:
            return own
        chosen = self._side(beside, key)
        prompt = own.prompt if own else self._lone_prompt(found, keys.prompt)
        rejected = beside.get(first_key(beside, spellings.REJECTED_KEYS) or "")
        if repeat_prompt(prompt, [chosen, rejected]):
            chosen = chosen[len(prompt or "") :]
        return with_chosen(prompt, chosen, as_chat=self._strings.as_chat)

    def _more_of_the_prompt(self, found: Found, keys: _PairKeys, prompt: str) -> list[str]:
        """The texts that follow it."""
        record, beside, more = found.record, found.beside, self._input(found)
        fields = {key: beside[key] for key in spellings.CONTEXT_KEYS if key in beside and not (more and key == "input")}
        if keys.is_loose:
            fields |= {key: record[key] for key in sorted(self._passage_keys.intersection(record))}
        more += lacking(fields, tuple(fields), prompt, *more).values() if fields else ()
        return list(filter(None, more))

    def _input(self, found: Found) -> list[str]:
        """The `input`, if it follows the prompt even where that has the same words."""
        return []

    def _side_keys(self, record: Record, among: tuple[str, ...], taken: str) -> list[str]:
        return [key for key in side_keys(record, among, self._ignored.keys) if key != taken]

    def _check_loose(self, record: Record, keys: _PairKeys) -> None:
        """Names alone led to this pair, so nothing else in the record may look like a part of it."""
        if not self._settings.prompt_field:
            rivals = self._side_keys(record, spellings.QUESTION_KEYS, keys.answer)
            rivals = [key for key in rivals if key not in spellings.CONTEXT_KEYS]
            _check_nothing_rivals(record, keys.prompt, rivals, "--prompt-field")
        if not self._settings.completion_field:
            rivals = self._side_keys(record, spellings.ANSWER_KEYS, keys.prompt)
            _check_nothing_rivals(record, keys.answer, rivals, "--completion-field")
        sides = [value_at(record, key) for key in keys[:2]]
        for key in (*spellings.UNPLACED_KEYS, *spellings.CONTEXT_KEYS, *spellings.PASSAGE_KEYS):
            value = record.get(key)
            is_placed = key not in spellings.UNPLACED_KEYS and not isinstance(value, list | dict)
            if not (is_placed or key in keys or key in self._ignored.keys or value != value or is_within(value, sides)):
                raise unused(key, f"is in neither {keys.prompt!r} nor {keys.answer!r}; work it in with --prepare")

    def _prompt(self, record: Record, key: str) -> Side:
        prompt = _stored_side(record, key, "--prompt-field")
        return prompt if isinstance(prompt, str) else self._turns.read(prompt)

    def _listed(self, answer: list[Any], keys: _PairKeys) -> list[Message]:
        if keys.is_loose and answer and isinstance(answer[0], str) and not answer[0].lstrip().startswith("{"):
            advice = f"name one with --completion-field {keys.answer + '.0'!r}"
            raise BadRecord("ambiguous-fields", f"{keys.answer!r} is a list of answers; {advice}")
        return self._turns.read(answer)

    def _lone_prompt(self, found: Found, key: str) -> Side | None:
        """The prompt of a preference record that has no answer of its own."""
        record = found.record
        if isinstance(request := record.get("input"), dict) and "messages" in request:  # OpenAI's format.
            tool_keys = set(spellings.TOOL_KEYS) - self._ignored.keys
            found.beside.update({each: request[each] for each in tool_keys if request.get(each)})
            return self._turns.read(request["messages"])
        if not self._settings.prompt_field and record.get(key) is None:
            return None
        prompt = self._prompt(record, key)
        return (isinstance(prompt, str) and self._stored_turns(prompt)) or prompt


class CompletionReader(PairReader):
    """A record in `segments` is of this shape too."""

    def read(self, record: Record, met: set[str]) -> Parsed:
        is_in_segments = spellings.SEGMENTS_KEY in record and has_segments(record)
        if is_in_segments and not self._settings.field_paths and record.get("completion") is None:
            return read_segments(self._found(record, has_turns=False), self._settings, self._ignored, self._model)
        return super().read(record, met)


class AlpacaReader(PairReader):
    def _input(self, found: Found) -> list[str]:
        if "input" not in found.beside or found.record.get("instruction") is None:
            return []
        return [required({"input": number_as_text(found.beside["input"])}, "input", str)]


def _stored_side(record: Record, path: str, flag: str) -> Any:
    side = number_as_text(value_at(record, path, flag))
    return side if isinstance(side, str | list) else required(record, path, str, list, flag=flag)


def _check_nothing_rivals(record: Record, key: str, rivals: Iterable[str], flag: str) -> None:
    """Where the text under `key` was chosen by its name alone, any other that could be meant must be part of it."""
    for rival in rivals:
        if rival != key and not is_within(record[rival], [record[key]]):
            raise unused(rival, f"may be meant as well as {key!r}; name the right one with {flag}", "ambiguous-fields")
