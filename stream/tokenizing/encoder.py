"""The tokenize stage: records of any shape become sequences of ids."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stream.batches import Batch
from stream.errors import BadRecord, SettingsError
from stream.records import Chat, Completion, Sequence, Tokens
from stream.settings import Settings

if TYPE_CHECKING:
    from stream.chat.encoder import ChatEncoder, CompletionEncoder
    from stream.tokenizing.tokenizer import Tokenizer


class Encoder:
    def __init__(self, settings: Settings, tokenizer: "Tokenizer | None") -> None:
        self._settings = settings
        self._loaded = tokenizer
        # What the flags already show to be unusable is refused before any input comes.
        if settings.given_shape in ("messages", "sharegpt"):
            self._chats  # noqa: B018
        elif settings.given_shape in ("text", "alpaca"):
            self._tokenizer.ending  # noqa: B018

    @property
    def _tokenizer(self) -> "Tokenizer":
        if self._loaded is None:
            raise SettingsError("these records hold text, so --tokenizer is required")
        return self._loaded

    @cached_property
    def _chats(self) -> "ChatEncoder":
        from stream.chat.encoder import ChatEncoder

        return ChatEncoder(self._tokenizer, self._settings)

    @cached_property
    def _completions(self) -> "CompletionEncoder":
        from stream.chat.encoder import CompletionEncoder

        return CompletionEncoder(self._tokenizer, self._settings)

    def __call__(self, batch: Batch[Any]) -> Iterator[Batch[Sequence]]:
        results: list[Any] = [None] * len(batch.records)
        notes = list(batch.notes)
        kinds = dict.fromkeys(map(type, batch.records))
        for kind in kinds:
            places: Any = range(len(results))
            records, lines = batch.records, batch.lines
            if len(kinds) > 1:
                places = [place for place in places if type(records[place]) is kind]
                records, lines = [records[place] for place in places], [lines[place] for place in places]
            sequences, holders = self._encode(kind, records, batch.file, lines)
            notes += [(lines[place], "records_with_special_text", 1) for place in holders]
            if len(kinds) == 1:
                results = sequences
            else:
                for place, sequence in zip(places, sequences, strict=True):
                    results[place] = sequence
        vocabulary = self._loaded and self._loaded.vocabulary
        yield from batch.holding(batch.records, notes=notes, vocabulary=vocabulary).settle(results, self._settings)

    def _encode(self, kind: type, records: list[Any], file: str, lines: list[int]) -> tuple[list[Any], list[int]]:
        """A Sequence or a BadRecord for each record, and the places of those whose special-token text stayed text."""
        parse_special = self._settings.parse_special
        if issubclass(kind, str):
            tokenizer = self._tokenizer
            prefix, ending = tokenizer.prefix, tokenizer.ending
            sequences = [
                Sequence(prefix + ids + ending, None, file, line) if type(ids) is bytes else ids
                for ids, line in zip(tokenizer.encode(records, parse_special), lines, strict=True)
            ]
            return sequences, [] if parse_special else tokenizer.special.holders(records)
        if kind is Chat or kind is Completion:
            encoder = self._chats if kind is Chat else self._completions
            encoded, holders = encoder.encode(records), [] if parse_special else encoder.special_holders(records)
        elif issubclass(kind, Tokens):
            encoded, holders = [self._within_vocabulary(tokens) for tokens in records], []
        else:
            raise SettingsError(f"a stage turned a record into {kind.__name__}, which cannot be tokenized")
        return [
            tokens if isinstance(tokens, BadRecord) else Sequence(tokens.ids, tokens.mask, file, line)
            for tokens, line in zip(encoded, lines, strict=True)
        ], holders

    def _within_vocabulary(self, tokens: Tokens) -> Tokens | BadRecord:
        import numpy as np

        if self._loaded is not None:
            size, largest = self._loaded.vocabulary.size, np.frombuffer(tokens.ids, np.int32).max(initial=0)
            if largest >= size:
                return BadRecord("bad-ids", f"input_ids holds {largest}, outside the vocabulary of {size}")
        return tokens
