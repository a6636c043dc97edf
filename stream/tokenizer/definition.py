"""A tokenizer.json, read just far enough to choose an engine and to switch off what would cut, pad or vary."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

METASPACE = "▁"  # How SentencePiece vocabularies write a space.
_NULL = msgspec.Raw(b"null")


class AddedToken(msgspec.Struct, gc=False):
    content: str
    id: int = 0
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class Definition:
    """The top-level parts of a tokenizer.json, and those of its model, still encoded."""

    parts: dict[str, msgspec.Raw]
    model: dict[str, msgspec.Raw]

    @classmethod
    def parse(cls, text: bytes) -> "Definition":
        # Most of a stored file is indentation, which every later step would copy and skip again.
        parts = msgspec.json.decode(msgspec.json.format(text, indent=-1), type=dict[str, msgspec.Raw])
        model = msgspec.json.decode(parts.pop("model", _NULL), type=dict[str, msgspec.Raw])
        if "dropout" in model:
            model["dropout"] = _NULL
        return cls(parts | {"truncation": _NULL, "padding": _NULL}, model)

    def with_added(self, tokens: list[AddedToken]) -> "Definition":
        return self.with_part("added_tokens", (self.part("added_tokens") or []) + tokens) if tokens else self

    def stripping_as(self, declared: list[AddedToken]) -> "Definition":
        """With each added token taking in the whitespace beside it as its namesake among the `declared` does."""
        wanted, stored = {token.content: token for token in declared}, self.added_tokens()
        pairs = ((token, wanted.get(token.content, token)) for token in stored)
        added = [msgspec.structs.replace(token, lstrip=like.lstrip, rstrip=like.rstrip) for token, like in pairs]
        return self if added == stored else self.with_part("added_tokens", added)

    def with_part(self, name: str, value: object) -> "Definition":
        return Definition(self.parts | {name: msgspec.Raw(msgspec.json.encode(value))}, self.model)

    def part(self, name: str) -> Any:
        return msgspec.json.decode(self.parts.get(name, _NULL))

    def model_option(self, name: str) -> Any:
        return msgspec.json.decode(self.model.get(name, _NULL))

    def added_tokens(self) -> list[AddedToken]:
        return msgspec.json.decode(self.parts.get("added_tokens", _NULL), type=list[AddedToken] | None) or []

    @cached_property
    def largest_model_id(self) -> int:
        """Ids may have gaps, so counting tokens would not do."""
        vocab = msgspec.json.decode(self.model["vocab"], type=dict[str, int] | list[msgspec.Raw])
        return len(vocab) - 1 if isinstance(vocab, list) else max(vocab.values(), default=0)

    def model_ids(self) -> dict[str, int]:
        vocab = msgspec.json.decode(self.model["vocab"])
        return vocab if isinstance(vocab, dict) else {piece: number for number, (piece, _) in enumerate(vocab)}

    def has_more_merges_than(self, count: int) -> bool:
        """About. Each merge has these bytes once: between its two strings, or after its one."""
        return bytes(self.model["merges"]).count(b'","') > count

    def normalizer_steps(self) -> list[dict[str, Any]]:
        return _steps(self.part("normalizer"), "normalizers")

    def pre_tokenizer_steps(self) -> list[dict[str, Any]]:
        return _steps(self.part("pre_tokenizer"), "pretokenizers")

    def pre_tokenizers(self) -> list[str]:
        """The types of the pre-tokenizers, in order."""
        top = self.part("pre_tokenizer")
        return [step.get("type") for step in top.get("pretokenizers", [top])] if top else []

    def with_merges_as_strings(self) -> "Definition":
        """The older form, `"a b"` for `["a", "b"]`, where it can say the same. fastokens needs less memory for it."""
        merges = bytes(self.model.get("merges", _NULL))
        # In that form a space ends the first token, and tokenizers skips what looks like the header of a merges.txt.
        if merges.startswith(b'["') and b'"#version' in merges:
            heeded = [each for each in msgspec.json.decode(merges) if not each.startswith("#version")]
            return Definition(self.parts, self.model | {"merges": msgspec.Raw(msgspec.json.encode(heeded))})
        if not merges.startswith(b'[["') or any(part in merges for part in (b" ", b"\\u0020", b"#version")):
            return self
        # No token holds a space, so those that are put after the commas cannot be mistaken.
        strings = msgspec.json.format(merges, indent=0).replace(b'"], ["', b'","').replace(b'", "', b" ")
        return Definition(self.parts, self.model | {"merges": msgspec.Raw(memoryview(strings)[1:-1])})

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(msgspec.json.encode([self.parts, [(key, len(raw)) for key, raw in self.model.items()]]))
        for raw in self.model.values():
            digest.update(raw)
        return digest.hexdigest()

    def to_json(self) -> str:
        return msgspec.json.encode({**self.parts, "model": self.model}).decode()


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if not component:
        return []
    return [step for inner in component[key] for step in _steps(inner, key)] if key in component else [component]
