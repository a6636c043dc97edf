"""The normalize stage: `str -> str` steps that keep no alignments, and equal those of `tokenizers`."""

import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from operator import methodcaller
from typing import Any

from msgspec.structs import replace

from stream.errors import SettingsError
from stream.model.batches import Batch
from stream.model.records import REASONING_FIELDS, Chat, Completion, Pair
from stream.parsing.token_finder import TokenFinder
from stream.settings import Settings

# Unicode's White_Space. Python's own idea of it also takes in U+001C to U+001F.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


def _lowercase(text: str) -> str:
    # `tokenizers` lowers each character alone, so it never makes a final sigma.
    return text.replace("Σ", "σ").lower()


@cache
def _marks() -> dict[int, None]:
    return dict.fromkeys(code for code in range(sys.maxunicode + 1) if unicodedata.category(chr(code))[0] == "M")


def _strip_accents(text: str) -> str:
    return text if text.isascii() else text.translate(_marks())


_STEPS: dict[str, Callable[[str], str]] = {
    "nfc": partial(unicodedata.normalize, "NFC"),
    "nfd": partial(unicodedata.normalize, "NFD"),
    "nfkc": partial(unicodedata.normalize, "NFKC"),
    "nfkd": partial(unicodedata.normalize, "NFKD"),
    "lowercase": _lowercase,
    "strip-accents": _strip_accents,
    "strip": methodcaller("strip", _WHITE_SPACE),
}


def _map_text(chat: Chat, change: Callable[[str], str]) -> Chat:
    """Apply `change` to contents, text parts and reasoning. Tools and calls are structure, and stay as they are."""

    def changed(key: str, value: Any) -> Any:
        if key != "content" and key not in REASONING_FIELDS:
            return value
        return change(value) if isinstance(value, str) else [part | {"text": change(part["text"])} for part in value]

    return replace(chat, messages=[{key: changed(key, each[key]) for key in each} for each in chat.messages])


class Normalizer:
    """Applies the steps of `settings` to the text between `protected` tokens."""

    def __init__(self, settings: Settings, protected: TokenFinder | None = None) -> None:
        steps: Any = settings.normalize or ()
        self._steps = [step if callable(step) else _STEPS[step] for step in steps]
        self._protected = protected

    @classmethod
    def for_tokenizer(cls, added_tokens: Iterable[str], settings: Settings) -> "Normalizer":
        """Under `parse_special`, a tokenizer's added tokens are protected."""
        return cls(settings, TokenFinder(added_tokens) if settings.parse_special else None)

    def __call__(self, batch: Batch[Any]) -> Iterator[Batch[Any]]:
        yield batch.map(self._record) if self._steps else batch

    def _record(self, record: Any) -> Any:
        if isinstance(record, str):
            return self.text(record)
        if isinstance(record, Pair):
            return Pair(self._record(record.chosen), self._record(record.rejected), record.margin)
        if isinstance(record, Completion):
            prompt, completion, *rest = map(self.text, (record.prompt, record.completion, *record.rest))
            return Completion(prompt, completion, tuple(rest))
        return _map_text(record, self.text) if isinstance(record, Chat) else record

    def text(self, text: str) -> str:
        """The normal form of `text`: the very same object if that changes nothing."""
        pieces: list[str] = []
        position = 0
        for start, end in self._protected.spans(text) if self._protected else ():
            pieces += self._piece(text[position:start]), text[start:end]
            position = end
        normal = "".join([*pieces, self._piece(text[position:])])
        return text if normal == text else normal

    def _piece(self, text: str) -> str:
        for step in self._steps:
            text = step(text)
            if not isinstance(text, str):
                raise SettingsError(f"a normalize function must return a string, not {type(text).__name__}")
        return text
