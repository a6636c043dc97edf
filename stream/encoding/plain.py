"""Encodes the records that no chat template wraps: texts, and prompts with their completions."""

from collections.abc import Sequence
from operator import sub

from stream.encoding.outcomes import outcome_of
from stream.errors import BadRecord
from stream.model.columns import Columns
from stream.model.encoded import Encoded
from stream.model.records import ID_BYTES, Completion, Tokens
from stream.settings import Settings
from stream.tokenizer.control_tokens import ControlTokens
from stream.tokenizer.engines.interface import Ends, FlatIds
from stream.tokenizer.masks import TokenMasker
from stream.tokenizer.text_ends import TextEnds
from stream.tokenizer.tokenizer import Tokenizer


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._ends = TextEnds(tokenizer, settings, is_document=True)

    def is_rendered(self, text: str) -> bool:
        """Whether it may have been through a template, or have its ends already, and the user has not said so."""
        if self._settings.parse_special is not None:
            return False
        text = text.strip()
        return any(start == 0 or end == len(text) for start, end in self._tokenizer.special.spans(text))

    def encode(self, texts: list[str]) -> Encoded:
        holders = self._tokenizer.special.holders(texts)
        return Encoded(self._results(texts, holders), _counted(holders, self._settings.parse_special), self._ends.names)

    def _results(self, texts: list[str], holders: list[int]) -> list[Tokens | BadRecord] | Columns:
        parse_special, ends = bool(self._settings.parse_special), Ends(self._ends.opening, self._ends.ending)
        bare: Sequence[bytes | BadRecord]
        try:
            flat = self._tokenizer.encode_all(texts, parse_special, ends)
        except Exception:  # Engines raise plain Exceptions.
            bare = self._tokenizer.encode(texts, parse_special)
        else:
            inner = slice(len(ends.opening), -len(ends.ending) or None)
            have_ends = (self._ends.missing_from(texts[place], flat.one(place)[inner]) != ends for place in holders)
            if not (self._has_no_document(flat, ends) or any(have_ends)):  # The usual case, which copies no id.
                return Columns.between(*flat)
            bare = [ids[inner] for ids in flat.each()]
        spelling = set(holders)
        return [
            ids if isinstance(ids, BadRecord) else self._whole(texts[place], ids, place in spelling)
            for place, ids in enumerate(bare)
        ]

    def _has_no_document(self, flat: FlatIds, ends: Ends) -> bool:
        """Whether some text has no ids of its own, and is to get no ends either."""
        only_ends = len(b"".join(ends)) // ID_BYTES
        return self._settings.pack_size is None and only_ends in map(sub, flat.bounds[1:], flat.bounds)

    def _whole(self, text: str, ids: bytes, spells_special: bool) -> Tokens:
        if not ids and self._settings.pack_size is None:  # Megatron's own preprocessing makes no document of it.
            return Tokens(b"")
        ends = self._ends
        return Tokens(ids.join(ends.missing_from(text, ids) if spells_special else (ends.opening, ends.ending)))


def _counted(holders: list[int], parse_special: bool | None) -> list[tuple[int, str, int]]:
    return [] if parse_special else [(place, "records_with_special_text", 1) for place in holders]


class CompletionEncoder:
    """Encodes a prompt and its completion as one text."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._parse_special = bool(settings.parse_special)
        self._ends = TextEnds(tokenizer, settings, is_document=False)
        self._control = ControlTokens(tokenizer)
        self._masker = None if settings.train_on == "all" else TokenMasker(tokenizer)

    def encode(self, records: list[Completion]) -> Encoded:
        texts = [record.text for record in records]
        bare, holders = self._tokenizer.encode(texts, self._parse_special), self._tokenizer.special.holders(texts)
        spelling = set(holders)
        finished = [
            ids if isinstance(ids, BadRecord) else outcome_of(self._finish, text, record.bounds, ids, place in spelling)
            for place, (record, text, ids) in enumerate(zip(records, texts, bare, strict=True))
        ]
        return Encoded(finished, _counted(holders, self._parse_special), self._ends.names)

    def _finish(self, text: str, bounds: list[int], ids: bytes, spells_special: bool) -> Tokens:
        ends = self._ends
        opening, ending = ends.missing_from(text, ids) if spells_special else (ends.opening, ends.ending)
        if not self._parse_special:
            self._control.check_none_in(ids)
        mask = None
        if self._masker:
            inner = self._masker.mask(text, bounds, ids, self._parse_special)
            ends_trained = bytes([bounds[-1] == len(text)])
            mask = bytes(len(opening) // ID_BYTES) + inner + ends_trained * (len(ending) // ID_BYTES)
        return Tokens(b"".join((opening, ids, ending)), mask)
