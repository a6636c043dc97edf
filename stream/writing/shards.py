"""What concerns all the shards of a folder, for a job that runs them all."""

import os
from collections.abc import Callable
from dataclasses import replace

import msgspec

from stream.errors import io_errors
from stream.settings import PathLike
from stream.storage.inputs import Input
from stream.storage.paths import PRIVATE_FOLDER
from stream.storage.store import open_store
from stream.stored.codec import damaged
from stream.stored.manifest import Manifest, Names
from stream.stored.parts import visible_sizes
from stream.writing.commit import Committer
from stream.writing.rejects import piece_of

# The sizes by which inputs that failed, and so may have been repaired since, were dealt out.
_DEALT_SIZES = f"{PRIVATE_FOLDER}/dealt-sizes.json"


class Shards:
    """`count` is None for a new folder. `manifests` are those of the last commits, unless it is one stream."""

    def __init__(self, location: str, stopping: Callable[[], bool]) -> None:
        self._location = location
        with io_errors(location, "write to it"):
            self._store = store = open_store(location, stopping)
            # A shard's private folder comes before its manifest, and has the same tag.
            claimed = [f"manifest{run.removeprefix('run')}.json" for run in store.sizes(PRIVATE_FOLDER)]
            self._names = sorted(set(filter(None, map(Names.of_manifest, [*store.names(), *claimed]))))
            self.count = self._names[0].shards if self._names else None
            commits = {each.shard: Committer(store, location, each).last for each in self._names if each.shards > 1}
        self.manifests: dict[int, Manifest] = {shard: last.manifest for shard, last in commits.items() if last}

    @property
    def first(self) -> Manifest | None:
        """One that the others must agree with."""
        return next((each for each in self.manifests.values() if not each.is_false_start), None)

    @property
    def are_false_starts(self) -> bool:
        return self.count not in (None, 1) and self.first is None

    @property
    def are_level(self) -> bool:
        """All are finished, and have had the same appends."""
        states = {(each.complete, each.appends) for each in self.manifests.values()}
        return len(self.manifests) == self.count and len(states) == 1 and states.pop()[0]

    @property
    def have_become_one(self) -> bool:
        """The last shard has gone on as one stream."""
        return len(self.manifests) == self.count and any(not each.settings["shard"] for each in self.manifests.values())

    def remove_false_starts(self, rejects: PathLike | None) -> None:
        """So that the folder can be divided in another way."""
        with io_errors(self._location, "write to it"):
            for names in self._names:
                with self._store.claim(names.private):
                    for name in (names.manifest, *filter(names.is_part, visible_sizes(self._store))):
                        self._store.remove(name)
                    self._store.remove(_DEALT_SIZES)
                    self._store.remove_claimed()
                if rejects and (piece := piece_of(rejects, names)) != os.fspath(rejects) and os.path.exists(piece):
                    os.remove(piece)

    def as_dealt(self, inputs: list[Input]) -> list[Input]:
        """A repair changes a file's size. A shard that begins after it must still deal as the earlier ones did."""
        with io_errors(self._location, "write to it"):
            stored = self._store.read(_DEALT_SIZES) if self.manifests else None
            try:
                known = sizes = msgspec.json.decode(stored or b"{}", type=dict[str, int | None])
            except ValueError:
                raise damaged(f"{self._location}/{_DEALT_SIZES}") from None
            for shard, manifest in self.manifests.items() if self.first else ():
                sizes = {was.name: was.size for was in manifest.inputs if was.name == manifest.failed_in} | sizes
                if sizes != known:
                    with self._store.claim(Names(shard, self.count or 1).private):
                        self._store.replace(_DEALT_SIZES, msgspec.json.encode(known := sizes))
        return [replace(each, dealt_size=sizes.get(each.label)) for each in inputs] if sizes else inputs
