"""Writes a run into a folder, part by part, from wherever the last one stopped."""

import logging
from contextlib import AbstractContextManager, suppress
from itertools import islice
from typing import TYPE_CHECKING, Protocol

import msgspec

from stream.errors import DataError, ResumeError, StreamError, io_errors
from stream.formats import FORMATS
from stream.model.layout import RowLayout
from stream.model.positions import InputPosition
from stream.settings import Settings
from stream.stored.manifest import Checkpoint, Manifest, Part
from stream.stored.parts import Digest, read_part
from stream.stored.state import PART_TOKENS, Ledger, RunState
from stream.writing.claim import ClaimedFolder
from stream.writing.counting import CountingWriter

if TYPE_CHECKING:
    from stream.model.bins import Bins

log = logging.getLogger("stream")


class Resumable(Protocol):
    """What a folder needs of the run that fills it."""

    def ledger(self) -> Ledger:
        """What the run is, without its inputs."""

    def moved(self) -> dict[int, InputPosition]:
        """The positions that have not been committed, by their index."""

    def take_start(self) -> tuple[RunState, list[int]]:
        """The same as `take_changes`, but from before the first record, and with all inputs."""

    def take_changes(self) -> tuple[RunState, list[int]]:
        """All that has been read and not yet delivered. Of the inputs it has those that moved, whose indices follow."""

    def delivered(self, bins: int) -> None:
        """The next `bins` bins are now the writer's to keep."""


class PartWriter:
    """Open bins are never flushed for a checkpoint, and a part is cut only by its size, so kills change no byte."""

    def __init__(self, folder: ClaimedFolder, settings: Settings, run: Resumable, *, is_finished: bool) -> None:
        """A folder that `is_finished` is only tidied."""
        assert settings.format
        self._folder = folder
        self._format, self._part_bins = settings.format, settings.part_bins
        self._run = run
        self._is_finished = is_finished
        self._is_followed = False
        self._committer = folder.committer
        self._count = len(folder.committer.last.manifest.parts) if folder.committer.last else 0
        self._staged: list[Part] = []
        self._writer, self._digest = self._next_writer(), Digest()
        self._layout: RowLayout | None = None

    @property
    def committed(self) -> list[InputPosition]:
        return self._committer.last.manifest.inputs if self._committer.last else []

    def begin(self) -> None:
        """Call it once the tokenizer has loaded and been checked. Only then may the folder change."""
        folder, last, ledger = self._folder, self._committer.last, self._run.ledger()
        if last is None and folder.siblings and (differences := folder.siblings[0].differences(ledger)):
            raise ResumeError(f"{folder.location}: this shard does not match the others in the folder: {differences}")
        self._layout, self._is_followed = ledger.layout, ledger.followed and not self._is_finished
        with self._writing():
            self._committer.tidy(folder.scratch)
            if last is None or (last.manifest.complete and not self._is_finished):
                self._commit(is_first=True)
            elif not last.manifest.complete:
                log.info("resuming after %s records and %d parts", f"{last.manifest.stats.records_read:,}", self._count)
                if last.unfinished is not None:
                    self._write_again(last.unfinished, last.manifest.layout)

    def write(self, bins: "Bins") -> None:
        assert bins.layout
        self._layout, left = bins.layout, bins
        with self._writing():
            while len(left):
                room = self._room(left)
                head, left = left.split(len(left) if room is None else room)
                self._writer.write(head, bins.layout)
                self._digest.catch_up(self._writer.files[0])
                self._run.delivered(len(head))
                if room is not None:
                    self._stage_part()
                    # The next part must be empty at a commit, so its first bins go into the checkpoint.
                    if self._room(left) is None and not (bins.flushed and len(left)):
                        self._commit()
            if bins.flushed and self._writer.counts.bins:
                self._stage_part()
            if self._staged:
                self._commit()
            self._committer.refresh()
            if self._is_followed:
                self._folder.sightings.note(self._run.moved)

    def finish(self) -> None:
        with self._writing():
            if self._writer.counts.bins:
                self._stage_part()
            self._commit(complete=True)

    def suspend(self) -> None:
        """Checkpoint in the middle of a part, whose bins so far go into a private file."""
        writer, last, unfinished = self._writer, self._committer.last, None
        # The name differs from any other that a checkpoint may still point to, unless the content is the same.
        stem = f"unfinished-{self._count:05d}-{writer.counts.bins}"
        with self._writing():
            if last and last.unfinished and last.unfinished.files[0].name.startswith(f"{stem}."):
                unfinished = last.unfinished
            elif writer.counts.bins:
                assert self._layout
                writer.finish(self._layout)
                names = zip(writer.files, FORMATS[self._format].part_suffixes, strict=True)
                writer.files = [file.replace(file.with_name(stem + suffix)) for file, suffix in names]
                unfinished = self._committer.stage(writer, self._digest, private=True)
            self._commit(unfinished, is_last=True)

    def record_failed_input(self, error: DataError) -> None:
        """Note in the last checkpoint which input was at fault, so that it may be repaired."""
        with suppress(OSError, StreamError):  # The first error is the one to report.
            if error.file and any(each.name == error.file for each in (*self.committed, *self._run.moved().values())):
                self._committer.record_failure(error.file)

    def close(self) -> None:
        self._writer.close()

    def _writing(self) -> AbstractContextManager[None]:
        return io_errors(self._folder.location, "write to it")

    def _next_writer(self) -> CountingWriter:
        name = self._folder.names.part(self._count) + FORMATS[self._format].part_suffixes[0]
        return CountingWriter(self._format, self._folder.scratch / name, f"{self._folder.location}/{name}")

    def _write_again(self, unfinished: Part, layout: RowLayout) -> None:
        from stream.model.bins import Bins

        folder = self._folder
        bins = read_part(folder.store, folder.location, self._format, unfinished, folder.names.private + "/")
        while True:
            try:
                run = list(islice(bins, layout.run_bins))
            except DataError as error:
                raise ResumeError(f"the checkpoint is damaged: {error}") from error
            if not run:
                break
            self._writer.write(Bins.join(run), layout)

    def _room(self, bins: "Bins") -> int | None:
        """How many of `bins` complete the part, or None if they are too few. Whole records count by their tokens."""
        counts = self._writer.counts
        if self._part_bins:
            room = self._part_bins - counts.bins
        else:
            room = int(bins.token_bounds().searchsorted(PART_TOKENS - counts.tokens))
        return room if room <= len(bins) else None

    def _stage_part(self) -> None:
        assert self._layout
        self._writer.finish(self._layout)
        self._staged.append(self._committer.stage(self._writer, self._digest))
        self._count += 1
        self._writer, self._digest = self._next_writer(), Digest()

    def _commit(
        self, unfinished: Part | None = None, *, is_first: bool = False, complete: bool = False, is_last: bool = False
    ) -> None:
        state, moved = self._run.take_start() if is_first else self._run.take_changes()
        parts, self._staged = self._staged, []
        manifest = Manifest(**msgspec.structs.asdict(state.ledger), complete=complete, parts=parts)
        buffers = None
        if complete:
            manifest.rejects_bytes = state.buffers.rejects_bytes
        else:
            buffers = self._committer.stage_buffers(state.buffers, self._folder.scratch)
        self._committer.commit(Checkpoint(manifest, buffers, unfinished, moved=moved), is_last=is_last or complete)
