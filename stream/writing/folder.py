"""Writes a run into a folder, part by part, from wherever the last one stopped."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import msgspec

from stream.errors import DataError, ResumeError, StreamError, io_errors
from stream.formats import FORMATS, layout_for, require_library
from stream.model.layout import RowLayout
from stream.settings import PathLike, Settings
from stream.storage.store import Store, open_store
from stream.stored.manifest import Checkpoint, Manifest, Names, Part
from stream.stored.parts import read_part
from stream.stored.state import RunState, as_begun, changes_since
from stream.writing.commit import Committer, refuse_foreign, sibling_manifest
from stream.writing.counting import CountingWriter

if TYPE_CHECKING:
    from stream.model.bins import Bins

log = logging.getLogger("stream")

_PART_TOKENS = 1 << 25


def folder_settings(settings: Settings) -> Settings:
    """`settings` with the defaults of a folder filled in."""
    part_bins = settings.part_bins or (settings.pack_size and max(1, _PART_TOKENS // settings.pack_size))
    shard = settings.shard if settings.share[1] > 1 else None
    settings = replace(settings, format=settings.format or "jsonl", part_bins=part_bins, shard=shard)
    layout_for(settings)
    require_library(settings.format or "jsonl")
    return settings


@dataclass(frozen=True)
class ClaimedFolder:
    """A folder in which this run is the only writer of its shard. `sibling` is the manifest of another shard."""

    location: str
    names: Names
    store: Store
    committer: Committer
    scratch: Path
    sibling: Manifest | None

    @property
    def saved(self) -> RunState | None:
        last = self.committer.last
        return RunState(ledger=last.manifest, buffers=last.buffers) if last else None


@contextmanager
def claim_folder(
    out_dir: PathLike, settings: Settings, reports: list[str], stopping: Callable[[], bool]
) -> Iterator[ClaimedFolder]:
    """`reports` are the other files that the run writes, which may lie in the folder."""
    location, names = os.fspath(out_dir), Names(*settings.share)
    with ExitStack() as stack:
        with io_errors(location, "write to it"):
            store = open_store(location, stopping)
            refuse_foreign(store, location, names, reports)
            scratch = stack.enter_context(store.claim(names.private))
            committer = Committer(store, location, names)
            if committer.last is not None and _starts_afresh(committer.last.manifest, settings):
                committer.last = None
            sibling = sibling_manifest(store, location, names) if committer.last is None else None
        if committer.last is not None and committer.last.manifest.complete and settings.follow:
            raise ResumeError(f"{location}: this folder is finished, so --follow cannot add to it")
        yield ClaimedFolder(location, names, store, committer, scratch, sibling)


def _starts_afresh(last: Manifest, settings: Settings) -> bool:
    """A shard whose input is being repaired must keep its share of the files, so that one resumes."""
    is_repair = settings.shard and last.failed_in and not changes_since(last, as_begun(settings, last.settings))
    return last.is_false_start and not is_repair


class Resumable(Protocol):
    """What a folder needs of the run that fills it."""

    def state(self) -> RunState:
        """All that has been read and not yet delivered."""

    def delivered(self, bins: int) -> None:
        """The next `bins` bins are now the writer's to keep."""


class PartWriter:
    """Open bins are never flushed for a checkpoint, and a part is cut only by its size, so kills change no byte."""

    def __init__(self, folder: ClaimedFolder, settings: Settings, run: Resumable) -> None:
        assert settings.format
        self._folder = folder
        self._format, self._part_bins = settings.format, settings.part_bins
        self._run = run
        self._committer = folder.committer
        self._parts = list(folder.committer.last.manifest.parts) if folder.committer.last else []
        self._writer = self._next_writer()
        self._layout: RowLayout | None = None

    def begin(self) -> None:
        """Call it once the tokenizer has loaded and been checked. Only then may the folder change."""
        folder, last, ledger = self._folder, self._committer.last, self._run.state().ledger
        if folder.sibling is not None and (differences := folder.sibling.differences(ledger)):
            raise ResumeError(f"{folder.location}: this shard does not match the others in the folder: {differences}")
        self._layout = ledger.layout
        with self._writing():
            self._committer.tidy()
            if last is None:
                self._commit()
            elif not last.manifest.complete:
                log.info("resuming after %s records and %d parts", f"{ledger.stats.records_read:,}", len(self._parts))
                if last.unfinished is not None:
                    self._write_again(last.unfinished, last.manifest.layout)

    def write(self, bins: "Bins") -> None:
        assert bins.layout
        self._layout, count, left = bins.layout, len(self._parts), bins
        with self._writing():
            while len(left):
                room = self._room(left)
                head, left = left.split(len(left) if room is None else room)
                self._writer.write(head, bins.layout)
                self._run.delivered(len(head))
                if room is not None:
                    self._stage_part()
                    # The next part must be empty at a commit, so its first bins go into the checkpoint.
                    if self._room(left) is None and not (bins.flushed and len(left)):
                        self._commit()
                        count = len(self._parts)
            if bins.flushed and self._writer.counts.bins:
                self._stage_part()
            if len(self._parts) > count:
                self._commit()

    def finish(self) -> None:
        with self._writing():
            if self._writer.counts.bins:
                self._stage_part()
            self._commit(complete=True)

    def suspend(self) -> None:
        """Checkpoint in the middle of a part, whose bins so far go into a private file."""
        writer, last, unfinished = self._writer, self._committer.last, None
        # The name differs from any other that a checkpoint may still point to, unless the content is the same.
        stem = f"unfinished-{len(self._parts):05d}-{writer.counts.bins}"
        with self._writing():
            if last and last.unfinished and last.unfinished.files[0].name.startswith(f"{stem}."):
                unfinished = last.unfinished
            elif writer.counts.bins:
                assert self._layout
                writer.finish(self._layout)
                names = zip(writer.files, FORMATS[self._format].part_suffixes, strict=True)
                writer.files = [file.replace(file.with_name(stem + suffix)) for file, suffix in names]
                unfinished = self._committer.stage(writer, private=True)
            self._commit(unfinished)

    def record_failed_input(self, error: DataError) -> None:
        """Note in the last checkpoint which input was at fault, so that it may be repaired."""
        last = self._committer.last
        with suppress(OSError, StreamError):  # The first error is the one to report.
            if last is not None and any(each.name == error.file for each in self._run.state().ledger.inputs):
                manifest = msgspec.structs.replace(last.manifest, failed_in=error.file)
                self._committer.commit(msgspec.structs.replace(last, manifest=manifest))

    def close(self) -> None:
        self._writer.close()

    def _writing(self) -> AbstractContextManager[None]:
        return io_errors(self._folder.location, "write to it")

    def _next_writer(self) -> CountingWriter:
        name = self._folder.names.part(len(self._parts)) + FORMATS[self._format].part_suffixes[0]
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
            room = int(bins.token_bounds().searchsorted(_PART_TOKENS - counts.tokens))
        return room if room <= len(bins) else None

    def _stage_part(self) -> None:
        assert self._layout
        self._writer.finish(self._layout)
        self._parts.append(self._committer.stage(self._writer))
        self._writer = self._next_writer()

    def _commit(self, unfinished: Part | None = None, *, complete: bool = False) -> None:
        state = self._run.state()
        manifest = Manifest(**msgspec.structs.asdict(state.ledger), complete=complete, parts=list(self._parts))
        self._committer.commit(Checkpoint(manifest, None if complete else state.buffers, unfinished))
