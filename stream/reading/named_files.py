"""An iterable that yields paths. It stays one input, with the records of its files numbered through them all."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from stream.errors import DataError
from stream.model.batches import Batch
from stream.reading.frame_source import FrameSource
from stream.reading.objects import NamedPath
from stream.reading.raw_records import Frames, FrameStream, Raw
from stream.storage.inputs import ITERABLE, Input
from stream.storage.listing import list_pattern


class NamedFiles:
    def __init__(self, source: FrameSource, refuse_protected: Callable[[Input], None]) -> None:
        self._source = source
        self._refuse_protected = refuse_protected
        self._seen: set[str] = set()
        # The file of the last frames, and the last number that those before it took.
        self._file: str | None = None
        self._offset = self._last = 0

    def frames(self, each: Input) -> FrameStream:
        return self._source.frames(each) if each.items is None else self._of_items(each)

    def _of_items(self, each: Input) -> FrameStream:
        """Those of an iterable of records pass unchanged."""
        with closing(self._source.frames(each)) as stream:
            for frames in stream:
                if not (frames.records and isinstance(frames.records[0], NamedPath)):
                    yield frames
                    continue
                for path in frames.records:
                    assert isinstance(path, NamedPath)
                    for file in list_pattern(os.fsdecode(bytes(path)), self._source.settings.exclude, asks=True):
                        yield from self._frames_of(file)

    def placed(self, batch: Batch[Raw]) -> Batch[Raw]:
        """The batch of the last frames, with the name and the lines of its own file."""
        offset, progress = self._offset, batch.progress
        if self._file is None or not batch.lines or progress is None or (before := progress.before) is None:
            return batch
        progress = replace(progress, before=lambda line: before(line + offset))
        return batch.changed(file=self._file, lines=[line - offset for line in batch.lines], progress=progress)

    def _frames_of(self, file: Input) -> FrameStream:
        self._refuse_protected(file)
        if (real := os.path.realpath(file.name)) in self._seen:  # As `rglob("*")` gives a file and also its folder.
            raise DataError(f"{ITERABLE} leads to this file twice; to pack it twice, give paths as a list", file.name)
        self._seen.add(real)
        self._file, self._offset = file.label, self._last
        with closing(self._source.frames(file)) as stream:
            for numbers, records, unit in stream:
                self._last = self._offset + numbers[-1] if numbers else self._last
                yield Frames([self._offset + number for number in numbers], records, unit)
