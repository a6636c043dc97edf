"""What a run takes over from the runs that packed its inputs, and the check that all used one tokenizer."""

import dataclasses
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from stream.dataset.packed_inputs import SHORT_IDS, PackedInput
from stream.errors import DataError, printable, worded
from stream.formats import FORMATS
from stream.model.batches import Batch, Vocabulary
from stream.reading.packed import PackedSequence
from stream.reading.raw_records import Raw
from stream.settings import Settings
from stream.storage.inputs import Input
from stream.stored.manifest import Split
from stream.stored.state import Ledger, TokenizerFacts

log = logging.getLogger("stream")


@dataclass(frozen=True)
class Claim:
    """What is known of the tokenizer whose ids `name` holds. The user has vouched for one that is `trusted`."""

    name: str
    vocab_size: int | None
    tokenizer: TokenizerFacts | None
    trusted: bool = False
    id_bits: int | None = None

    def conflict(self, other: "Claim") -> str | None:
        if self.tokenizer and other.tokenizer:
            if self.tokenizer.fingerprint == other.tokenizer.fingerprint:
                return None
            names = [f"{each.name} ({each.fingerprint[:12]})" for each in (self.tokenizer, other.tokenizer)]
            return f"{self.name} has the tokenizer {names[0]}, and {other.name} has {names[1]}"
        if len({self.vocab_size, other.vocab_size} - {None, SHORT_IDS}) > 1:
            return f"{self.name} has a vocabulary of {self.vocab_size:,}, and {other.name} of {other.vocab_size:,}"
        for short, wide in ((self, other), (other, self)):
            is_short = short.id_bits == 16 or short.vocab_size == SHORT_IDS
            if is_short and (wide.id_bits == 32 or (wide.vocab_size or 0) > SHORT_IDS):
                held = f"a vocabulary of {wide.vocab_size:,}" if wide.vocab_size else "32-bit ids"
                return f"{short.name} has the 16-bit ids of a small vocabulary, and {wide.name} has {held}"
        return None


@dataclass(frozen=True)
class Inheritance:
    claims: tuple[Claim, ...] = ()
    # For a run that has no tokenizer.
    vocabulary: Vocabulary | None = None
    masked: bool = False
    # Whether rows have sources, and those have kept fields.
    sources: bool = False
    keeps: bool = False
    # By file, the side on which its records stay.
    splits: dict[str, Split] = field(default_factory=dict)

    @classmethod
    def of(cls, sources: Iterable[tuple[list[Input], Settings]], saved: Ledger | None) -> "Inheritance":
        claims: dict[object, Claim] = {}
        vocabularies, masked, are_short = [], False, []
        layouts, splits = [], {}
        for listed, settings in sources:
            for each in listed:
                are_short.append(isinstance(each, PackedInput) and each.id_bits == 16)
                if not isinstance(each, PackedInput):
                    continue
                size, facts = each.layout.vocab_size if each.layout else None, each.tokenizer
                claim = Claim(each.folder or each.name, size, facts, settings.shape == "input_ids", each.id_bits)
                claims.setdefault((size, facts and facts.fingerprint, claim.trusted, claim.id_bits), claim)
                if each.split:
                    splits[each.label] = each.split
                if each.layout and settings.sources is not False:
                    layouts.append(each.layout)
                if each.layout and size:
                    vocabularies.append(Vocabulary(size, each.layout.pad_id, None))
                # A format that has no masks finds out as it writes whether any was needed.
                may_mask = not FORMATS[settings.format or "jsonl"].has_documents
                masked |= may_mask if each.masked is None else each.masked
        if saved and saved.stats.records_packed:  # An append must fit what the folder holds.
            size = saved.layout.vocab_size
            vocabularies = [Vocabulary(size, saved.layout.pad_id, None)] if size else []
            if claims and not saved.tokenizer:
                claims["saved"] = Claim("the output", size, None)
        elif not vocabularies and are_short and all(are_short):
            vocabularies = [Vocabulary(SHORT_IDS, None, None)]
        layouts = [saved.layout] if saved else layouts  # All rows have the same columns.
        inheritance = cls(
            tuple(claims.values()),
            max(vocabularies, key=lambda each: each.size, default=None),
            masked,
            any(each.sources for each in layouts),
            any(each.keeps for each in layouts),
            splits,
        )
        for place, claim in enumerate(inheritance.claims):
            _require_agreement(inheritance.claims[:place], claim)
        return inheritance

    def applied_to(self, settings: Settings) -> Settings:
        """With no field to `keep`, a sequence carries on those that it has."""
        if not self.sources or FORMATS[settings.format or "jsonl"].has_documents:
            return settings
        return dataclasses.replace(settings, sources=True, keep=(settings.keep or ()) if self.keeps else settings.keep)

    def handed_to(self, batch: Batch[Raw]) -> Batch[Raw]:
        """A batch that has just been read, with all that it inherits."""
        first = batch.records[0] if batch.records else None
        if self.masked or (batch.masked is None and isinstance(first, PackedSequence) and first.masked):
            batch = batch.changed(masked=True)
        if split := self.splits.get(batch.file):
            batch = batch.changed(has_split=True, held_out=frozenset(batch.lines if split == "validation" else ()))
        return batch.changed(vocabulary=self.vocabulary) if self.vocabulary else batch

    def require_tokenizer(self, facts: TokenizerFacts, vocab_size: int) -> None:
        _require_agreement(self.claims, Claim("this run", vocab_size, facts))

    def tokenizer(self, saved: Ledger | None) -> TokenizerFacts | None:
        """What a run that loads no tokenizer records. No engine is named, since none is used."""
        own = next((each for each in self.claims if each.tokenizer), None)
        if saved and (before := saved.tokenizer) and (own or not before.engine):
            _require_agreement(self.claims, Claim("the output", saved.layout.vocab_size, before))
            return before
        if saved or own is None or own.tokenizer is None:
            return None
        return replace(own.tokenizer, chat_template=None, engine="")


def _require_agreement(claims: Iterable[Claim], other: Claim) -> None:
    for claim in claims:
        if conflict := claim.conflict(other):
            if not (claim.trusted or other.trusted):
                raise DataError(f"{conflict}; if their ids mean the same, say so with --shape input_ids")
            log.warning("%s", printable(worded(f"{conflict}; under --shape input_ids their ids are taken as they are")))
