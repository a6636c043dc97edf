"""Format version 1 as it lies on disk. Released files must always decode with these, so they never change.

The run's own structs have fields of the same names, and are converted from these.
"""

from typing import Any

from msgspec import Struct


class Input(Struct, omit_defaults=True):
    name: str
    size: int | None = None
    stamp: str | None = None
    line: int = 0
    crc: int = 0
    done: bool = False
    stride: int = 1
    residues: tuple[int, ...] = (0,)
    inode: int | None = None
    first_crc: int | None = None


class Tokenizer(Struct):
    name: str
    fingerprint: str
    chat_template: str | None
    engine: str


class Layout(Struct):
    pack_size: int
    align: int = 1
    pad: bool = False
    shift: int = 0
    sources: bool = False
    pad_id: int = 0
    masked: bool = False
    vocab_size: int | None = None
    whole_records: bool = False


class Stats(Struct):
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
    slots_used: int = 0
    fill: float = 0.0
    shape: str | None = None
    engine: str | None = None
    template_date: str | None = None
    bos: str | None = None
    eos: str | None = None
    records_noted: dict[str, int] = {}
    first_noted: dict[str, str] = {}


class Division(Struct):
    listing: str
    division: str


class Ledger(Struct, kw_only=True):
    format_version: int = 1
    settings: dict[str, Any]
    tokenizer: Tokenizer | None
    layout: Layout
    stats: Stats
    plan: Division
    followed: bool
    inputs: list[Input]
    failed_in: str | None = None


class File(Struct):
    name: str
    bytes: int
    sha256: str


class Part(Struct, kw_only=True):
    bins: int = 0
    sequences: int = 0
    tokens: int = 0
    slots: int = 0
    longest_sequence: int = 0
    most_sequences: int = 0
    emptiest_bin: int = 0
    files: list[File]


class Manifest(Ledger, kw_only=True):
    complete: bool
    parts: list[Part]


class Sequence(Struct, gc=False):
    ids: bytes
    mask: bytes | None = None
    file: str = ""
    line: int = 0
    first_token: int = 0


class OpenBins(Struct):
    added: int
    emitted: int
    # Each bin's age, and its sequences, each with its size, order and age.
    bins: list[tuple[int, list[tuple[Sequence, int, int, int]]]]


class Shuffle(Struct):
    held: list[Sequence]
    generator: tuple[int, ...]


class Buffers(Struct):
    open: OpenBins
    shuffle: Shuffle | None
    ready: list[list[Sequence]]
    rejects_bytes: int


class Checkpoint(Struct):
    manifest: Manifest
    buffers: Buffers | None
    unfinished: Part | None = None


class State(Struct, kw_only=True):
    format_version: int = 1
    ledger: Ledger
    buffers: Buffers | None
