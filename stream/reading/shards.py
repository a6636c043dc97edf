"""Divides the inputs among shards. Every shard works out the same division alone."""

import hashlib
import heapq
from dataclasses import replace

import msgspec

from stream.storage.inputs import Input

BY_RECORD = "by-record"
# The least part of an average share that counts as even.
_EVEN = 0.98
_MANY_FILES = 64


class Division(msgspec.Struct, frozen=True):
    """Digests of the inputs' names, and of how they are dealt out, by which shards can tell that they agree."""

    listing: str
    division: str


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def listing_of(inputs: list[Input]) -> str:
    return _digest([each.name for each in inputs])


def combined(divisions: list[Division]) -> Division:
    return Division(_digest([each.listing for each in divisions]), _digest([each.division for each in divisions]))


def share_of(
    inputs: list[Input], shard: int, shards: int, *, by_record: bool = False, even: bool = False, alike: bool = False
) -> tuple[list[Input], Division]:
    """One shard's inputs, and the division among all.

    Whole files are dealt out, largest first, each to the shard that has least so far. A file worth several shares is
    first cut into interleaved records, as are the largest files for as long as there are too few to go round. For
    shares that must be `even`, all files are cut finer until they nearly are. Shares that must be `alike` in what
    they hold each have parts of many files, since files of one size may differ in their tokens.
    """
    listing = listing_of(inputs)
    sizes, fineness = [max(each.dealt_size or each.size or 0, 1) for each in inputs], 1
    while alike and fineness * len(inputs) < _MANY_FILES * shards and fineness < shards:
        fineness *= 2
    while fineness < shards and not by_record and all(each.size is not None for each in inputs):
        owners, least = _dealt(sizes, shards, fineness)
        if even and least < _EVEN * sum(sizes) / shards:
            fineness *= 2
            continue
        share = [
            replace(each, stride=len(cuts), residues=tuple(cut for cut, owner in enumerate(cuts) if owner == shard))
            for each, cuts in zip(inputs, owners, strict=True)
            if shard in cuts
        ]
        # Shards that interleave a file's records must all see the same file.
        division = [(cuts, size if len(cuts) > 1 else None) for cuts, size in zip(owners, sizes, strict=True)]
        return share, Division(listing, _digest(division))
    share = [replace(each, stride=shards, residues=(shard,)) for each in inputs] if shards > 1 else list(inputs)
    return share, Division(listing, BY_RECORD)


def _dealt(sizes: list[int], shards: int, fineness: int) -> tuple[list[list[int]], float]:
    """For each file the owner of each of its cuts, and the bytes of the shard that has least."""
    total = sum(sizes)
    strides = [fineness * max(1, (2 * size * shards + total) // (2 * total)) for size in sizes]
    for _ in range(shards - sum(strides)):
        strides[max(range(len(sizes)), key=lambda file: sizes[file] / strides[file])] += 1
    pieces = sorted(
        (-sizes[file] / strides[file], file, cut) for file in range(len(sizes)) for cut in range(strides[file])
    )
    loads = [(0.0, number) for number in range(shards)]
    owners: list[list[int]] = [[] for _ in sizes]
    for minus_size, file, _ in pieces:
        load, number = loads[0]
        heapq.heapreplace(loads, (load - minus_size, number))
        owners[file].append(number)
    return owners, loads[0][0]
