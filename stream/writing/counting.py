"""Writes one output's files, and counts what goes into them."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stream.errors import io_errors
from stream.formats import FORMATS, Writer, files_of, open_writer, sums_of
from stream.formats.counts import Counts
from stream.model.layout import RowLayout
from stream.settings import FormatName

if TYPE_CHECKING:
    from stream.formats.sums import Sums
    from stream.model.bins import Bins


class CountingWriter:
    """One output's files, opened at the first bins since only then is their layout known."""

    def __init__(self, format: FormatName, path: Path, name: object) -> None:
        self.files = files_of(format, path) + sums_of(format, path)
        self.index_crc: int | None = None
        self._sums: Sums | None = None
        if FORMATS[format].sums_suffix:
            from stream.formats import sums

            self._sums = sums.Sums()
        self.counts = Counts()
        self._format = format
        self._name = name
        self._writer: Writer | None = None

    def _opened(self, layout: RowLayout) -> Writer:
        self._writer = self._writer or open_writer(self._format, self.files[0], layout)
        return self._writer

    def write(self, bins: "Bins", layout: RowLayout) -> None:
        with io_errors(self._name, "write it"):
            self._opened(layout).write(bins)
        self.counts.add(bins, layout)
        if self._sums is not None:
            self._sums.add(bins)

    def finish(self, layout: RowLayout) -> None:
        with io_errors(self._name, "write it"):
            self.index_crc = self._opened(layout).finish()
            if self._sums is not None:
                self.index_crc = self._sums.write(self.files[-1], layout)

    def close(self) -> None:
        if self._writer is not None:
            with suppress(OSError):  # The files are being abandoned, perhaps because the disk is full.
                self._writer.close()
