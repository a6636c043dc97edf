"""Reads a fine-tuning record. Whatever in it bears on what should be learned is used, refused or remarked on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stream.errors import BadRecord, excerpt
from stream.model.notices import Remark
from stream.model.records import Chat, Completion, Message, content_text
from stream.parsing import spellings
from stream.parsing.fields import Record, optional, required
from stream.parsing.pieces import refuse_media
from stream.parsing.preferences import (
    Exchange,
    Side,
    as_turns,
    at_last_question,
    before_answer,
    ends_in,
    repeat_prompt,
    with_chosen,
)
from stream.parsing.switches import is_on, weight_of
from stream.parsing.tools import drop_stray_nulls, read_tools
from stream.parsing.turns import TurnReader
from stream.parsing.values import (
    PRINTED_TURNS_ADVICE,
    first_key,
    is_printed_turns,
    plain_copy,
    unless_ignored,
    unpacked,
    wrong_type,
)
from stream.settings import Settings, Shape

_TURNS_KEYS = {"messages": "messages", "sharegpt": "conversations"}
_STORED_TURNS = re.compile(r'\s*(\[\s*)?\{\s*"(role|from|content|value)"')


class FineTuningReader:
    """`remarks` and `met` grow with each record read, the latter as `Batch.met` does."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ignored = frozenset(settings.ignore_fields or ())
        # A field that a flag names is the text, whatever it is called.
        named = {settings.prompt_field, settings.completion_field, settings.messages_field}
        self._meaningful = frozenset(spellings.RECORD_KEYS) - self._ignored - named
        self.remarks: list[Remark] = []
        self.met: set[str] = set()
        self._turns = TurnReader(self._ignored, self.remarks, trains_all=settings.train_on == "all")

    def read(self, record: Record, shape: Shape) -> Completion | Chat:
        if shape in _TURNS_KEYS and self._meaningful.isdisjoint(record):  # The usual case.
            messages = self._own_turns(record, shape, {})
            return Chat(messages) if messages else self._chat([], messages, {}, True)
        # pandas writes a missing value as NaN, which is unequal to itself.
        beside = {
            key: each for key, each in record.items() if key in self._meaningful and each is not None and each == each
        }
        switch_lists = self._judge(beside, shape) if beside else {}
        is_preference = first_key(beside, spellings.CHOSEN_KEYS + spellings.REJECTED_KEYS) is not None
        exchange = self._preferred(record, beside, shape, switch_lists) if is_preference else None
        prompt, answer = exchange or self._exchange(record, shape, switch_lists)
        self._remark_on_context(beside, shape, [prompt, answer])
        if isinstance(prompt, str) and isinstance(answer, str):
            self.met.add("string pair")
            if not self._settings.converts_to_chat:
                return self._plain(prompt, answer, beside, shape)
        # Those of a `history` are answers like any other, unless the record sets its prompt apart.
        trains_history = exchange is None and not (isinstance(prompt, list) and prompt)
        return self._chat(as_turns(prompt, "user"), as_turns(answer, "assistant"), beside, trains_history)

    def _judge(self, beside: Record, shape: Shape) -> dict[str, list[Any]]:
        """Raise if the record is not to be learned from. Gives the fields that hold a switch for each turn."""
        ratings = [key for key in spellings.RATING_KEYS if key in beside]
        for key in ratings + ["chosen"] * isinstance(beside.get("chosen"), bool):
            if weight_of(beside[key]) == 0:
                raise BadRecord("rated-false", f"{key!r} is {excerpt(beside[key])}; {unless_ignored(key)}", fault=False)
            if weight_of(beside[key]) != 1:
                self.remarks.append(("rating-not-applied", f"{key!r} is {excerpt(beside[key])}"))
        lists = {}
        for key in (key for key in spellings.RECORD_SWITCHES if key in beside):
            value = beside[key]
            if isinstance(value, list) and shape in _TURNS_KEYS:
                lists[key] = value
            elif weight_of(value) is None:
                self.remarks.append(("switch-not-applied", f"{key!r} is {excerpt(value)}"))
            elif not is_on(key, value, self.remarks):
                raise BadRecord("switched-off", f"{key!r} is {excerpt(value)}; {unless_ignored(key)}", fault=False)
        refuse_media(beside)
        return lists

    def _exchange(self, record: Record, shape: Shape, switch_lists: dict[str, list[Any]]) -> Exchange:
        settings = self._settings
        if shape in _TURNS_KEYS:
            return Exchange([], self._own_turns(record, shape, switch_lists))
        if shape == "alpaca":
            return Exchange(self._prompt(record, shape), required(record, "output", str))
        prompt = self._prompt(record, shape)
        answer = required(record, settings.completion_field or "completion", str, list, flag="--completion-field")
        _refuse_printed_turns(*([prompt] if settings.converts_to_chat else [prompt, answer]))
        # A text that only looks like turns stays text, unless the record is a conversation in any case.
        if asked := self._stored_turns(prompt) if isinstance(prompt, str) else prompt:
            if said := self._stored_turns(answer):
                return Exchange(asked, said)
            prompt = asked if settings.converts_to_chat else prompt
        return Exchange(prompt, answer if isinstance(answer, str) else self._turns.read(answer))

    def _own_turns(self, record: Record, shape: Shape, switch_lists: dict[str, list[Any]]) -> list[Message]:
        key = self._settings.messages_field or _TURNS_KEYS[shape]
        if type(stored := record.get(key)) is not list:
            stored = required(record, key, list, str, flag="--messages-field")
        return self._turns.read(stored, switch_lists)

    def _prompt(self, record: Record, shape: Shape) -> Side:
        if shape == "alpaca":
            more = None if "input" in self._ignored else optional(record, "input", str)
            separator = "\n" if self._settings.converts_to_chat else "\n\n"
            return separator.join(filter(None, [required(record, "instruction", str), more]))
        prompt = required(record, self._settings.prompt_field or "prompt", str, list, flag="--prompt-field")
        return prompt if isinstance(prompt, str) else self._turns.read(prompt)

    def _stored_turns(self, stored: Any) -> list[Message] | None:
        """The turns of a list, of one object, or of either as a JSON string. None for any other text."""
        if not isinstance(stored, str):
            return self._turns.read(stored if isinstance(stored, list) else [stored])
        if _STORED_TURNS.match(stored):
            with suppress(BadRecord):
                return self._stored_turns(unpacked(stored, ""))
        return None

    def _preferred(
        self, record: Record, beside: Record, shape: Shape, switch_lists: dict[str, list[Any]]
    ) -> Exchange | None:
        """What `--train-on chosen` trains. None where the record's own answer stands."""
        key = first_key(beside, spellings.CHOSEN_KEYS)
        if key and not isinstance(beside[key], str | list | dict):
            return None
        try:
            own = self._exchange(record, shape, switch_lists)
        except BadRecord as error:
            if key is None or error.reason not in ("missing-field", "null-field") or shape in _TURNS_KEYS:
                raise
            own = None
        if self._settings.train_on != "chosen":
            if key and not (own and self._stands(own.answer, beside, key, shape)):
                detail = f"it is a preference record, whose answer lies only in {key!r}; --train-on chosen trains that"
                raise BadRecord("preference-pair", f"{detail}, and {unless_ignored(key)}")
            return None
        self.met.add("preference")
        turns = as_turns(own.answer, "assistant") if own and shape in _TURNS_KEYS else None
        if key is None:
            return own if turns is None else at_last_question(turns)
        chosen = self._side(beside, key)
        if turns is not None:
            prompt: Side | None = before_answer(turns, chosen)
        else:
            prompt = own.prompt if own else self._lone_prompt(record, beside, shape)
        rejected = beside.get(first_key(beside, spellings.REJECTED_KEYS) or "")
        if repeat_prompt(prompt, [chosen, rejected]):
            self.remarks.append(("prompt-repeated", ""))
            chosen = chosen[len(prompt or "") :]
        return with_chosen(prompt, chosen, as_chat=self._settings.converts_to_chat)

    def _stands(self, answer: Side, beside: Record, key: str, shape: Shape) -> bool:
        """Whether a preference record's own answer may be trained, as it would be without the field `key`."""
        settings, rejected = self._settings, first_key(beside, spellings.REJECTED_KEYS)
        if [turn["role"] for turn in as_turns(answer, "assistant")[-1:]] != ["assistant"]:
            return False
        # A flag that names the answer settles it, and so does an answer that nothing is set against.
        if settings.completion_field or settings.messages_field in spellings.REJECTED_KEYS or not rejected:
            return True
        if ends_in(answer, self._side(beside, key)):
            return True
        if shape in _TURNS_KEYS or ends_in(answer, self._side(beside, rejected)):
            return False
        self.remarks.append(("field-unused", f"--train-on chosen would use {key!r}"))
        return True

    def _side(self, beside: Record, key: str) -> Side:
        with _naming(key):
            if self._settings.train_on == "chosen":
                _refuse_printed_turns(beside[key])
            turns = self._stored_turns(beside[key])
        return beside[key] if turns is None else turns

    def _lone_prompt(self, record: Record, beside: Record, shape: Shape) -> Side | None:
        if isinstance(request := record.get("input"), dict) and "messages" in request:  # OpenAI's format.
            beside.update({key: request[key] for key in spellings.TOOL_KEYS if request.get(key)})
            return self._turns.read(request["messages"])
        if shape == "completion" and not self._settings.prompt_field and record.get("prompt") is None:
            return None
        prompt = self._prompt(record, shape)
        return (isinstance(prompt, str) and self._stored_turns(prompt)) or prompt

    def _remark_on_context(self, beside: Record, shape: Shape, sides: list[Side]) -> None:
        """Data sets often keep the raw fields from which they made the prompt, so only text that is absent counts."""
        for key in spellings.CONTEXT_KEYS:
            if (
                isinstance(value := beside.get(key), str)
                and value not in ("on", "off")
                and (shape, key) != ("alpaca", "input")
            ):
                turns = (turn for side in sides for turn in as_turns(side, "user"))
                texts = (text for turn in turns for text in (content_text(turn), turn.get("reasoning", "")))
                if value.strip() and not any(value.strip() in text for text in texts):
                    self.remarks.append(("field-unused", repr(key)))

    def _plain(self, prompt: str, answer: str, beside: Record, shape: Shape) -> Completion:
        context = (*spellings.SYSTEM_KEYS, spellings.HISTORY_KEY, *spellings.TOOL_KEYS, spellings.VARIABLES_KEY)
        unused = [key for key in context if beside.get(key) and beside[key] != "[]"]
        if shape == "alpaca":
            if spellings.HISTORY_KEY in unused:
                raise BadRecord("wrong-type", "an Alpaca record with a 'history' is a conversation; pass --as-chat")
            prompt = "".join(f"{part}\n\n" for part in (optional(beside, "system", str), prompt) if part)
            unused = [key for key in unused if key != "system"]
        if unused:
            self.remarks.append(("field-unused", f"--as-chat would use {', '.join(map(repr, unused))}"))
        return Completion(prompt, answer)

    def _chat(self, prompt: list[Message], answer: list[Message], beside: Record, trains_history: bool) -> Chat:
        messages = prompt + answer
        if not messages:
            raise BadRecord("empty-conversation", "the conversation has no turns", fault=False)
        if not beside:
            return Chat(messages, None, 0 if trains_history else len(prompt))
        opened = int(messages[0]["role"] == "system")
        history = self._history(beside)
        if messages[opened : opened + len(history)] != history != messages[: len(history)]:
            messages[opened:opened] = history
        messages[:0] = self._system(beside, messages[0])
        tools = next(filter(None, (read_tools(beside[key], key) for key in spellings.TOOL_KEYS if key in beside)), None)
        variables = _variables(beside)
        tools = tools or read_tools(variables.pop("tools", None))
        if tools:
            drop_stray_nulls(messages, tools)
        return Chat(messages, tools, 0 if trains_history else len(messages) - len(answer), variables or None)

    def _history(self, beside: Record) -> list[Message]:
        key = spellings.HISTORY_KEY
        stored = beside.get(key)
        if not isinstance(stored, list) and not (isinstance(stored, str) and stored.lstrip().startswith("[")):
            self.remarks += [("field-unused", f"{key!r} is no list of turns")] if stored else []
            return []
        with _naming(key):
            return self._turns.read(stored)

    def _system(self, beside: Record, first: Message) -> list[Message]:
        key = next((key for key in spellings.SYSTEM_KEYS if beside.get(key)), None)
        if key is None:
            return []
        others = [other for other in spellings.SYSTEM_KEYS if beside.get(other) not in (None, "", beside[key])]
        self.remarks += [("field-unused", f"{other!r} differs from {key!r}, which is used") for other in others]
        if not isinstance(beside[key], str | list):
            raise wrong_type(repr(key), "a string", beside[key])
        system = self._turns.read([{"role": "system", "content": beside[key]}])
        if first["role"] != "system":
            return system
        if content_text(first).strip() != content_text(system[0]).strip():
            self.remarks.append(("field-unused", f"{key!r} differs from the system turn, which is used"))
        return []


def _refuse_printed_turns(*sides: Any) -> None:
    if all(map(is_printed_turns, sides)):
        raise BadRecord("invalid-json", f"{PRINTED_TURNS_ADVICE}: {excerpt(sides[0])}")


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except BadRecord as error:
        raise BadRecord(error.reason, f"in {key!r}, {error.detail}; {unless_ignored(key)}", fault=error.fault) from None


def _variables(beside: Record) -> dict[str, Any]:
    key = spellings.VARIABLES_KEY
    stored = plain_copy(unpacked(beside[key], repr(key))) if key in beside else None
    if not isinstance(stored, dict | None):
        raise wrong_type(repr(key), "an object", stored)
    variables = {key: beside[key] for key in spellings.VARIABLE_KEYS if key in beside} | (stored or {})
    return {name: value for name, value in variables.items() if value is not None}
