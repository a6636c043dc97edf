"""Format version 3 as it lies on disk. Released files must always decode with these, so a key may only be added.

The run's own structs have fields of the same names, and are converted to these on their way out and back. The file of
buffers is that of version 2.

The run's structs say what each key means. They are `Ledger` in `state.py`; `Part`, `Manifest` and `Checkpoint` in
`manifest.py`; and `InputPosition`, `RowLayout` and `Sample` in `model/`. An input's checksums are CRC-32s.

A shard's private folder has the `lock`, and until the run is complete:

    checkpoint.json        `format_version`, the `checkpoint`, and the `sha256` of the latter's text
    buffers-<hash>.bin     the open bins, the shuffle buffer, and complete bins that are in no part yet
    journal-<hash>.json    commits that the manifest does not show yet
    sightings.json         followed files that have been read since the last commit

A `State` is what `state_dict()` gives. It has the same buffers within it, with their bytes in base64.
"""

from typing import Any

from msgspec import Struct

from stream.stored import version_2
from stream.stored.version_1 import Division, File, Tokenizer
from stream.stored.version_2 import Buffers, Layout


class Input(version_2.Input, omit_defaults=True):
    column_crcs: tuple[tuple[str, int], ...] = ()
    head_crc: int | None = None
    sample: tuple[float, float] | None = None
    sizes: tuple[int, float] | None = None


Sightings = list[tuple[int, Input]]


class Part(version_2.Part, kw_only=True):
    by_source: tuple[tuple[str, int], ...] = ()


class Counts(Struct):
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
    sequences: int = 0
    shape: str | None = None
    bos: str | None = None
    eos: str | None = None


class SourceStats(Counts):
    trained_tokens_held_out: int = 0
    share: float = 0.0
    loss_share: float = 0.0
    trained_share: float = 0.0
    epochs: float | None = None
    epochs_ended: int = 0
    bytes_read: int = 0
    bytes_total: int | None = None


class Stats(Counts):
    bins: int = 0
    bins_held_out: int = 0
    slots_used: int = 0
    fill: float = 0.0
    engine: str | None = None
    template_date: str | None = None
    by_source: dict[str, SourceStats] = {}
    ended_by: str | None = None
    used_up: str | None = None
    tokens_short: int = 0


class Sample(Struct):
    start: float
    stop: float
    file_bytes: int
    bytes_total: int
    squares_total: float
    bytes_unseen: float
    bytes_taken: int
    tokens: int
    squares: float


class Ledger(Struct, kw_only=True):
    format_version: int = 3
    settings: dict[str, Any]
    implied: dict[str, dict[str, Any]] = {}
    tokenizer: Tokenizer | None
    layout: Layout
    stats: Stats
    plan: Division
    followed: bool
    inputs: list[Input]
    failed_in: str | None = None
    offered: list[str] = []
    appends: int = 0
    mix: list[dict[str, Any]] = []
    samples: dict[str, Sample] = {}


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


class State(Struct, kw_only=True):
    format_version: int = 3
    ledger: Ledger
    buffers: Buffers
