"""Writes bins to stdout as JSONL."""

import os
import select
from collections.abc import Callable
from typing import TYPE_CHECKING

from stream.errors import Stopped, io_errors

if TYPE_CHECKING:
    from stream.formats.jsonl import RowEncoder
    from stream.model.bins import Bins

# Stdout is written in whole rows of about this many bytes, so that a stop never leaves half of one.
_STDOUT_BYTES = 1 << 16


class StdoutOutput:
    """Unbuffered, so that a bin is out as soon as it is complete and nothing is left to fail at exit."""

    def __init__(self, stopping: Callable[[], bool]) -> None:
        self._stopping = stopping
        self._encoder: RowEncoder | None = None
        self._closed_pipe = select.poll()
        self._closed_pipe.register(1, 0)

    def write(self, bins: "Bins") -> None:
        from stream.formats.jsonl import RowEncoder

        if not len(bins):
            self._require_reader()
            return
        assert bins.layout
        self._encoder = self._encoder or RowEncoder(bins.layout)
        rows = self._encoder.encode(bins)
        position, view = 0, memoryview(rows)
        with io_errors("<stdout>", "write it"):
            while position < len(rows):
                if self._stopping():
                    raise Stopped
                end = rows.find(b"\n", position + _STDOUT_BYTES) + 1 or len(rows)
                while position < end:
                    try:
                        position += os.write(1, view[position:end])
                    except BlockingIOError:
                        select.select([], [1], [])

    def _require_reader(self) -> None:
        """Notice that the reader has gone even while there is nothing to write."""
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in self._closed_pipe.poll(0)):
            raise BrokenPipeError

    def commit(self) -> None:
        pass
