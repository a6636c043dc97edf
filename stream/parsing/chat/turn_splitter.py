"""Takes one stored turn apart into its pieces."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from stream.errors import BadRecord, excerpt
from stream.model.records import Message
from stream.parsing import spellings
from stream.parsing.chat.tool_calls import read_calls
from stream.parsing.chat.turn import ANSWER_ROLES, Piece, Turn
from stream.parsing.fields import first_key, number_as_text, refuse_media, unused, wrong_type
from stream.parsing.ignored_fields import Ignored, either_of, present
from stream.parsing.nested_json import plain_copy, unpacked
from stream.parsing.switches import Switch, cut_by_ranges, read_switch, take_switches

# LLaMA-Factory lets the text of a call turn hold reasoning, and tags around each call.
_TAGGED_CALLS = re.compile(r"\s*(?:<think>(?P<thought>.*?)</think>\s*)?(?P<calls>.*)", re.DOTALL)
_CALL_TAG = re.compile(r"</?tool_call>")
_CONTENT_KEYS = (*spellings.CONTENT_KEYS, *spellings.SPARE_CONTENT_KEYS, "function_calls", spellings.RESULTS_KEY)
_MAY_BE_LEFT_OUT = (*spellings.TOOL_KEYS, *spellings.REASONING_KEYS, spellings.DETAILS_KEY)
_FILE_TYPES, _FILE_KEYS = ("document", "file", "input_file"), ("source", "file", "file_id", "file_data")
_TIES = (spellings.RESULT_ID, "name")
_PLAIN_ROLES = {
    spelled: role for name, role in spellings.ROLES.items() if role != "call" for spelled in (name, name.capitalize())
}


def plain_messages(turns: list[Any]) -> list[Message] | None:
    """The quick way, for the usual turns: each is a role and a string, and no two answers follow each other."""
    messages, role = [], None
    for turn in turns:
        if type(turn) is not dict or len(turn) != 2:
            return None
        name, content = (turn["role"], turn.get("content")) if "role" in turn else (turn.get("from"), turn.get("value"))
        if type(content) is not str or type(name) is not str or name not in _PLAIN_ROLES:
            return None
        if role == (role := _PLAIN_ROLES[name]) == "assistant":
            return None
        messages.append(turn if role == name and "role" in turn else {"role": role, "content": content})
    return messages


def plain_turn(stored: object, ignored: Ignored) -> Turn | None:
    """The quick way for one turn: a role and a string, and for a tool's result what ties it to its call."""
    if type(stored) is not dict:
        return None
    name, content = stored.get("role", stored.get("from")), stored.get("content", stored.get("value"))
    if type(content) is not str or type(name) is not str or (role := _PLAIN_ROLES.get(name)) is None:
        return None
    ties = {}
    if len(stored) > 2 and role == "tool":
        ties = {key: tie for key in _TIES if type(tie := stored.get(key)) is str and key not in ignored.in_prompts}
    return Turn(role, [Piece("text", content)], ties) if len(stored) == 2 + len(ties) else None


def split_turn(stored: object, ignored: Ignored, *, weighs: bool) -> Turn:
    if not isinstance(stored, dict):
        raise wrong_type("a turn", "an object", stored)
    turn = present(plain_copy(stored), ignored.keys)
    if plain := plain_turn(turn, ignored):
        return plain
    key = first_key(turn, spellings.ROLE_KEYS)
    role = _role_named(turn.pop(key)) if key else _role_of_part(turn)
    splitter = _Splitter(ignored.keys if role in ANSWER_ROLES else ignored.in_prompts, weighs)
    if key is None:
        return splitter.bare_part(turn, role)
    # A turn that holds nothing but what the user leaves out is no faulty one.
    has_content = first_key(turn, _CONTENT_KEYS) or first_key(stored, _MAY_BE_LEFT_OUT)
    if not (has_content or (role in ANSWER_ROLES and _has_calls(turn))):
        raise BadRecord("missing-field", f"it has no {'value' if key == 'from' else 'content'!r}")
    return splitter.turn(turn, role)


def _has_calls(turn: Message) -> bool:
    return any(read_calls(turn.get(key)) for key in spellings.CALL_KEYS)


def _role_named(name: object) -> str:
    if not isinstance(name, str) or (role := spellings.ROLES.get(name.strip().lower())) is None:
        raise BadRecord("unknown-role", f"the role {excerpt(name)} is not one of {', '.join(spellings.ROLES)}")
    return role


