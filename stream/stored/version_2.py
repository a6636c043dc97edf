"""Format version 2 as it lies on disk. Released files must always decode with these, so a key may only be added.

The run's own structs have fields of the same names, and are converted to these on their way out and back.
"""

from msgspec import Struct

from stream.stored import version_1
from stream.stored.version_1 import Buffers, File, Part, Sequence


class Input(version_1.Input, omit_defaults=True):
    birth: int | None = None
    behind: bool = False
    gone: bool = False
    append: int = 0
    cursor: str | None = None


class Ledger(version_1.Ledger, kw_only=True):
    format_version: int = 2
    inputs: list[Input]  # type: ignore[assignment]
    appends: int = 0


class Manifest(Ledger, kw_only=True):
    complete: bool
    rejects_bytes: int | None = None
    parts: list[Part]


class Checkpoint(Struct):
    manifest: Manifest
    buffers: File | None
    unfinished: Part | None = None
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


class OpenBin(Struct, tag=True):
    age: int
    # Each with its size, order and age.
    sequences: list[tuple[Sequence, int, int, int]]


class Shuffled(Struct, tag=True):
    sequence: Sequence


class ReadyBin(Struct, tag=True):
    sequences: list[Sequence]
