"""Nameless files in memory, through which batches pass between a run and its workers.

Pipes carry only a slot's number. A megabyte would take dozens of turns of a pipe, and a worker that was
killed halfway through one would leave the run waiting for the rest.
"""

import os
import pickle
import tempfile
from typing import Any

from stream.running.children import dump

NUMBER_BYTES = 2
# A slot keeps so much between uses, since filling fresh pages costs more than the copy itself.
_KEPT_BYTES = 16 << 20
# Each write gives up the GIL, so a batch of many small records should take few.
_BUFFER_BYTES = 1 << 19


class Slot:
    """One process uses it at a time. A worker has the same descriptor, so only that is pickled."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("streampack")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())

    def put(self, value: object) -> None:
        with open(self.descriptor, "wb", _BUFFER_BYTES, closefd=False) as file:
            file.seek(0)
            dump(value, file)
            if os.fstat(self.descriptor).st_size > _KEPT_BYTES:
                file.truncate()

    def get(self) -> Any:
        with open(self.descriptor, "rb", closefd=False) as file:
            file.seek(0)
            return pickle.load(file)

    def copy(self) -> Any:
        """As `get`, but any number of processes may do it at once."""
        return pickle.loads(os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0))

    def close(self) -> None:
        os.close(self.descriptor)
