"""Counts of records, tokens and bins."""

from typing import Any, TypeVar

import msgspec

Counted = TypeVar("Counted", "Stats", "SourceStats")


class SourceStats(msgspec.Struct):
    """One source's part of `Stats`. Its `tokens_out` include those that are still in open bins."""

    records_read: int = 0
    records_packed: int = 0
    records_dropped: dict[str, int] = {}
    records_split: int = 0
    records_split_by_turns: int = 0
    records_truncated: int = 0
    records_with_special_text: int = 0
    records_held_out: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    tokens_dropped: int = 0
    tokens_trained: int = 0
    tokens_added: int = 0
    trained_tokens_lost: int = 0
    tokens_held_out: int = 0
    trained_tokens_held_out: int = 0
    sequences: int = 0
    shape: str | None = None
    bos: str | None = None
    eos: str | None = None
    # Its part of the training split's tokens, and of the trained ones there; and the part of its own that is trained.
    share: float = 0.0
    loss_share: float = 0.0
    trained_share: float = 0.0
    # How many times it has been read, if its size is known.
    epochs: float | None = None
    epochs_ended: int = 0
    # Of its records as JSON. The total is that of one epoch, and an estimate until one has ended.
    bytes_read: int = 0
    bytes_total: int | None = None

    def end_epochs(self, count: float) -> None:
        self.epochs_ended, self.bytes_total = int(count), int(self.bytes_read / count)


class Stats(msgspec.Struct):
    """At the end, `records_read` is those packed plus those dropped, and `tokens_in = tokens_out + tokens_dropped`."""

    records_read: int = 0
    records_packed: int = 0
    records_dropped: dict[str, int] = {}
    # Those that were cut to fit a bin, and the other conversations whose answers need more than one sequence.
    records_split: int = 0
    records_split_by_turns: int = 0
    records_truncated: int = 0
    records_with_special_text: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    tokens_dropped: int = 0
    tokens_trained: int = 0
    # What splitting conversations has cost, over the longest sequence of each. It is part of `tokens_in`.
    tokens_added: int = 0
    # Those that would have been trained if their records had fitted a bin.
    trained_tokens_lost: int = 0
    sequences: int = 0
    bins: int = 0
    # The slots that hold real tokens, and their share of all slots.
    slots_used: int = 0
    fill: float = 0.0
    shape: str | None = None
    engine: str | None = None
    template_date: str | None = None
    # The tokens around the first record, as text. One that was not added is empty.
    bos: str | None = None
    eos: str | None = None
    # The part of the packed records, tokens and bins that is in the validation split.
    records_held_out: int = 0
    tokens_held_out: int = 0
    bins_held_out: int = 0
    by_source: dict[str, SourceStats] = {}
    # What ended the run before its input did: "max_tokens", or "epochs" when the source `used_up` had no more.
    ended_by: str | None = None
    used_up: str | None = None
    # How far a finished run fell short of `max_tokens`, under `allow_short`.
    tokens_short: int = 0

    @property
    def trained_share(self) -> float:
        return self.tokens_trained / self.tokens_out if self.tokens_out else 0.0

    def to_dict(self) -> dict[str, Any]:
        return {**msgspec.to_builtins(self), "trained_share": self.trained_share}

    @classmethod
    def total(cls, parts: "list[Stats]", pack_size: int | None) -> "Stats":
        """The counts of several shards as one."""
        total = _summed(cls(), parts)
        for name in dict.fromkeys(name for part in parts for name in part.by_source):
            shares = [part.by_source[name] for part in parts if name in part.by_source]
            source = total.by_source[name] = _summed(SourceStats(), shares)
            source.epochs_ended = min(each.epochs_ended for each in shares)
        total.ended_by = "epochs" if total.used_up else total.ended_by
        total.update_fill(pack_size)
        total.update_shares()
        return total

    def update_shares(self) -> None:
        sources = self.by_source.values()
        tokens = sum(each.tokens_out - each.tokens_held_out for each in sources)
        trained = sum(each.tokens_trained - each.trained_tokens_held_out for each in sources)
        for each in sources:
            each.share = (each.tokens_out - each.tokens_held_out) / max(tokens, 1)
            each.loss_share = (each.tokens_trained - each.trained_tokens_held_out) / max(trained, 1)
            each.trained_share = each.tokens_trained / max(each.tokens_out, 1)
            if each.bytes_total is not None:
                estimate = each.bytes_read / each.bytes_total if each.bytes_total else each.epochs_ended
                each.epochs = round(max(each.epochs_ended, min(estimate, each.epochs_ended + 0.999)), 3)

    def update_fill(self, pack_size: int | None) -> None:
        """Without a pack size, a bin is as long as its record."""
        self.fill = self.slots_used / max(self.bins * pack_size if pack_size else self.slots_used, 1)


def _summed(total: Counted, parts: list[Counted]) -> Counted:
    for part in parts:
        for name, value in msgspec.structs.asdict(part).items():
            if isinstance(value, int):
                setattr(total, name, (getattr(total, name) or 0) + value)
            elif isinstance(value, str):
                setattr(total, name, value)
        total.records_dropped = added(total.records_dropped, part.records_dropped)
    return total


def added(counts: dict[str, int], more: dict[str, int]) -> dict[str, int]:
    """A new dict, since another thread may be reading the old one."""
    return counts | {name: counts.get(name, 0) + count for name, count in more.items()}
