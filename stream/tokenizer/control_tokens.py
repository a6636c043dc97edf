"""Keeps the data from spelling control tokens, while a template's own stay what they are."""

from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from stream.errors import BadRecord
from stream.model.records import Chat
from stream.parsing.token_finder import TokenFinder
from stream.tokenizer.engines.reference import TokenizersEngine
from stream.tokenizer.tokenizer import Tokenizer, cannot_tokenize

# Follows each character of a special token in the data. Like a template's marks, it is in no valid text.
_GUARD = "\ud804"
_ESCAPED_GUARD = "\\ud804"
# Plain lower-case ASCII, which normalizers leave alone.
_ALIAS_START = "<k7vq2xj9wz4"


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._finder = tokenizer.special
        self._special = [token for token in tokenizer.added_tokens if token.special and token.content]
        self._in_json = TokenFinder(msgspec.json.encode(token.content).decode()[1:-1] for token in self._special)
        unknown = tokenizer.definition.model_option("unk_token")
        unknown_id = tokenizer.token_id(unknown) if unknown else tokenizer.definition.model_option("unk_id")
        self._ids = {token.content: tokenizer.token_id(token.content) or 0 for token in self._special}
        self._is_control = np.zeros(tokenizer.vocabulary.size, bool)
        # The unknown token is what any text may become, so it controls nothing.
        self._is_control[[token_id for token_id in self._ids.values() if token_id != unknown_id]] = True
        # Whether text that is no special token can be normalized into one.
        self._forgeable = tokenizer.definition.part("normalizer") is not None and (
            "merges" not in tokenizer.definition.model or any(token.normalized for token in self._special)
        )

    def holders(self, chats: list[Chat]) -> list[int]:
        """The indices of the conversations that spell a special token anywhere."""
        suspects = [place for place, chat in enumerate(chats) if not self._is_clear(chat)]
        return [suspects[i] for i in self._in_json.holders(_searchable(chats[place]) for place in suspects)]

    def _is_clear(self, chat: Chat) -> bool:
        """A quick test that clears most plain conversations."""
        telltale = self._finder.telltale
        for message in chat.messages:
            content = message.get("content")
            if len(message) != 2 or type(content) is not str or telltale in content or telltale in message["role"]:
                return False
        return not (chat.tools or chat.variables)

    def forged(self, texts: list[str], encoded: list[bytes | BadRecord]) -> list[int]:
        """The indices of the texts whose ids have more control tokens than they spell."""
        if not self._forgeable:
            return []
        return [
            index
            for index, (text, ids) in enumerate(zip(texts, encoded, strict=True))
            if not isinstance(ids, BadRecord) and self._count(ids) > self._count_spelled(text)
        ]

    def check_none_in(self, ids: bytes) -> None:
        if self._count(ids):
            raise _refused("this tokenizer turns text in the record into a special token even when told not to")

    def guarded(self, chat: Chat) -> Chat:
        """`chat` with a guard after each character of the special tokens that it spells."""
        messages, tools, variables = self._guard([chat.messages, chat.tools, chat.variables])
        return Chat(messages, tools, chat.prompt_turns, variables)

    def require_alike(self, texts: list[str], guarded: list[str]) -> None:
        """Raise unless the renderings of a guarded conversation are those of the real one, guards apart."""
        bare = [text.replace(_ESCAPED_GUARD, "").replace(_GUARD, "") for text in guarded]
        if bare != texts or any(_ALIAS_START in text for text in texts):
            raise _refused("the chat template acts on a special token that the record spells")

    def encode_guarded(self, guarded: str) -> bytes:
        """The ids of a guarded conversation's rendering, in which only the template's special tokens are special.

        Those are swapped for aliases that a copy of the tokenizer matches in the same way. One encoding then does it,
        whereas encoding the text between them piece by piece would move prefix spaces and stripped whitespace.
        """
        guarded = guarded.replace(_ESCAPED_GUARD, _GUARD)
        engine, aliases, real_ids = self._aliased
        parts, position = [], 0
        for start, end in self._finder.spans(guarded):
            if not guarded.startswith(_GUARD, end):
                parts += [guarded[position:start], aliases[guarded[start:end]]]
                position = end
        try:
            ids = engine.encode(["".join([*parts, guarded[position:]]).replace(_GUARD, "")], parse_special=False).ids
        except Exception as error:  # tokenizers raises plain Exceptions.
            raise cannot_tokenize(error) from None
        tokens = np.frombuffer(ids, np.int32).copy()
        is_alias = np.isin(tokens, list(real_ids))
        self.check_none_in(tokens[~is_alias].tobytes())
        if is_alias.sum() != len(parts) // 2:
            raise _refused("this tokenizer matches the template's special tokens only in some places")
        tokens[is_alias] = [real_ids[alias] for alias in tokens[is_alias].tolist()]
        return tokens.tobytes()

    def _count(self, ids: bytes) -> int:
        return int(np.count_nonzero(self._is_control.take(np.frombuffer(ids, np.int32))))

    def _count_spelled(self, text: str) -> int:
        return int(sum(self._is_control[self._ids[text[start:end]]] for start, end in self._finder.spans(text)))

    def _guard(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._guard(each) for each in value]
        if isinstance(value, dict):
            guarded = {self._guard(key): self._guard(each) for key, each in value.items()}
            if guarded.get("type") == "text" and isinstance(text := guarded.get("text"), str) and text.strip():
                # A token could also be spelled by the end of this part and the start of the next.
                guarded["text"] = text.rstrip() + _GUARD + text[len(text.rstrip()) :]
            return guarded
        if not isinstance(value, str):
            return value
        parts, position = [], 0
        for start, end in self._finder.spans(value):
            parts += [value[position:start], _GUARD.join(value[start:end]), _GUARD]
            position = end
        return "".join([*parts, value[position:]])

    @cached_property
    def _aliased(self) -> tuple[TokenizersEngine, dict[str, str], dict[int, int]]:
        """The tokenizer with an ordinary added token for each special one, the aliases, and the ids they stand for."""
        definition = self._tokenizer.definition
        aliases = {token.content: f"{_ALIAS_START}{number}>" for number, token in enumerate(self._special)}
        added = [
            msgspec.structs.replace(token, id=new_id, content=aliases[token.content], special=False)
            for new_id, token in enumerate(self._special, self._tokenizer.vocabulary.size)
        ]
        engine = TokenizersEngine(definition.with_added(added).to_json())
        real_ids = {engine.token_id(alias) or 0: self._ids[real] for real, alias in aliases.items()}
        return engine, aliases, real_ids


def _searchable(chat: Chat) -> str:
    """All of a conversation's data as JSON, with each list of text parts also run together as a template might."""
    lists = [content for message in chat.messages if type(content := message.get("content")) is list]
    joined = ["".join(part["text"].strip() for part in parts) for parts in lists]
    return msgspec.json.encode((chat.messages, chat.tools, chat.variables, joined)).decode()


def _refused(detail: str) -> BadRecord:
    return BadRecord("special-token-in-data", f"{detail}; --parse-special allows that")
