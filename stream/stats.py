"""The account of a run."""

from typing import Any

import msgspec


class Stats(msgspec.Struct):
    """At the end, `records_read` is those packed plus those dropped, and `tokens_in = tokens_out + tokens_dropped`."""

    records_read: int = 0
    records_packed: int = 0
    records_dropped: dict[str, int] = {}
    records_split: int = 0
    records_truncated: int = 0
    records_with_special_text: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    tokens_dropped: int = 0
    tokens_trained: int = 0
    sequences: int = 0
    bins: int = 0
    # The slots that hold real tokens, and their share of all slots.
    slots_used: int = 0
    fill: float = 0.0
    shape: str | None = None
    engine: str | None = None
    template_date: str | None = None

    @property
    def trained_share(self) -> float:
        return self.tokens_trained / self.tokens_out if self.tokens_out else 0.0

    def to_dict(self) -> dict[str, Any]:
        return {**msgspec.to_builtins(self), "trained_share": self.trained_share}

    @classmethod
    def total(cls, parts: "list[Stats]", pack_size: int) -> "Stats":
        """The account of several shards as one."""
        total = cls()
        for part in parts:
            for name, value in msgspec.structs.asdict(part).items():
                if isinstance(value, int):
                    setattr(total, name, getattr(total, name) + value)
                elif isinstance(value, str):
                    setattr(total, name, value)
            for reason, count in part.records_dropped.items():
                total.records_dropped[reason] = total.records_dropped.get(reason, 0) + count
        total.fill = total.slots_used / max(total.bins * pack_size, 1)
        return total
