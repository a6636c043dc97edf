"""What concerns all the shards of a folder, for a job that runs them all."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec

from stream.errors import io_errors
from stream.settings import PathLike, Settings
from stream.storage.inputs import Input
from stream.storage.paths import PRIVATE_FOLDER
from stream.storage.store import open_store
from stream.stored.codec import damaged
from stream.stored.manifest import PART_STARTS, Manifest, Names
from stream.stored.parts import visible_sizes
from stream.writing.claim import refuse_foreign
from stream.writing.commit import Committer
from stream.writing.rejects import piece_of

# The size of each input when the job began. Files may since have been repaired or added, and a shard that begins later
# must still deal them out as the earlier ones did.
_DEALT = f"{PRIVATE_FOLDER}/dealt.json"


class Shards:
    """`count` is None for a new folder. `manifests` are those of the last commits, in order, if there are several."""

    def __init__(self, location: str, stopping: Callable[[], bool]) -> None:
        self._location = location
        with io_errors(location, "write to it"):
            self._store = store = open_store(location, stopping)
            visible = store.names()
            # A shard's private folder comes before its manifest, and has the same tag.
            claimed = [f"manifest{run.removeprefix('run')}.json" for run in store.sizes(PRIVATE_FOLDER)]
            self._names = sorted(set(filter(None, map(Names.of_manifest, [*visible, *claimed]))))
            self.count = self._names[0].shards if self._names else None
            # The manifest of one long stream is large, and its run will read it anyway.
            is_long_stream = self.count == 1 and any(name.startswith(PART_STARTS) for name in visible)
            commits = {} if is_long_stream else {each: Committer(store, location, each).last for each in self._names}
        manifests = {names.shard: last.manifest for names, last in commits.items() if last}
        self.manifests = manifests if self.count != 1 else {}
        self.is_false_start = bool(commits) and _is_false_start(list(manifests.values()))

    @property
    def first(self) -> Manifest | None:
        """One that the others must agree with."""
        return next((each for each in self.manifests.values() if not each.is_false_start), None)

    @property
    def are_level(self) -> bool:
        """All are finished, and have had the same appends."""
        states = {(each.complete, each.appends) for each in self.manifests.values()}
        return len(self.manifests) == self.count and len(states) == 1 and states.pop()[0]

    @property
    def have_become_one(self) -> bool:
        return len(self.manifests) == self.count and not all(each.is_shard for each in self.manifests.values())

    def remove(self, rejects: PathLike | None) -> None:
        """Remove a false start, so that the folder can be begun in any other way."""
        with io_errors(self._location, "write to it"):
            for names in self._names:
                with self._store.claim(names.private):
                    for name in (_DEALT, names.manifest, *filter(names.is_part, visible_sizes(self._store))):
                        self._store.remove(name)
                    self._store.remove_claimed()
                if rejects and (piece := piece_of(rejects, names)) != piece_of(rejects, Names(0, 1)):
                    with suppress(FileNotFoundError):
                        os.remove(piece)

    def note_dealt(self, inputs: Iterable[Input], count: int, settings: Settings, reports: list[str]) -> None:
        """In a new folder. `reports` are the other files that the job writes, which may lie in it."""
        with io_errors(self._location, "write to it"):
            refuse_foreign(self._store, self._location, first := Names(0, count), settings, reports)
            with self._store.claim(first.private):
                self._store.replace(_DEALT, msgspec.json.encode({each.label: each.size for each in inputs}))

    def dealt(self) -> dict[str, int | None]:
        """By the inputs' names. It is empty for shards that were begun by hand."""
        with io_errors(self._location, "read it"):
            stored = self._store.read(_DEALT)
        try:
            return msgspec.json.decode(stored or b"{}", type=dict[str, int | None])
        except ValueError:
            raise damaged(f"{self._location}/{_DEALT}") from None


def _is_false_start(manifests: list[Manifest]) -> bool:
    """As for one stream. Shards that are finished may yet be one, since only their driver sees that none packed."""
    if len(manifests) == 1 and not manifests[0].is_shard:
        return manifests[0].is_false_start
    has_failed = any(each.failed_in for each in manifests) or not any(each.stats.records_packed for each in manifests)
    return has_failed and not any(each.parts or each.followed or each.appends for each in manifests)
