"""The commits that a shard's manifest does not show yet.

Writing a manifest costs as much as the folder has parts and inputs, so a large one is written only now and then. In
between, each checkpoint is also kept as an entry of the journal, named after the SHA-256 of the file before it:

    manifest.json  ->  journal-<of the manifest>.json  ->  journal-<of that entry>.json  ->  ...

So entries that an interrupted clean-up left behind lead from nowhere, and a reader always sees a state that once was.
"""

import hashlib
from typing import NamedTuple

from stream.storage.store import Store
from stream.stored.codec import decode_checkpoint, decode_manifest, decode_totals
from stream.stored.manifest import Manifest, Names


class History(NamedTuple):
    """`head` is the SHA-256 of the last file that was read, and `entries` are the names of the journal's."""

    manifest: Manifest
    head: str
    entries: list[str]


def digest_of(stored: bytes) -> str:
    return hashlib.sha256(stored).hexdigest()


def read_history(store: Store, location: str, names: Names, until: str | None = None) -> History | None:
    """A shard's manifest with its journal applied: all of it, or `until` a head. None if there is no manifest."""
    if (stored := store.read(names.manifest)) is None:
        return None
    manifest, head, entries = decode_manifest(stored, f"{location}/{names.manifest}"), digest_of(stored), []
    while not manifest.complete and head != until and (stored := store.read(name := names.journal(head))) is not None:
        manifest, head = decode_checkpoint(stored, f"{location}/{name}")[0].applied_to(manifest), digest_of(stored)
        entries.append(name)
    return History(manifest, head, entries)


def read_manifests(store: Store, location: str, *, brief: bool = False) -> dict[Names, Manifest]:
    """Those of all the shards in a folder. `brief` ones have no parts and no inputs, and may lag behind the journal."""
    shards = filter(None, map(Names.of_manifest, sorted(each for each in store.names() if each.startswith("manifest"))))
    if brief:
        stored = {names: store.read(names.manifest) for names in shards}
        return {names: decode_totals(each, f"{location}/{names.manifest}") for names, each in stored.items() if each}
    return {names: history.manifest for names in shards if (history := read_history(store, location, names))}
