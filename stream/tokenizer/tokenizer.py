"""A loaded tokenizer: its engine, its own special tokens, and its end token."""

import hashlib
from array import array
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import msgspec

from stream.errors import BadRecord, SettingsError, StreamError
from stream.model.batches import Vocabulary
from stream.parsing.token_finder import TokenFinder
from stream.settings import LARGEST_ID, Settings
from stream.tokenizer.declared_tokens import named_tokens, numbered_tokens
from stream.tokenizer.definition import AddedToken, Definition
from stream.tokenizer.engines.choice import load_engine, return_free_memory
from stream.tokenizer.engines.interface import NO_ENDS, Ends, FlatIds
from stream.tokenizer.engines.reference import TokenizersEngine
from stream.tokenizer.model_files import find_model_files


class Tokenizer:
    """The tokenizer that `settings` name. `prefix` and `suffix` are the ids that it puts around any text."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.files = find_model_files(settings.tokenizer)
        try:
            stored = Definition.parse(self.files.definition)
            self._configured = self._declared_tokens(stored)
            self.definition = stored.with_added(self._configured).stripping_as(numbered_tokens(self.files))
            self.engine, facts = load_engine(self.definition, settings.engine)
            if stray := [token for token in self._configured if self.token_id(token.content) != token.id]:
                raise ValueError(f"its config gives {stray[0].content!r} an id that it cannot have")
            self.added_tokens = self.definition.added_tokens()
            self.prefix, self.suffix = array("i", facts.prefix).tobytes(), array("i", facts.suffix).tobytes()
        except StreamError:
            raise
        except Exception as error:  # tokenizers raises plain Exceptions.
            raise SettingsError(f"--tokenizer {self.files.name}: not a usable tokenizer.json: {error}") from error
        self._reference = cache(partial(_load_reference, self.definition))
        self.special = TokenFinder(token.content for token in self.added_tokens if token.special)
        self.vocabulary = Vocabulary(self._size(facts.largest_model_id), self._find_eos(), self.engine.name)
        return_free_memory()

    @property
    def reference(self) -> TokenizersEngine:
        """The engine whose ids are right by definition. Beside another engine, the first use loads it."""
        return self.engine if isinstance(self.engine, TokenizersEngine) else self._reference()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads its own."""
        return Tokenizer, (self._settings,)

    def release(self) -> None:
        """Free its tables, once no thread uses it. Otherwise they would wait for Python's rare full collections."""
        vars(self.engine).clear()
        self._reference.cache_clear()
        vars(self).clear()

    def serves(self, settings: Settings) -> bool:
        """Whether it is what `settings` would load, the EOS apart."""
        return settings.engine in ("auto", self.engine.name) and settings.add_tokens == self._settings.add_tokens

    def ending_as(self, settings: Settings) -> "Tokenizer":
        """The same engines, with the EOS of `settings`."""
        if settings.eos == self._settings.eos:
            return self
        other = object.__new__(Tokenizer)
        vars(other).update(vars(self), _settings=settings)
        other.vocabulary = replace(self.vocabulary, eos_id=other._find_eos())
        return other

    def encode(self, texts: list[str], parse_special: bool) -> list[bytes | BadRecord]:
        """Each text's ids as int32 bytes, with no token added, or why it has none."""
        try:
            return list(self.encode_all(texts, parse_special).each())
        except Exception:
            # One text must not fail its batch, or the output would depend on where batches are cut.
            return [self._encode_alone(text, parse_special) for text in texts]

    def encode_all(self, texts: list[str], parse_special: bool, ends: Ends = NO_ENDS) -> FlatIds:
        """The same in one buffer, each between the `ends`. Raises whatever the engine does if any text fails."""
        flat = self.engine.encode(texts, parse_special, ends)
        if not (doubts := self.engine.doubts(texts, parse_special)):
            return flat
        right = self.reference.encode([texts[place] for place in doubts], parse_special, ends)
        corrected = dict(zip(doubts, right.each(), strict=True))
        return FlatIds.of([corrected.get(place, ids) for place, ids in enumerate(flat.each())])

    def _encode_alone(self, text: str, parse_special: bool) -> bytes | BadRecord:
        with suppress(Exception):
            return self.encode_all([text], parse_special).ids
        reference = self.reference  # If it cannot be loaded, that is no fault of the record.
        try:
            return reference.encode([text], parse_special).ids
        except Exception as error:
            return cannot_tokenize(error)

    def token_id(self, token: str) -> int | None:
        return self.engine.token_id(token)

    def token_name(self, token_id: int) -> str:
        return self.engine.token_name(token_id)

    def token_ids(self) -> dict[str, int]:
        """The whole vocabulary."""
        return self.engine.token_ids()

    def decode(self, ids: list[int]) -> str:
        return str(self.reference.native.decode(ids, skip_special_tokens=False))

    def spell(self, ids: bytes) -> str:
        """The tokens' names, end to end."""
        return "".join(map(self.engine.token_name, array("i", ids)))

    @cached_property
    def bos_id(self) -> int | None:
        if self.named_bos_id is None and self.prefix:
            return array("i", self.prefix)[0]
        return self.named_bos_id

    @cached_property
    def named_bos_id(self) -> int | None:
        if named := self.files.named_tokens().get("bos_token"):
            return self.token_id(named)
        # Some models name it only by id. One whose tokenizer config says null has none.
        found = None if "bos_token" in self.files.config else self.files.read_json("config.json").get("bos_token_id")
        return found if isinstance(found, int) and 0 <= found < self.vocabulary.size else None

    def fingerprint(self) -> str:
        """A digest of all that decides the ids of a text, the engine apart."""
        facts = self.vocabulary.eos_id, sorted(self.files.named_tokens().items()), self._configured
        return hashlib.sha256(self.files.definition + msgspec.json.encode(facts)).hexdigest()

    def _declared_tokens(self, stored: Definition) -> list[AddedToken]:
        known = {token.content for token in stored.added_tokens()}
        tokens = [token for token in numbered_tokens(self.files) if token.content not in known]
        if self._settings.add_tokens is False:
            return tokens
        return tokens + named_tokens(self.files, stored.with_added(tokens))

    def _size(self, largest_model_id: int) -> int:
        added = [self.token_id(token.content) or 0 for token in self.added_tokens]
        largest = max(largest_model_id, *added, *array("i", self.prefix + self.suffix), 0)
        if largest > LARGEST_ID:
            raise SettingsError(f"--tokenizer {self.files.name}: id {largest} does not fit in 32 bits")
        return int(largest) + 1

    def _find_eos(self) -> int | None:
        if (given := self._settings.eos) is not None and given != "eos_token":
            if self.token_id(given) is None:
                raise SettingsError(f"--eos {given!r} is not a token of {self.files.name}; use {self.eos_advice()}")
            return self.token_id(given)
        if named := self.files.named_tokens().get("eos_token"):
            return self.token_id(named)
        for name in ("config.json", "generation_config.json"):
            found = self.files.read_json(name).get("eos_token_id")
            # Of several stop tokens, the first is the one that ends a plain text.
            found = found[0] if isinstance(found, list) and found else found
            if isinstance(found, int) and 0 <= found <= LARGEST_ID and self.token_name(found):
                return found
        return None

    def eos_advice(self) -> str:
        candidates = [token.content for token in self.added_tokens if token.special]
        listed = ", ".join(candidates[:12]) + (", ..." if len(candidates) > 12 else "")
        return f"--eos with one of: {listed}" if candidates else "--eos with a token of its vocabulary"


def cannot_tokenize(error: Exception) -> BadRecord:
    return BadRecord("cannot-tokenize", f"the tokenizer fails on this text: {error}")


def _load_reference(definition: Definition) -> TokenizersEngine:
    return TokenizersEngine(definition.to_json())