def _role_of_part(item: Message) -> str:
    """In OpenAI's Responses format, reasoning, calls and results stand among the turns with no role."""
    kind = spellings.PARTS.get(str(item.get("type")), ("text",))[0]
    if kind == "text":
        raise BadRecord("missing-field", "it has no 'role' or 'from', nor a question with its answer")
    return {"reasoning": "assistant", "call": "call", "result": "tool"}[kind]


class _Splitter:
    """Takes one turn apart. Fields in `ignored` are taken to be absent."""

    def __init__(self, ignored: frozenset[str], weighs: bool) -> None:
        self._ignored = ignored
        self._weighs = weighs
        self._drops_reasoning = spellings.REASONING in ignored
        self._switches: list[Switch] = []

    def bare_part(self, item: Message, role: str) -> Turn:
        refuse_media(present(item, self._ignored))
        return Turn(role, list(self._part(item)), {}, self._switches)

    def turn(self, stored: Message, role: str) -> Turn:
        rest = present(stored, self._ignored)
        refuse_media(rest)
        weight = self._weight(rest)
        if (own := spellings.REASONING_WEIGHT_KEY) in rest:
            rest[own] = weight * read_switch(own, rest[own], weighs=self._weighs).weight
        thoughts, said, calls = self._reasoning(rest), self._content(rest, role), self._calls(rest)
        if results := self._results(rest):
            said, calls = [*calls, *results, *(piece for piece in said if piece.value)], []
        turn = Turn(role, [*thoughts, *said, *calls], rest)
        if role not in ANSWER_ROLES and turn.has("call"):
            raise BadRecord("wrong-type", f"only an assistant can call tools, and this is a {role} turn")
        for ranged, kind in spellings.RANGE_SWITCHES.items():
            if (ranges := rest.pop(ranged, None)) and not (kind == "reasoning" and self._drops_reasoning):
                stretches = cut_by_ranges(turn.text_of(kind), ranged, ranges)
                turn.pieces = [piece for piece in turn.pieces if piece.kind != kind]
                turn.pieces += [Piece(kind, *stretch) for stretch in stretches]
                self._switches += [Switch(ranged, is_trained) for _, is_trained in stretches]
        if spellings.REASONING_CHANNEL in rest.items():
            del rest[spellings.REASONING_CHANNEL[0]]
            turn.pieces = [piece._replace(kind="reasoning") if piece.kind == "text" else piece for piece in turn.pieces]
        if self._drops_reasoning:
            turn.pieces = [piece for piece in turn.pieces if piece.kind != "reasoning"]
        if weight != 1:
            turn.scale(weight)
        turn.switches = self._switches
        return turn

    def _weight(self, holder: Message) -> float:
        self._switches += (switches := take_switches(holder, weighs=self._weighs))
        return math.prod(switch.weight for switch in switches)

    def _reasoning(self, turn: Message) -> list[Piece]:
        spelled = {
            key: self._texts(turn.pop(key), repr(key), "reasoning") for key in spellings.REASONING_KEYS if key in turn
        }
        if spellings.DETAILS_KEY in turn:
            spelled[spellings.DETAILS_KEY] = _details(turn.pop(spellings.DETAILS_KEY))
        if len(spelled) < 2:
            return next(iter(spelled.values()), [])
        # Servers join the parts with one separator or another.
        key = _agreed({key: "".join("".join(each.value for each in spelled[key]).split()) for key in spelled})
        return spelled[key] if key else []

    def _content(self, turn: Message, role: str) -> list[Piece]:
        keys = [key for key in spellings.CONTENT_KEYS if key in turn]
        keys = keys or [key for key in spellings.SPARE_CONTENT_KEYS if key in turn][:1]
        stored = {key: number_as_text(turn.pop(key)) for key in keys}
        if (key := _agreed(stored)) is None:
            return []
        content = stored[key]
        if role == "call" and isinstance(content, str) and (tagged := _TAGGED_CALLS.fullmatch(content)):
            thought = [Piece("reasoning", tagged["thought"].strip())] if tagged["thought"] else []
            calls = _CALL_TAG.split(tagged["calls"]) if tagged["calls"].startswith("<") else [tagged["calls"]]
            return thought + [piece for call in calls for piece in self._switched_calls(call)]
        if role == "call" and not _is_parts(content):
            return self._switched_calls(content)
        if role == "tool" and not isinstance(content, str) and not _is_parts(content):
            return [Piece("text", json.dumps(content, ensure_ascii=False))]
        if isinstance(content, str):
            return [Piece("text", content)]
        if not isinstance(content, list):
            raise wrong_type("the content", "a string or a list of typed parts", content)
        return [piece for part in content for piece in self._part(part)] or [Piece("text", "")]

    def _calls(self, turn: Message) -> list[Piece]:
        spelled = {key: self._switched_calls(turn.pop(key)) for key in spellings.CALL_KEYS if key in turn}
        key = _agreed({key: [call.value["function"] for call in calls] for key, calls in spelled.items()})
        return spelled[key] if key else []

    def _results(self, turn: Message) -> list[Piece]:
        if spellings.RESULTS_KEY not in turn:
            return []
        stored = unpacked(turn.pop(spellings.RESULTS_KEY), repr(spellings.RESULTS_KEY)) or []
        if not isinstance(stored, list) or not all(isinstance(each, dict) for each in stored):
            raise wrong_type(repr(spellings.RESULTS_KEY), "a list of objects", stored)
        return [piece for each in stored for piece in self._part(each | {"type": "tool_response"})]

    def _switched_calls(self, stored: Any) -> list[Piece]:
        calls = [present(call, self._ignored) for call in read_calls(stored)]
        return [Piece("call", call, self._weight(call)) for call in calls]

    def _part(self, stored: object) -> Iterator[Piece]:
        if not isinstance(stored, dict):
            raise wrong_type("a content part", "an object", stored)
        part = present(stored, self._ignored)
        if not isinstance(name := part.get("type"), str) or name not in spellings.PARTS:
            raise BadRecord("non-text-content", f"a content part has the type {excerpt(name)}, which is not text")
        kind, keys = spellings.PARTS[name]
        if kind == "reasoning" and self._drops_reasoning:
            return iter(())
        weight = self._weight(part)
        key = next((key for key in keys if part.get(key)), first_key(part, keys))
        if kind == "call":
            pieces = self._switched_calls(part[key] if key else part)
        elif kind == "result":
            pieces = [Piece(kind, self._result(part, part[key] if key else ""))]
        else:
            pieces = self._texts(part[key] if key else None, f"a content part's {keys[0]!r}", kind)
        return (piece._replace(weight=weight * piece.weight) for piece in pieces)

    def _texts(self, stored: object, name: str, kind: str) -> list[Piece]:
        """Reasoning and results may themselves be lists of text parts."""
        if isinstance(stored, str):
            return [Piece(kind, stored)]
        pieces = [piece for part in stored for piece in self._part(part)] if isinstance(stored, list) else None
        if pieces is None or not all(isinstance(piece.value, str) for piece in pieces):
            raise wrong_type(name, "a string", stored)
        return [piece._replace(kind=kind) for piece in pieces]

    def _result(self, part: Message, content: Any) -> Message:
        if "value" in part and isinstance(content, dict) and "content" in content:  # As axolotl nests it.
            part, content = content, content["content"]
        if _is_parts(content):
            content = "".join(piece.value for piece in self._texts(content, "a tool's result", "text"))
        message = {"content": content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)}
        if id_key := first_key(part, spellings.CALL_ID_KEYS):
            message["id" if id_key == "id" else spellings.RESULT_ID] = part[id_key]
        return {"role": "tool", **message, **({"name": part["name"]} if part.get("name") else {})}


