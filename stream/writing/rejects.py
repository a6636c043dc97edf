"""The file that `--rejects` names. The shards of a job each write a piece of it, and those are joined at the end."""

import fcntl
import os
import shutil
from pathlib import Path
from typing import IO

import msgspec

from stream.errors import ResumeError, SettingsError, io_errors
from stream.model.batches import Reject
from stream.settings import PathLike
from stream.storage.paths import is_regular_or_new
from stream.stored.manifest import Names


class RejectsFile:
    """The list of records left out, or nothing where `path` is None. A resumed run cuts it back to `size` bytes.

    It is opened by the first `append`, so a run that is refused at its start leaves the file alone.
    """

    def __init__(self, path: PathLike | None, size: int) -> None:
        self._path = path
        self._size = size
        self._file: IO[bytes] | None = None
        self._is_regular = path is not None and is_regular_or_new(path)

    def append(self, rejects: list[Reject]) -> None:
        if self._path is None:
            return
        with io_errors(self._path, "write it"):
            if self._file is None:
                self._file = open(self._path, "ab")  # noqa: SIM115
                self._claim(self._file)
            if rejects:
                self._size += self._file.write(msgspec.json.Encoder().encode_lines(rejects))
                self._file.flush()

    def state(self) -> dict[str, int]:
        """The file's length, all of which is on disk."""
        if self._file is not None and not self._file.closed and self._is_regular:
            with io_errors(self._path, "write it"):
                os.fsync(self._file)
        return {"rejects_bytes": self._size}

    def close(self) -> None:
        if self._file is not None:
            with io_errors(self._path, "write it"), self._file:
                self.state()  # The last checkpoint may be taken after this.

    def _claim(self, file: IO[bytes]) -> None:
        if not self._is_regular:
            return
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(f"--rejects {self._path} is in use by another run; give each its own") from None
        if file.tell() < self._size:
            raise ResumeError(f"--rejects {self._path} is shorter than when the run stopped")
        file.truncate(self._size)


def piece_of(path: PathLike, names: Names) -> str:
    """All shards write to a pipe or a terminal itself. The pieces of a descriptor lie beside its file."""
    if not is_regular_or_new(path):
        return os.fspath(path)
    is_descriptor = os.fspath(path).startswith(("/dev/", "/proc/")) and os.path.islink(path)
    return names.tag.join(os.path.splitext(os.path.realpath(path) if is_descriptor else path))


def join_pieces(path: PathLike, shards: int, *, keeps_earlier: bool) -> None:
    """Once all shards are finished. No line is lost or doubled if this is cut short and called again."""
    if not is_regular_or_new(path):
        return
    final = Path(path).resolve()
    draft, whole = (final.with_name(f".{final.name}.{state}") for state in ("draft", "whole"))
    pieces = [piece for shard in range(shards) if (piece := Path(piece_of(path, Names(shard, shards)))).exists()]
    with io_errors(path, "write it"):
        if pieces and not whole.exists():
            with draft.open("wb") as joined:
                for piece in [final] * (keeps_earlier and final.exists()) + pieces:
                    with piece.open("rb") as lines:
                        shutil.copyfileobj(lines, joined)
                joined.flush()
                os.fsync(joined)
            draft.replace(whole)
        if whole.exists():
            for piece in pieces:
                piece.unlink()
            whole.replace(final)
