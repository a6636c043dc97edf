"""In a regex that ignores case, only `tokenizers` takes a long s for an s. This finds the texts where that matters."""

from array import array
from functools import cached_property

import msgspec

from stream.tokenizer.definition import Definition
from stream.tokenizer.engines.reference import TokenizersEngine
from stream.tokenizer.model_files import byte_alphabet

_LONG_S = "ſ"
# A lower-case Latin letter of as many bytes, which is no ASCII letter in any case.
_PLAIN_LETTER = "ž"


class LongS:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._ignores_case = "(?i" in str(definition.part("pre_tokenizer"))

    def places(self, texts: list[str], parse_special: bool) -> list[int]:
        """The indices of the texts that fastokens may split wrongly."""
        if not self._ignores_case:
            return []
        return [place for place, text in enumerate(texts) if _LONG_S in text and self._matters(text, parse_special)]

    def _matters(self, text: str, parse_special: bool) -> bool:
        """Most such texts are split as if it were any other letter, and are not worth loading a second vocabulary."""
        if self._splitter is None:
            return True
        encoded = self._splitter.encode([text, text.replace(_LONG_S, _PLAIN_LETTER)], parse_special)
        own, plain = ([token >> 8 for token in array("i", ids)] for ids in encoded.each())
        return own != plain

    @cached_property
    def _splitter(self) -> TokenizersEngine | None:
        """The tokenizer with an id for each byte: below 256 if the byte starts a piece, and else below 512."""
        if "ByteLevel" not in self._definition.pre_tokenizers():
            return None
        names = [prefix + char for prefix in ("", "##") for char in byte_alphabet()]
        vocab = {name: token_id for token_id, name in enumerate(names)}
        model = {"type": "BPE", "vocab": vocab, "merges": [], "continuing_subword_prefix": "##"}
        parts = self._definition.with_part("post_processor", None).parts
        small = Definition(parts, {key: msgspec.Raw(msgspec.json.encode(value)) for key, value in model.items()})
        return TokenizersEngine(small.to_json())
