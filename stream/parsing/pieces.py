"""Takes one stored turn apart into pieces: texts, reasoning, calls and results, each trained or not."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from stream.errors import BadRecord, excerpt
from stream.model.notices import Remark
from stream.model.records import Message
from stream.parsing import spellings
from stream.parsing.switches import cut_by_ranges, take_switch
from stream.parsing.tools import read_calls
from stream.parsing.values import first_key, plain_copy, unless_ignored, wrong_type

# LLaMA-Factory lets the text of a call turn hold reasoning, and tags around each call.
_TAGGED_CALLS = re.compile(r"\s*(?:<think>(?P<thought>.*?)</think>\s*)?(?P<calls>.*)", re.DOTALL)
_CALL_TAG = re.compile(r"</?tool_call>")
_MEDIA_KEYS = frozenset(spellings.MEDIA_KEYS)
_PLAIN_ROLES = {name: role for name, role in spellings.ROLES.items() if role != "call"}


class Piece(NamedTuple):
    """`value` is a string for "text" and "reasoning", a call for "call", and a tool's message for "result"."""

    kind: str
    value: Any
    is_trained: bool = True


@dataclass
class Turn:
    """`role` is a value of `spellings.ROLES`. `extras` are the keys that go to the template unread."""

    role: str
    pieces: list[Piece]
    extras: Message
    switch: bool | None = None
    # A reasoning item of OpenAI's Responses format is only the start of a turn.
    continues: bool = False


def refuse_media(holder: dict[str, Any]) -> None:
    if _MEDIA_KEYS.isdisjoint(holder):
        return
    for key in spellings.MEDIA_KEYS:
        if holder.get(key) and holder[key] != "[]":
            detail = f"{key!r} holds {excerpt(holder[key])}, and only text can be packed; {unless_ignored(key)}"
            raise BadRecord("non-text-content", detail)


def plain_messages(turns: list[Any]) -> list[Message] | None:
    """The quick way, for the usual turns: each is a role and a string."""
    messages = []
    for turn in turns:
        if type(turn) is not dict or len(turn) != 2:
            return None
        name, content = (turn["role"], turn.get("content")) if "role" in turn else (turn.get("from"), turn.get("value"))
        if type(content) is not str or type(name) is not str or name not in _PLAIN_ROLES:
            return None
        role = _PLAIN_ROLES[name]
        messages.append(turn if role == name and "role" in turn else {"role": role, "content": content})
    return messages


