"""Writes a run into a folder, part by part, from wherever the last one stopped."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, Self

import msgspec

from stream.errors import DataError, ResumeError, Stopped, StreamError, io_errors
from stream.formats import FORMATS, layout_for
from stream.model.positions import InputPosition
from stream.reading.queues import cursor_of
from stream.reading.schedule import Schedule
from stream.settings import Settings
from stream.storage.inputs import QUEUE
from stream.stored.manifest import PART_PREFIXES, Checkpoint, Manifest, Part
from stream.stored.state import PART_TOKENS, Ledger, RunState, remedies_offered_by
from stream.writing.claim import ClaimedFolder
from stream.writing.open_part import OpenPart
from stream.writing.remaking import can_remake

if TYPE_CHECKING:
    from stream.model.bins import Bins

log = logging.getLogger("stream")


class Resumable(Protocol):
    """What a folder needs of the state of the run that fills it."""

    def ledger(self) -> Ledger: ...

    def snapshot(self) -> tuple[RunState, list[int]]: ...

    def moved(self) -> dict[int, InputPosition]: ...

    def committed(self, positions: Iterable[tuple[int, InputPosition]]) -> None: ...

    def delivered(self, bins: int) -> None: ...


class FolderOutput:
    """Open bins are never flushed for a checkpoint, and a part is cut only by its size, so kills change no byte.

    A part of the validation split ends wherever one of the training split does, so one commit covers both.
    Make it before the run has taken a record. `acknowledge` is given each cursor of a queue that is committed.
    """

    def __init__(
        self,
        folder: ClaimedFolder,
        settings: Settings,
        schedule: Schedule,
        run: Resumable,
        acknowledge: Callable[[Any], None],
    ) -> None:
        assert settings.format
        self._folder = folder
        self._committer = folder.committer
        self._part_bins = settings.part_bins
        self._run = run
        # A folder that is finished is only tidied.
        self._is_finished = schedule.is_finished
        self._is_followed = schedule.growing and not schedule.is_finished
        self._staged: list[Part] = []
        # The parts of one split stay together, where an earlier release has begun to put them.
        is_apart = FORMATS[settings.format].reads_whole_folder and not folder.is_of_earlier_release
        self._open = {split: OpenPart(folder, settings.format, split, is_apart=is_apart) for split in PART_PREFIXES}
        self._can_remake = can_remake(schedule, settings)
        self._layout = layout_for(settings)
        # The first commit holds no record, so that an input which then fails can still be withdrawn.
        last = self._committer.last
        self._start = run.snapshot() if last is None or (last.manifest.complete and not self._is_finished) else None
        self._has_begun = False
        # A change to the folder was cut off at an unknown point, so no checkpoint may follow.
        self._is_torn = False
        self._acknowledge = acknowledge
        self._queue = next((index for index, each in schedule.unread.items() if each.name == QUEUE), None)
        self._acknowledged: str | None = None

    def __enter__(self) -> Self:
        return self

    def _begin(self) -> None:
        """The first bins show that the tokenizer has loaded and been checked. Only then may the folder change."""
        folder, last, ledger = self._folder, self._committer.last, self._run.ledger()
        if last is None and folder.siblings and (differences := folder.siblings[0].differences(ledger)):
            raise ResumeError(f"{folder.location}: this shard does not match the others in the folder: {differences}")
        with self._changing():
            self._committer.tidy(folder.scratch, can_remake=self._can_remake)
            if self._start is not None:
                (start, indices), self._start = self._start, None
                start.ledger.tokenizer = ledger.tokenizer
                self._checkpoint(snapshot=(start, indices))
            elif last and not last.manifest.complete:
                records, parts = last.manifest.stats.records_read, len(last.manifest.parts)
                log.info("resuming after %s records and %d parts", f"{records:,}", parts)
                for part in last.unfinished:
                    self._open[part.split].write_again(part, last.manifest.layout)
        self._run.committed(enumerate(self._committed))
        self._has_begun = True

    def write(self, bins: "Bins") -> None:
        assert bins.layout
        if not self._has_begun:
            self._begin()
        self._layout, left = bins.layout, bins
        with self._changing():
            while len(left):
                room = None if bins.held_out else self._room(left)
                head, left = left.split(len(left) if room is None else room)
                self._open["validation" if bins.held_out else "train"].write(head, bins.layout, bins.held_out_of)
                self._run.delivered(len(head))
                if room is not None:
                    self._stage_parts()
                    # The next part must be empty at a commit, so its first bins go into the checkpoint.
                    if self._room(left) is None and not (bins.flushed and len(left)):
                        self._checkpoint()
            if bins.flushed:
                self._stage_parts()
            if self._staged or (bins.flushed and not self._is_finished and self._run.moved()):
                self._checkpoint()
            self._committer.refresh()
            if self._is_followed:
                self._folder.sightings.note(self._run.moved)

    def commit(self) -> None:
        with self._changing():
            if not self._is_finished:
                self._stage_parts()
                self._checkpoint(complete=True)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        """A stop checkpoints. So does a failure in a feed, whose files may be deleted before they can be read again."""
        try:
            if not self._has_begun or self._is_finished:
                return
            if isinstance(error, Stopped):
                self._suspend()
            elif isinstance(error, Exception) and self._is_followed:
                with suppress(Exception):  # The first error is the one to report.
                    self._suspend()
            if isinstance(error, DataError):
                self._record_failed_input(error)
        finally:
            for part in self._open.values():
                part.close()

    def _suspend(self) -> None:
        """Checkpoint in the middle of a part, whose bins so far go into a private file."""
        if self._is_torn:
            self._acknowledge_commit()
            return
        with self._changing():
            unfinished = [part.stage_unfinished(self._layout) for part in self._open.values() if part.counts.bins]
            self._checkpoint(unfinished, is_last=True)

    def _record_failed_input(self, error: DataError) -> None:
        """Note in the last checkpoint which input was at fault, so that it may be repaired or an option be added."""
        with suppress(OSError, StreamError):  # The first error is the one to report.
            if error.file and any(each.name == error.file for each in (*self._committed, *self._run.moved().values())):
                self._committer.record_failure(error.file, remedies_offered_by(error))

    @property
    def _committed(self) -> list[InputPosition]:
        return self._committer.last.manifest.inputs if self._committer.last else []

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Around each change to the folder. What it has committed is then acknowledged."""
        self._is_torn = True
        with io_errors(self._folder.location, "write to it"):
            yield
        self._acknowledge_commit()
        self._is_torn = False

    def _acknowledge_commit(self) -> None:
        """The first may be of an earlier run, which died before it could say so."""
        if self._queue is not None and self._queue < len(self._committed):
            position = self._committed[self._queue]
            if position.cursor != self._acknowledged:
                self._acknowledged = position.cursor
                self._acknowledge(cursor_of(position))

    def _room(self, bins: "Bins") -> int | None:
        """How many of `bins` complete the part, or None if they are too few. Whole records count by their tokens."""
        counts = self._open["train"].counts
        if self._part_bins:
            room = self._part_bins - counts.bins
        else:
            room = int(bins.token_bounds().searchsorted(PART_TOKENS - counts.tokens))
        return room if room <= len(bins) else None

    def _stage_parts(self) -> None:
        self._staged += [part.stage(self._layout) for part in self._open.values() if part.counts.bins]

    def _checkpoint(
        self,
        unfinished: Sequence[Part] = (),
        *,
        snapshot: tuple[RunState, list[int]] | None = None,
        complete: bool = False,
        is_last: bool = False,
    ) -> None:
        state, moved = snapshot or self._run.snapshot()
        parts, self._staged = self._staged, []
        manifest = Manifest(**msgspec.structs.asdict(state.ledger), complete=complete, parts=parts)
        buffers = None
        if complete:
            manifest.rejects_bytes = state.buffers.rejects_bytes
            manifest.offered = manifest.offered if self._folder.names.shards > 1 else []  # Only for other shards.
        else:
            buffers = self._committer.stage_buffers(state.buffers, self._folder.scratch)
        self._committer.commit(
            Checkpoint(manifest, buffers, list(unfinished), moved=moved), is_last=is_last or complete
        )
        self._run.committed(zip(moved, state.ledger.inputs, strict=True))
