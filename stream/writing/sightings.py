"""A note of the followed files that have been read since the last commit.

A part may take days to fill. If the run is killed meanwhile and such a file has been deleted, only this note shows
that its records are lost.
"""

from collections.abc import Callable

from msgspec.structs import replace

from stream.model.positions import InputPosition
from stream.storage.store import Store
from stream.stored.codec import decode_sightings, encode_sightings
from stream.stored.manifest import Names
from stream.threads import Pacer

_SHARE, _LEAST_SECONDS = 0.02, 0.25


class Sightings:
    def __init__(self, store: Store, location: str, names: Names) -> None:
        self._store = store
        self._location = location
        self._name = names.sightings
        self._noted: dict[int, InputPosition] = {}
        self._pacer = Pacer(_SHARE, _LEAST_SECONDS)

    def note(self, uncommitted: Callable[[], dict[int, InputPosition]]) -> None:
        if self._pacer.is_due:
            with self._pacer.timed():
                if (positions := uncommitted()) != self._noted:
                    self._store.replace(self._name, encode_sightings(positions))
                    self._noted = positions

    def added_to(self, committed: list[InputPosition]) -> list[InputPosition]:
        """The positions to resume from: the committed records, in the files as they were last seen."""
        stored, positions = self._store.read(self._name), list(committed)
        noted = {} if stored is None else decode_sightings(stored, f"{self._location}/{self._name}")
        for index, seen in noted.items():
            if index == len(positions):
                positions.append(replace(seen, line=0, crc=0, column_crcs=(), done=False))
            was = positions[index]
            if seen.size is None or (seen.line, seen.size) < (was.line, was.size or 0):  # From before the commit.
                continue
            if seen.line > was.line or was.behind or (seen.behind and seen.size != was.size):
                seen = replace(seen, line=was.line, crc=was.crc, column_crcs=was.column_crcs)
                positions[index] = replace(seen, done=False, behind=True, gone=False)
            else:
                positions[index] = replace(seen, behind=False, gone=seen.gone or was.gone)
        return positions
