"""The tokenize stage: records of any shape become sequences of ids."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from stream.encoding import pairs
from stream.errors import BadRecord, SettingsError
from stream.model.batches import RENDERED_FIRST, Batch, Vocabulary
from stream.model.encoded import Encoded, Room
from stream.model.records import Chat, Completion, Pair, Sequence, Tokens
from stream.settings import LARGEST_ID, Settings

if TYPE_CHECKING:
    from stream.encoding.chat.encoder import ChatEncoder
    from stream.encoding.plain import CompletionEncoder, TextEncoder
    from stream.model.columns import Columns
    from stream.tokenizer.tokenizer import Tokenizer


class Encoder:
    def __init__(self, settings: Settings, tokenizer: "Tokenizer | None", room: Room) -> None:
        self._room = room
        self._settings = settings
        self._loaded = tokenizer and tokenizer.ending_as(settings)
        # What the flags already show to be unusable is refused before any input comes.
        shape = settings.given_shape
        if shape in ("messages", "sharegpt") or (shape in ("alpaca", "completion") and settings.as_chat):
            self._chats  # noqa: B018
        elif shape in ("text", "alpaca"):
            self._texts  # noqa: B018

    @property
    def _tokenizer(self) -> "Tokenizer":
        if self._loaded is None:
            raise SettingsError("these records hold text, so --tokenizer is required")
        return self._loaded

    @cached_property
    def _texts(self) -> "TextEncoder":
        from stream.encoding.plain import TextEncoder

        return TextEncoder(self._tokenizer, self._settings)

    @cached_property
    def _completions(self) -> "CompletionEncoder":
        from stream.encoding.plain import CompletionEncoder

        return CompletionEncoder(self._tokenizer, self._settings)

    @cached_property
    def _chats(self) -> "ChatEncoder":
        from stream.encoding.chat.encoder import ChatEncoder

        return ChatEncoder(self._tokenizer, self._settings, self._room)

    @cached_property
    def _whole_chats(self) -> "ChatEncoder":
        """The sides of a pair are never cut."""
        from stream.encoding.chat.encoder import ChatEncoder

        return ChatEncoder(self._tokenizer, self._settings, Room(LARGEST_ID))

    def __call__(self, batch: Batch[Any]) -> Iterator[Batch[Sequence]]:
        results: Any = [None] * len(batch.records)
        notes, met, ends = list(batch.notes), set(batch.met), None
        vocabulary = self._loaded.vocabulary if self._loaded else batch.vocabulary  # Packed inputs bring their own.
        kinds = dict.fromkeys(map(type, batch.records))
        # Rows of pairs hold nothing else.
        kinds = {Pair: None} if kinds and (Pair in kinds or self._settings.train_on == "pairs") else kinds
        for kind in kinds:
            places: Any = range(len(batch.records))
            records, lines = batch.records, batch.lines
            if len(kinds) > 1:
                places = [place for place in places if type(records[place]) is kind]
                records, lines = [records[place] for place in places], [lines[place] for place in places]
            encoded = self._encode(kind, records, vocabulary, met)
            ends = ends or encoded.ends
            notes += [(lines[place], counter, amount) for place, counter, amount in encoded.counts]
            if len(kinds) == 1:
                results = encoded.results
                continue
            listed: Any = encoded.results
            if not isinstance(listed, list):
                listed = [Tokens(each.ids, each.mask, weights=each.weights) for each in listed.sequences("", lines)]
            for place, each in zip(places, listed, strict=True):
                results[place] = each
        if self.begins_rendered(batch):
            met.add(RENDERED_FIRST)
        batch = batch.changed(notes=notes, met=frozenset(met), ends=ends, vocabulary=vocabulary)
        for settled in batch.settle(results, self._settings) if isinstance(results, list) else [batch.holding(results)]:
            fitted = _in_columns(settled, may_have_several=Chat in kinds or Pair in kinds)
            yield pairs.tied(fitted, batch) if Pair in kinds else fitted

    def begins_rendered(self, batch: Batch[Any]) -> bool:
        for record in batch.records:
            if not isinstance(record, str) or record.strip():
                return isinstance(record, str) and self._texts.is_rendered(record)
        return False

    def _encode(
        self, kind: type, records: list[Any], vocabulary: Vocabulary | None, met: set[str], *, are_sides: bool = False
    ) -> Encoded:
        """`met` grows as `Batch.met` does."""
        if issubclass(kind, str):
            met.add("text")
            return self._texts.encode(records)
        if kind is Completion:
            met.add("completion")
            return self._completions.encode(records)
        if kind is Chat:
            met.add("chat")
            return (self._whole_chats if are_sides else self._chats).encode(records)
        if kind is Pair:
            return pairs.encode_pairs(records, partial(self._encode, vocabulary=vocabulary, met=met, are_sides=True))
        if issubclass(kind, Tokens):
            met.add("ids")
            if kind is Tokens and not are_sides and (columns := _all_within(vocabulary, records)):
                return Encoded(columns)
            return Encoded([_within(vocabulary, tokens) for tokens in records])
        raise SettingsError(f"a stage turned a record into {kind.__name__}, which cannot be tokenized")


def _in_columns(batch: Batch[Any], *, may_have_several: bool) -> Batch[Sequence]:
    """The sequences of one record all have its line, and their `first_token` counts through them."""
    import numpy as np

    first_tokens: list[int] = []
    if may_have_several and list in map(type, batch.records):
        groups = [each if type(each) is list else [each] for each in batch.records]
        first_tokens = [first for group in groups for first in accumulate(map(len, group[:-1]), initial=0)]
        lines = [line for line, group in zip(batch.lines, groups, strict=True) for _ in group]
        batch = batch.holding([each for group in groups for each in group], lines=lines)
    columns = batch.columns
    if batch.sources:
        columns = columns.coming_from([batch.sources[line] for line in batch.lines])
    if first_tokens:
        columns = replace(columns, first_tokens=columns.first_tokens + np.array(first_tokens))
    return batch.holding(columns)


def _all_within(vocabulary: Vocabulary | None, records: list[Tokens]) -> "Columns | None":
    """One look at all the ids is far faster than one for each record."""
    import numpy as np

    from stream.model.columns import Columns

    columns = Columns.of(records)
    return None if vocabulary and np.frombuffer(columns.ids, np.int32).max(initial=0) >= vocabulary.size else columns


def _within(vocabulary: Vocabulary | None, tokens: Tokens) -> Tokens | BadRecord:
    import numpy as np

    if vocabulary and (largest := np.frombuffer(tokens.ids, np.int32).max(initial=0)) >= vocabulary.size:
        return BadRecord("bad-ids", f"input_ids holds {largest}, outside the vocabulary of {vocabulary.size}")
    return Tokens(tokens.ids, tokens.mask, weights=tokens.weights)
