"""Makes a conversation of a record's turns and what stands beside them: a system text, a history, tools, variables."""

from typing import Any

from stream.errors import BadRecord
from stream.model.records import OPENING_ROLES, Chat, Message, content_text
from stream.parsing import spellings
from stream.parsing.chat.exchange import Exchange, as_turns, texts_in
from stream.parsing.chat.tool_lists import gathered_tools, restore_arguments
from stream.parsing.chat.tool_results import tie_results
from stream.parsing.chat.turn_reader import TurnReader
from stream.parsing.fields import Record, is_within, naming, unused, wrong_type
from stream.parsing.ignored_fields import Ignored, present
from stream.parsing.nested_json import plain_copy, unpacked

_TOOL_KEYS = frozenset(spellings.TOOL_KEYS)


class ChatMaker:
    def __init__(self, turns: TurnReader, ignored: Ignored) -> None:
        self._turns = turns
        self._ignored = ignored.keys

    def chat(self, exchange: Exchange, beside: Record, *, trains_history: bool) -> Chat:
        prompt, answer = as_turns(exchange.prompt, "user"), as_turns(exchange.answer, "assistant")
        messages = prompt + answer
        if not messages:
            raise BadRecord("empty-conversation", "the conversation has no turns", fault=False)
        if [turn["role"] for turn in messages[-2:]] == ["user", "user"]:
            detail = "the conversation ends in two user turns, so its answer is missing or has the wrong role"
            raise BadRecord("no-answer", f"{detail}; mend it with --prepare, or pass --on-error skip")
        tools, variables = [(key, beside[key]) for key in spellings.TOOL_KEYS if key in beside], {}
        if beside:
            opened = int(messages[0]["role"] == "system")
            history = self._history(beside)
            if messages[opened : opened + len(history)] != history != messages[: len(history)]:
                messages[opened:opened] = history
            variables = self._variables(beside)
            tools += [(spellings.TOOLS, variables.pop(spellings.TOOLS))] if spellings.TOOLS in variables else []
        if in_turns := [(key, turn[key]) for turn in messages if len(turn) > 2 for key in turn if key in _TOOL_KEYS]:
            tools, messages, answer = tools + in_turns, _without_tools(messages), _without_tools(answer)
        if system := self.system(beside, messages):
            messages.insert(0, system)
        messages = tie_results(messages, by_id=spellings.RESULT_ID not in self._ignored)
        if listed := gathered_tools(tools):
            restore_arguments(messages, listed)
            listed = None if _are_described(listed, messages[0]) else listed
        return Chat(messages, listed, 0 if trains_history else len(messages) - len(answer), variables or None)

    def system(self, beside: Record, messages: list[Message]) -> Message | None:
        """The system turn that `messages` lack."""
        own = messages[0] if messages and messages[0]["role"] == "system" else None
        system = None
        for key in (key for key in spellings.SYSTEM_KEYS if beside.get(key)):
            # Under this name, data sets also keep what they made the question from.
            if key == "instructions" and is_within(beside[key], texts_in(messages)):
                continue
            if not isinstance(beside[key], str | list):
                raise unused(key, "is no text")
            with naming(key):
                [turn, *_] = self._turns.read([{"role": "system", "content": beside[key]}])
            if (first := own or system) is None:
                system = turn
            elif not is_within(content_text(turn), [content_text(first)]):
                raise unused(key, "differs from the system text that the record has already")
        return system

    def _history(self, beside: Record) -> list[Message]:
        key = spellings.HISTORY_KEY
        if not (stored := beside.get(key)):
            return []
        if not isinstance(stored, list) and not (isinstance(stored, str) and stored.lstrip().startswith("[")):
            raise unused(key, "is no list of turns or pairs")
        with naming(key):
            return self._turns.read(stored)

    def _variables(self, beside: Record) -> dict[str, Any]:
        key = spellings.VARIABLES_KEY
        stored = plain_copy(unpacked(beside[key], repr(key))) if key in beside else None
        if not isinstance(stored, dict | None):
            raise wrong_type(repr(key), "an object", stored)
        variables = {key: beside[key] for key in spellings.VARIABLE_KEYS if key in beside} | (stored or {})
        return present(variables, self._ignored)


def _are_described(tools: list[Message], first: Message) -> bool:
    """Whether a system turn lists the tools already, as in Hermes' data. A template would print them again."""
    block = content_text(first).partition("<tools>")[2] if first["role"] == "system" else ""
    return bool(block) and all(str(tool.get("function", tool).get("name")) in block for tool in tools)


def _without_tools(turns: list[Message]) -> list[Message]:
    """A turn that is there only to hold tools goes with them."""
    return [
        {key: value for key, value in turn.items() if key not in _TOOL_KEYS}
        for turn in turns
        if _TOOL_KEYS.isdisjoint(turn) or turn["content"] or turn["role"] not in OPENING_ROLES
    ]
