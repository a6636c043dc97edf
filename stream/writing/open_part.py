"""The part of one split that is being written."""

from itertools import islice
from typing import TYPE_CHECKING

from stream.errors import DataError, ResumeError
from stream.formats import FORMATS
from stream.formats.counts import Counts
from stream.formats.reading import bins_in
from stream.model.layout import RowLayout
from stream.settings import FormatName
from stream.stored.manifest import SPLIT_FOLDER, Part, Split
from stream.stored.parts import Digest, read_part
from stream.writing.claim import ClaimedFolder
from stream.writing.counting import CountingWriter

if TYPE_CHECKING:
    from stream.model.bins import Bins


class OpenPart:
    """It is the next after those that are committed, and `stage` makes it the one after that."""

    # Its bins so far, as `Part.by_source` has them.
    _by_source: list[tuple[str, int]]

    def __init__(self, folder: ClaimedFolder, format: FormatName, split: Split, *, is_apart: bool) -> None:
        self._folder = folder
        self._format = format
        self._split = split
        self._subfolder = f"{SPLIT_FOLDER}/" if is_apart and split != "train" else ""
        last = folder.committer.last
        self._number = sum(part.split == split for part in last.manifest.parts) if last else 0
        self._begin()

    @property
    def counts(self) -> Counts:
        return self._writer.counts

    def write(self, bins: "Bins", layout: RowLayout, source: str = "") -> None:
        """`source` is that of a recipe's validation bins."""
        self._writer.write(bins, layout)
        if source:
            earlier = self._by_source.pop()[1] if self._by_source and self._by_source[-1][0] == source else 0
            self._by_source.append((source, earlier + len(bins)))
        self._digest.catch_up(self._writer.files[0])

    def stage(self, layout: RowLayout) -> Part:
        self._writer.finish(layout)
        part = self._folder.committer.stage(self._writer, self._digest, self._split, self._subfolder)
        part.by_source = tuple(self._by_source)
        self._number += 1
        self._begin()
        return part

    def stage_unfinished(self, layout: RowLayout) -> Part:
        """Its bins so far, as a private file. Nothing more can be written."""
        writer, committer = self._writer, self._folder.committer
        # The name differs from any other that a checkpoint may still point to, unless the content is the same.
        stem = f"unfinished-{self._split}-{self._number:05d}-{writer.counts.bins}"
        for part in committer.last.unfinished if committer.last else ():
            if part.files[0].name.startswith(f"{stem}."):
                return part
        writer.finish(layout)
        writer.files = [file.replace(file.with_name(stem + "".join(file.suffixes))) for file in writer.files]
        part = committer.stage(writer, self._digest, self._split, private=True)
        part.by_source = tuple(self._by_source)
        return part

    def write_again(self, unfinished: Part, layout: RowLayout) -> None:
        from stream.model.bins import Bins

        folder = self._folder
        bins = bins_in(read_part(folder.store, folder.location, self._format, unfinished, folder.names.private + "/"))
        while True:
            try:
                run = list(islice(bins, layout.run_bins))
            except DataError as error:
                raise ResumeError(f"the checkpoint is damaged: {error}") from error
            if not run:
                break
            self.write(Bins.join(run), layout)
        self._by_source = list(unfinished.by_source)

    def close(self) -> None:
        self._writer.close()

    def _begin(self) -> None:
        folder = self._folder
        name = folder.names.part(self._number, self._split) + FORMATS[self._format].part_suffixes[0]
        self._writer = CountingWriter(self._format, folder.scratch / name, f"{folder.location}/{self._subfolder}{name}")
        self._digest = Digest()
        self._by_source = []
