"""The file that `--rejects` names."""

import fcntl
import os
from typing import Any

import msgspec

from stream.batches import Reject
from stream.errors import ResumeError, SettingsError, io_errors


class RejectsFile:
    """The list of records left out. A resumed run cuts it back to what had been committed."""

    def __init__(self, path: Any, keep_bytes: int) -> None:
        self._path = path
        self.size = keep_bytes
        with io_errors(path, "write it"):
            self._file = open(path, "ab")  # noqa: SIM115
            self._is_regular = os.path.isfile(path)
            try:
                if self._is_regular:
                    self._claim(keep_bytes)
            except BaseException:
                self._file.close()
                raise

    def _claim(self, keep_bytes: int) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(f"--rejects {self._path} is in use by another run; give each its own") from None
        if self._file.tell() < keep_bytes:
            raise ResumeError(f"--rejects {self._path} is shorter than when the run stopped")
        self._file.truncate(keep_bytes)

    def append(self, rejects: list[Reject]) -> None:
        with io_errors(self._path, "write it"):
            self.size += self._file.write(msgspec.json.Encoder().encode_lines(rejects))
            self._file.flush()

    def sync(self) -> None:
        if self._is_regular and not self._file.closed:
            with io_errors(self._path, "write it"):
                os.fsync(self._file)

    def close(self) -> None:
        with io_errors(self._path, "write it"):
            self._file.close()
