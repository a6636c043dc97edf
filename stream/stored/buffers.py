"""The file of a checkpoint's open bins and shuffle buffer. It is written and read one bin or sequence at a time.

Each entry is MessagePack, after its length as eight bytes, little-endian.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from stream.model.records import Sequence
from stream.packing.binning import OpenBins
from stream.packing.shuffle import ShuffleState
from stream.stored.manifest import StoredFile
from stream.stored.state import Buffers
from stream.stored.version_2 import Head, OpenBin, ReadyBin, Shuffled

_LENGTH_BYTES = 8
_BUFFER_BYTES = 1 << 20


def write_buffers(buffers: Buffers, draft: Path) -> StoredFile:
    """The name that it is to have comes from its content, so a file that a checkpoint points to never changes."""
    digest, encode = hashlib.sha256(), msgspec.msgpack.Encoder().encode
    with draft.open("wb", _BUFFER_BYTES) as file:
        for kind, fields in _entries(buffers):
            body = encode(msgspec.convert(fields, kind, from_attributes=True))
            for piece in (len(body).to_bytes(_LENGTH_BYTES, "little"), body):
                digest.update(piece)
                file.write(piece)
        return StoredFile(f"buffers-{digest.hexdigest()[:16]}.bin", file.tell(), digest.hexdigest())


def _entries(buffers: Buffers) -> Iterator[tuple[type, dict[str, Any]]]:
    bins, shuffle = buffers.open, buffers.shuffle
    counts = {"added": bins.added, "emitted": bins.emitted, "rejects_bytes": buffers.rejects_bytes}
    held = buffers.held_out
    split: dict[str, Any] = {"held_out": held and (held.added, held.emitted), "ready_held_out": buffers.ready_held_out}
    by_source = buffers.held_out_by_source
    split |= {"held_out_by_source": {name: (each.added, each.emitted) for name, each in by_source.items()}}
    yield Head, {**counts, **split, "ready_sources": buffers.ready_sources, "generator": shuffle and shuffle.generator}
    for each in filter(None, (bins, held)):
        yield from ((OpenBin, {"age": age, "sequences": own, "held_out": each is held}) for age, own in each.bins)
    for name, each in by_source.items():
        yield from ((OpenBin, {"age": age, "sequences": own, "source": name}) for age, own in each.bins)
    yield from ((Shuffled, {"sequence": sequence}) for sequence in (shuffle.held if shuffle else ()))
    yield from ((ReadyBin, {"sequences": sequences}) for sequences in buffers.ready)


def read_buffers(path: Path) -> Buffers:
    """Call it once the file's checksum has been seen to hold."""
    entries = _stored_entries(path)
    head = next(entries)
    shuffle = None if head.generator is None else ShuffleState([], head.generator)
    held = None if head.held_out is None else OpenBins(head.held_out[0], head.held_out[1], [])
    buffers = Buffers(
        OpenBins(head.added, head.emitted, []), shuffle, [], held, head.ready_held_out, rejects_bytes=head.rejects_bytes
    )
    buffers.held_out_by_source = {
        name: OpenBins(counts[0], counts[1], []) for name, counts in head.held_out_by_source.items()
    }
    buffers.ready_sources = head.ready_sources
    for entry in entries:
        if isinstance(entry, OpenBin):
            bins = held if held and entry.held_out else buffers.open
            bins = bins if entry.source is None else buffers.held_out_by_source[entry.source]
            bins.bins.append((entry.age, [(_own(each[0]), *each[1:]) for each in entry.sequences]))
        elif isinstance(entry, ReadyBin):
            buffers.ready.append(list(map(_own, entry.sequences)))
        elif shuffle is not None:
            shuffle.held.append(_own(entry.sequence))
    return buffers


def _stored_entries(path: Path) -> Iterator[Any]:
    decode = msgspec.msgpack.Decoder(Head | OpenBin | Shuffled | ReadyBin).decode
    with path.open("rb", _BUFFER_BYTES) as file:
        while length := int.from_bytes(file.read(_LENGTH_BYTES), "little"):
            yield decode(file.read(length))


def _own(stored: object) -> Sequence:
    return msgspec.convert(stored, Sequence, from_attributes=True)