class TurnSplitter:
    """Fields in `ignored` are taken to be absent. What must be told is appended to `remarks`."""

    def __init__(self, ignored: Collection[str], remarks: list[Remark]) -> None:
        self._ignored = ignored
        self._remarks = remarks

    def split(self, stored: object) -> Turn:
        if not isinstance(stored, dict):
            raise wrong_type("a turn", "an object", stored)
        turn = self._present(plain_copy(stored))
        if plain := plain_messages([turn]):
            return Turn(plain[0]["role"], [Piece("text", plain[0]["content"])], {})
        refuse_media(turn)
        if (key := first_key(turn, spellings.ROLE_KEYS)) is None:
            return self._bare_part(turn)
        name = turn.pop(key)
        if not isinstance(name, str) or name not in spellings.ROLES:
            raise BadRecord("unknown-role", f"the role {excerpt(name)} is not one of {', '.join(spellings.ROLES)}")
        role, switch = spellings.ROLES[name], take_switch(turn, self._remarks)
        has_content = first_key(turn, (*spellings.CONTENT_KEYS, "function_calls")) is not None
        pieces = [*self._reasoning(turn), *self._content(turn, role), *self._calls(turn)]
        if not has_content and not (pieces and role in ("assistant", "call")):
            raise BadRecord("missing-field", f"it has no {'content' if key == 'role' else 'value'!r}")
        if role not in ("assistant", "call") and any(piece.kind == "call" for piece in pieces):
            raise BadRecord("wrong-type", f"only an assistant can call tools, and this is a {role} turn")
        for ranged, kind in spellings.RANGE_SWITCHES.items():
            if ranges := turn.pop(ranged, None):
                text = "".join(piece.value for piece in pieces if piece.kind == kind)
                pieces = [piece for piece in pieces if piece.kind != kind]
                pieces += [Piece(kind, *stretch) for stretch in cut_by_ranges(text, ranged, ranges)]
        return Turn(role, pieces, turn, switch)

    def _present(self, holder: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in holder.items() if value is not None and key not in self._ignored}

    def _bare_part(self, item: dict[str, Any]) -> Turn:
        """In OpenAI's Responses format, reasoning, calls and results stand among the turns with no role."""
        kind = spellings.PARTS.get(str(item.get("type")), ("text",))[0]
        if kind == "text":
            raise BadRecord("missing-field", "it has neither 'role' nor 'from'")
        role = {"reasoning": "assistant", "call": "call", "result": "tool"}[kind]
        return Turn(role, list(self._part(item)), {}, continues=kind == "reasoning")

    def _reasoning(self, turn: Message) -> list[Piece]:
        stored = {key: turn.pop(key) for key in spellings.REASONING_KEYS if key in turn}
        if not stored:
            return []
        key = next((key for key, value in stored.items() if value), next(iter(stored)))
        self._remarks += [
            ("field-unused", repr(other)) for other, each in stored.items() if each and each != stored[key]
        ]
        return self._texts(stored[key], repr(key), "reasoning")

    def _content(self, turn: Message, role: str) -> list[Piece]:
        keys = [key for key in spellings.CONTENT_KEYS if key in turn]
        if not keys:
            return []
        content = turn.pop(next((key for key in keys if turn[key]), keys[0]))
        self._remarks += [("field-unused", repr(key)) for key in keys if turn.pop(key, content) not in (content, "")]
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
        return [piece for part in content for piece in self._part(part)]

    def _calls(self, turn: Message) -> list[Piece]:
        spelled = [self._switched_calls(turn.pop(key)) for key in spellings.CALL_KEYS if key in turn]
        return next(filter(None, spelled), [])

    def _switched_calls(self, stored: Any) -> list[Piece]:
        calls = [self._present(call) for call in read_calls(stored)]
        if any(isinstance(call["function"]["arguments"], str) for call in calls):
            self._remarks.append(("arguments-not-json", ""))
        return [Piece("call", call, take_switch(call, self._remarks) is not False) for call in calls]

    def _part(self, stored: object) -> Iterator[Piece]:
        if not isinstance(stored, dict):
            raise wrong_type("a content part", "an object", stored)
        part = self._present(stored)
        if not isinstance(name := part.get("type"), str) or name not in spellings.PARTS:
            raise BadRecord("non-text-content", f"a content part has the type {excerpt(name)}, which is not text")
        (kind, keys), is_on = spellings.PARTS[name], take_switch(part, self._remarks) is not False
        key = next((key for key in keys if part.get(key)), first_key(part, keys))
        if kind == "call":
            pieces = self._switched_calls(part[key] if key else part)
        elif kind == "result":
            pieces = [Piece(kind, self._result(part, part[key] if key else ""))]
        else:
            pieces = self._texts(part[key] if key else None, f"a content part's {keys[0]!r}", kind)
        return (piece._replace(is_trained=is_on and piece.is_trained) for piece in pieces)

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
            message["tool_call_id"] = part[id_key]
        return {"role": "tool", **message, **({"name": part["name"]} if part.get("name") else {})}


def _is_parts(content: object) -> bool:
    """Tells typed parts from a tool's own JSON, in which "type" may mean anything."""

    def is_part(each: object) -> bool:
        if not isinstance(each, dict):
            return False
        name = str(each.get("type"))
        is_file = name in ("document", "file", "input_file") and first_key(
            each, ("source", "file", "file_id", "file_data")
        )
        return name in spellings.PARTS or name.removeprefix("input_") in spellings.MEDIA_KEYS or bool(is_file)

    return isinstance(content, list) and any(map(is_part, content))
