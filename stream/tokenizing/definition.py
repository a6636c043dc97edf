"""A tokenizer.json, read just far enough to choose an engine and to switch off what would cut, pad or vary."""

from dataclasses import dataclass
from typing import Any

import msgspec

_NULL = msgspec.Raw(b"null")


class AddedToken(msgspec.Struct, gc=False):
    content: str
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
        parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        model = msgspec.json.decode(parts.pop("model", _NULL), type=dict[str, msgspec.Raw])
        if "dropout" in model:
            model["dropout"] = _NULL
        return cls(parts | {"truncation": _NULL, "padding": _NULL}, model)

    def part(self, name: str) -> Any:
        return msgspec.json.decode(self.parts.get(name, _NULL))

    def added_tokens(self) -> list[AddedToken]:
        return msgspec.json.decode(self.parts.get("added_tokens", _NULL), type=list[AddedToken] | None) or []

    def pre_tokenizers(self) -> list[str]:
        """The types of the pre-tokenizers, in order."""
        top = self.part("pre_tokenizer")
        return [step.get("type") for step in top.get("pretokenizers", [top])] if top else []

    def to_json(self) -> str:
        return msgspec.json.encode({**self.parts, "model": self.model}).decode()
