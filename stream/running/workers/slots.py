"""Nameless files in memory, through which batches pass between a run and its workers.

The pool's own pipes carry only a slot's number. A megabyte would take dozens of turns of a pipe, and a worker that was
killed halfway through one would leave the run waiting for the rest.
"""

import os
import pickle
import tempfile
from multiprocessing.reduction import DupFd
from typing import Any

from stream.running.children import dump

# A slot keeps so much between uses, since filling fresh pages costs more than the copy itself.
_KEPT_BYTES = 16 << 20
# Each write gives up the GIL, so a batch of many small records should take few.
_BUFFER_BYTES = 1 << 19


class Slot:
    """One process uses it at a time. It can be pickled only for a worker that is being started."""

    def __init__(self, inherited: Any = None) -> None:
        if inherited is not None:
            self._descriptor = inherited.detach()
        elif hasattr(os, "memfd_create"):
            self._descriptor = os.memfd_create("streampack")
        else:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, (DupFd(self._descriptor),)

    def put(self, value: object) -> None:
        with open(self._descriptor, "wb", _BUFFER_BYTES, closefd=False) as file:
            file.seek(0)
            dump(value, file)
            if os.fstat(self._descriptor).st_size > _KEPT_BYTES:
                file.truncate()

    def get(self) -> Any:
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            return pickle.load(file)

    def copy(self) -> Any:
        """As `get`, but any number of processes may do it at once."""
        return pickle.loads(os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0))

    def close(self) -> None:
        os.close(self._descriptor)
