"""Format version 2 as it lies on disk. Released files must always decode with these, so a key may only be added."""

from typing import Any

from msgspec import Struct

from stream.stored import version_1
from stream.stored.version_1 import File


class Input(version_1.Input, omit_defaults=True):
    birth: int | None = None
    behind: bool = False
    gone: bool = False
    append: int = 0
    cursor: str | None = None
    source: str | None = None


class SourceStats(Struct):
    records_read: int = 0
    records_packed: int = 0
    records_dropped: dict[str, int] = {}
    records_split: int = 0
    records_truncated: int = 0
    records_with_special_text: int = 0
    records_held_out: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    tokens_dropped: int = 0
    tokens_trained: int = 0
    tokens_held_out: int = 0
    sequences: int = 0
    shape: str | None = None
    bos: str | None = None
    eos: str | None = None
    records_noted: dict[str, int] = {}
    first_noted: dict[str, str] = {}
    share: float = 0.0
    loss_share: float = 0.0
    trained_share: float = 0.0
    epochs: float | None = None
    epochs_ended: int = 0
    bytes_read: int = 0
    bytes_total: int | None = None


class Stats(version_1.Stats):
    records_held_out: int = 0
    tokens_held_out: int = 0
    bins_held_out: int = 0
    by_source: dict[str, SourceStats] = {}
    ended_by: str | None = None
    used_up: str | None = None
    tokens_short: int = 0


class Part(version_1.Part, kw_only=True):
    split: str = "train"
    index_crc: int | None = None


class Layout(version_1.Layout):
    keeps: bool = False
    # Written from version 3 on.
    pairs: bool = False
    weighted: bool = False


class Sequence(version_1.Sequence, gc=False):
    kept: str | None = None
    # Written from version 3 on.
    tied: bool = False
    margin: float | None = None
    weights: bytes | None = None


class OpenBins(version_1.OpenBins):
    bins: list[tuple[int, list[tuple[Sequence, int, int, int]]]]  # type: ignore[assignment]


class Shuffle(version_1.Shuffle):
    held: list[Sequence]  # type: ignore[assignment]


class Buffers(version_1.Buffers):
    open: OpenBins
    shuffle: Shuffle | None
    ready: list[list[Sequence]]  # type: ignore[assignment]
    held_out: OpenBins | None = None
    ready_held_out: list[int] = []
    # Written from version 3 on.
    held_out_by_source: dict[str, OpenBins] = {}
    ready_sources: list[str] = []


class Ledger(version_1.Ledger, kw_only=True):
    format_version: int = 2
    layout: Layout
    stats: Stats
    inputs: list[Input]  # type: ignore[assignment]
    appends: int = 0
    mix: list[dict[str, Any]] = []


class Manifest(Ledger, kw_only=True):
    complete: bool
    rejects_bytes: int | None = None
    parts: list[Part]


class Checkpoint(Struct):
    manifest: Manifest
    buffers: File | None
    unfinished: list[Part] = []
    follows: str | None = None
    moved: list[int] = []


# Each with its index.
Sightings = list[tuple[int, Input]]


class State(Struct, kw_only=True):
    format_version: int = 2
    ledger: Ledger
    buffers: Buffers


# The entries of a file of buffers. The head comes first.


class Head(Struct, tag=True):
    added: int
    emitted: int
    generator: tuple[int, ...] | None
    rejects_bytes: int
    # The validation split's `added` and `emitted`, and the places of its bins among the ready ones.
    held_out: tuple[int, int] | None = None
    ready_held_out: list[int] = []
    # Written from version 3 on: the same counts for each source of a recipe, and the source of each such ready bin.
    held_out_by_source: dict[str, tuple[int, int]] = {}
    ready_sources: list[str] = []


class OpenBin(Struct, tag=True):
    age: int
    # Each with its size, order and age.
    sequences: list[tuple[Sequence, int, int, int]]
    held_out: bool = False
    # Written from version 3 on.
    source: str | None = None


class Shuffled(Struct, tag=True):
    sequence: Sequence


class ReadyBin(Struct, tag=True):
    sequences: list[Sequence]