def _agreed(spelled: dict[str, Any]) -> str | None:
    """The key to read, of several that spell one thing. Those that are not empty must hold the same."""
    if len(spelled) < 2:
        return next(iter(spelled), None)
    first, *others = [key for key, value in spelled.items() if value] or [next(iter(spelled), "")]
    for other in others:
        if spelled[other] != spelled[first]:
            named = either_of(first, other)
            raise unused(named, f"differs from {first if named == other else other!r}, and a turn holds only one")
    return first or None


def _details(stored: Any) -> list[Piece]:
    parts = unpacked(stored, repr(spellings.DETAILS_KEY)) or []
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise unused(spellings.DETAILS_KEY, "is no list of parts")
    for key in spellings.DETAIL_TEXT_KEYS:
        if texts := [part[key] for part in parts if isinstance(part.get(key), str) and part[key]]:
            return [Piece("reasoning", text) for text in texts]
    return []


def _is_parts(content: object) -> bool:
    """Tells typed parts from a tool's own JSON, in which "type" may mean anything."""

    def is_part(each: object) -> bool:
        if not isinstance(each, dict):
            return False
        name = str(each.get("type"))
        is_file = name in _FILE_TYPES and first_key(each, _FILE_KEYS)
        return name in spellings.PARTS or name.removeprefix("input_") in spellings.MEDIA_KEYS or bool(is_file)

    return isinstance(content, list) and any(map(is_part, content))
