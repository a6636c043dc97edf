"""Makes a shard's damaged parts again. The same records and settings give the same bins, so it only picks those out."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stream.errors import DataError, Stopped, io_errors, printable
from stream.reading.schedule import Schedule
from stream.settings import Settings
from stream.stored.manifest import Part, Split
from stream.stored.parts import Digest, checked_files
from stream.writing.claim import ClaimedFolder
from stream.writing.commit import lost_part
from stream.writing.counting import CountingWriter

if TYPE_CHECKING:
    from stream.model.bins import Bins

log = logging.getLogger("stream")

# To check more than this takes long enough to be worth a line.
_MANY_BYTES = 1 << 30


def can_remake(schedule: Schedule, settings: Settings) -> bool:
    """Whether one more run can read all that the shard has had, in the same order."""
    is_spent = any(each.is_stream and not isinstance(each.items, list | tuple) for each in schedule.listed)
    return not (is_spent or schedule.growing or schedule.appends or settings.append)


def damaged_among(parts: list[Part], folder: ClaimedFolder, stopping: Callable[[], bool]) -> list[Part]:
    if (size := sum(file.bytes for part in parts for file in part.files)) > _MANY_BYTES:
        log.info("checking the %.1f GB of parts that were there already", size / 1e9)
    damaged = []
    for part in parts:
        if stopping():
            raise Stopped
        try:
            with checked_files(folder.store, folder.location, part.files):
                pass
        except DataError:
            damaged.append(part)
    return damaged


@dataclass
class _Wanted:
    name: str
    part: Part
    # The number of its first bin in its split.
    start: int
    writer: CountingWriter


class Remaker:
    """An output for a run from the shard's start. A part is replaced only by one with the checksums of the manifest."""

    def __init__(self, folder: ClaimedFolder, damaged: list[Part]) -> None:
        self._folder, manifest = folder, folder.manifest
        self._seen = Counter[Split]()
        self._wanted: list[_Wanted] = []
        names, before = {part.files[0].name for part in damaged}, Counter[Split]()
        for part in manifest.parts:
            if (name := part.files[0].name) in names:
                # Under its own name, half a file could be taken for one that is staged.
                draft, name = folder.scratch / f"remade-{Path(name).name}", f"{folder.location}/{name}"
                writer = CountingWriter(manifest.settings["format"], draft, name)
                self._wanted.append(_Wanted(name, part, before[part.split], writer))
            before[part.split] += part.bins

    @property
    def is_done(self) -> bool:
        return not self._wanted

    def write(self, bins: "Bins") -> None:
        assert bins.layout
        split: Split = "validation" if bins.held_out else "train"
        first = self._seen[split]
        self._seen[split] += len(bins)
        for each in [each for each in self._wanted if each.part.split == split and each.start < self._seen[split]]:
            start, stop = max(each.start - first, 0), min(each.start + each.part.bins - first, len(bins))
            if start < stop:
                each.writer.write(bins.split(stop)[0].split(start)[1], bins.layout)
            if each.writer.counts.bins == each.part.bins:
                each.writer.finish(bins.layout)
                self._replace(each)
                self._wanted.remove(each)

    def _replace(self, each: _Wanted) -> None:
        folder, files = self._folder, each.part.files
        with io_errors(folder.location, "write to it"):
            if [Digest().describe(path).sha256 for path in each.writer.files] != [file.sha256 for file in files]:
                raise lost_part(each.name, "it comes out differently when it is made again")
            for path, file in zip(each.writer.files, files, strict=True):
                folder.store.stage(path.replace(path.with_name(Path(file.name).name)), file.name)
                folder.store.reveal(file.name)
        log.warning("%s was missing or damaged, and has been made again", printable(each.name))

    def commit(self) -> None:
        if self._wanted:
            raise lost_part(self._wanted[0].name, "the input ends before it")

    def close(self) -> None:
        for each in self._wanted:
            each.writer.close()
            for path in each.writer.files:
                path.unlink(missing_ok=True)
