"""Chooses the records of the validation split, by a hash of a key that all records on one subject share.

The keys are part of the stored format. Neither the way a record was stored nor the tokenizer has a say in them.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec

from stream.errors import BadRecord
from stream.model.batches import Batch
from stream.model.records import ID_BYTES, Chat, Completion, Message, Pair, Tokens, content_text
from stream.parsing.chat.tool_results import as_stored
from stream.parsing.kept_fields import fields_of, first_value
from stream.reading.packed import PackedSequence
from stream.reading.raw_records import Raw
from stream.settings import Settings


def held_out_by_field(batch: Batch[Raw], before: Batch[Raw], settings: Settings) -> Batch[Raw]:
    """Marks raw records, since parsing drops other fields. `before` is the batch as it was before `--prepare`."""
    if not settings.validation or batch.has_split or (path := settings.validation_field) is None:
        return batch
    keys, records = {}, list(batch.records)
    for place, (line, raw, original) in enumerate(zip(batch.lines, batch.records, before.records, strict=True)):
        fields = fields_of(raw, original)
        if key := _key_of_value(first_value(fields, path)):
            keys[line] = key
        elif fields[0] or isinstance(raw, PackedSequence):  # Otherwise the parser has more to say of it.
            detail = f"--validation-by needs a text or a number in {path!r}, and this record has none"
            records[place] = BadRecord("missing-field", detail)
    return batch.holding(records, held_out=_chosen(keys.items(), settings))


def with_held_out(batch: Batch[Any], settings: Settings) -> Batch[Any]:
    """Parsed records, with the held-out lines marked. After the first epoch, those are passed over and not counted."""
    if not (settings.validation or batch.has_split) or not batch.records:
        return batch
    held = batch.held_out
    if settings.validation_field is None and not batch.has_split:
        keys = map(_whole if settings.validation_by else _subject, batch.records)
        held = _chosen(zip(batch.lines, keys, strict=True), settings)
    if batch.origin is None or not batch.origin.epoch:
        return batch.changed(held_out=held)
    kept = [place for place, line in enumerate(batch.lines) if line not in held]
    lines = [batch.lines[place] for place in kept]
    return batch.holding([batch.records[place] for place in kept], lines=lines, held_out=frozenset())


def _chosen(keys: Iterable[tuple[int, bytes]], settings: Settings) -> frozenset[int]:
    seeded, limit = hashlib.sha256(f"{settings.validation_seed}/".encode()), (settings.validation or 0) * 2**64

    def is_held_out(key: bytes) -> bool:
        digest = seeded.copy()
        digest.update(key)
        return int.from_bytes(digest.digest()[:8]) < limit

    return frozenset(line for line, key in keys if is_held_out(key))


def _subject(record: Any) -> bytes:
    """A text itself, and of fine-tuning data the opening prompt, so that all answers to it fall on one side."""
    if isinstance(record, str):
        return _encoded(record.strip())
    if isinstance(record, Pair):
        return _subject(record.chosen)
    if isinstance(record, Tokens):
        prompt = record.ids[: max(record.mask.find(1), 0) * ID_BYTES] if record.mask else b""
        # Some masks leave out only the first token, which is often the same in all records.
        return prompt if len(prompt) > ID_BYTES else record.ids
    text = _opening(record.messages) if isinstance(record, Chat) else getattr(record, "prompt", "")
    # Without its spacing, a prompt is the same as plain text and as turns.
    return _encoded(" ".join(text.split())) or _whole(record)


def _opening(turns: list[Message]) -> str:
    """All that precedes the first answer to a user."""
    roles = [turn["role"] for turn in turns]
    asked = roles.index("user") if "user" in roles else len(roles)
    answered = roles.index("assistant", asked) if "assistant" in roles[asked:] else len(roles)
    return " ".join(map(content_text, turns[:answered]))


def _whole(record: Any) -> bytes:
    if isinstance(record, Pair):
        return _whole(record.chosen) + _whole(record.rejected)
    if isinstance(record, Completion):
        record = record.text
    if isinstance(record, Chat):
        turns = [(turn["role"], content_text(turn), _calls(turn)) for turn in record.messages]
        return msgspec.json.encode(turns, order="sorted")
    return _encoded(record) if isinstance(record, str) else getattr(record, "ids", b"")


def _calls(turn: Message) -> list[Message] | None:
    return (calls := turn.get("tool_calls")) and list(map(as_stored, calls))


def _key_of_value(value: Any) -> bytes:
    """Empty if there is none. A table may hold the number 7 as "7" or as 7.0."""
    if isinstance(value, float):
        value = int(value) if value.is_integer() else value if value == value else None
    return _encoded(str(value).strip()) if isinstance(value, str | int | float) else b""


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
