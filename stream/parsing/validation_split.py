"""Chooses the records of the validation split, by their content alone."""

import hashlib
from typing import Any

import msgspec

from stream.model.batches import Batch
from stream.model.records import Chat, Completion, Message, content_text
from stream.parsing.chat.tool_results import as_stored
from stream.settings import Settings


def with_held_out(batch: Batch[Any], settings: Settings) -> Batch[Any]:
    """`batch` with its held-out lines marked. After the first epoch, those records are passed over and not counted."""
    if not settings.validation or not batch.records:
        return batch
    seeded, limit = hashlib.sha256(f"{settings.seed}/".encode()), settings.validation * 2**64

    def is_held_out(record: Any) -> bool:
        digest = seeded.copy()
        digest.update(_content(record))
        return int.from_bytes(digest.digest()[:8]) < limit

    held = frozenset(line for line, record in zip(batch.lines, batch.records, strict=True) if is_held_out(record))
    if batch.origin is None or not batch.origin.epoch:
        return batch.changed(held_out=held)
    kept = [place for place, line in enumerate(batch.lines) if line not in held]
    return batch.holding([batch.records[place] for place in kept], lines=[batch.lines[place] for place in kept])


def _calls(turn: Message) -> list[Message] | None:
    return (calls := turn.get("tool_calls")) and list(map(as_stored, calls))


def _content(record: Any) -> bytes:
    """Neither other fields, nor the way it was stored, nor the tokenizer has a say. This is part of the format."""
    if isinstance(record, Completion):
        record = record.text
    if isinstance(record, Chat):
        turns = [(turn["role"], content_text(turn), _calls(turn)) for turn in record.messages]
        return msgspec.json.encode(turns, order="sorted")
    return record.encode(errors="surrogatepass") if isinstance(record, str) else getattr(record, "ids", b"")
