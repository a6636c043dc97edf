"""Writes bins to one file, which appears only when whole."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from stream.errors import DataError, SettingsError, io_errors
from stream.formats import FORMATS, files_of, format_of, layout_for, require_library, sums_of
from stream.formats.counts import Counts
from stream.formats.nemo_metadata import encode_metadata, metadata_name
from stream.settings import PathLike, Settings
from stream.storage.paths import is_regular_or_new, is_url
from stream.storage.store import open_store
from stream.stored.parts import EarlySync
from stream.writing.counting import CountingWriter
from stream.writing.stdout import StdoutOutput

if TYPE_CHECKING:
    from stream.model.bins import Bins


def with_format(settings: Settings, output: PathLike | None) -> Settings:
    """Settle the format between the flag and the output's suffix."""
    name = Path(output or "").name
    by_suffix, format = format_of(name), settings.format
    if format and FORMATS[format].saved_as:
        raise SettingsError(f"--format {format} is a folder, so it needs --out-dir")
    if output is None and format not in (None, "jsonl"):
        raise SettingsError(f"--format {format} cannot go to stdout; use -o or --out-dir")
    if format is None and (by_suffix is None or FORMATS[by_suffix].saved_as) and Path(name).suffix:
        raise SettingsError(f"-o {name}: use a suffix such as .jsonl, .jsonl.zst, .parquet, .bin or .npy, or --format")
    if format and by_suffix and FORMATS[format].part_suffixes != FORMATS[by_suffix].part_suffixes:
        raise SettingsError(f"-o {name} has the suffix of the {by_suffix} format, but --format is {format}")
    require_library(format := format or by_suffix or "jsonl")
    return replace(settings, format=format)


def output_paths(output: PathLike | None, settings: Settings) -> list[Path]:
    if output is None:
        return [Path("/dev/stdout")]
    format, path = settings.format or "jsonl", Path(output)
    return files_of(format, path) + sums_of(format, path)


def require_write_access(path: PathLike) -> None:
    """Raise OSError unless what exists at `path` can be written in place. Opening a pipe would disturb its reader."""
    if stat.S_ISREG(os.stat(path).st_mode):
        os.close(os.open(path, os.O_WRONLY))
    elif not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


class FileOutput:
    """Written in a hidden folder beside the target, or in a temporary one for a URL, and then moved into place.

    Whatever would make that move fail is looked for at the start.
    """

    def __init__(self, output: PathLike, settings: Settings, stopping: Callable[[], bool] = lambda: False) -> None:
        assert settings.format
        self._name = os.fspath(output)
        self._format = settings.format
        self._layout = layout_for(settings)
        self._is_remote = is_url(self._name)
        self._scratch: Path | None = None
        self._stopping = stopping
        self._early_sync = EarlySync()
        target = Path(self._name)
        self._targets = output_paths(target, settings)
        self._folder = self._name.rpartition("/")[0] if self._is_remote else os.fspath(target.parent)
        with io_errors(self._name, "write it"):
            if self._is_remote:
                from stream.storage.remote_store import require_writable

                require_writable(self._name, stopping)
            elif folder := next(filter(Path.is_dir, [target, *self._targets]), None):
                raise SettingsError(f"-o {self._name if folder == target else folder} is a folder; use --out-dir")
            if self._is_remote or is_regular_or_new(target):
                if FORMATS[self._format].has_nemo_metadata:
                    self._nemo_metadata(Counts())
                self._scratch = Path(tempfile.mkdtemp()) if self._is_remote else _scratch_beside(target)
            else:  # A device or pipe is written in place.
                require_write_access(target)
        self._writer = CountingWriter(
            self._format, self._scratch / target.name if self._scratch else target, self._name
        )

    def write(self, bins: "Bins") -> None:
        self._layout = bins.layout or self._layout
        if len(bins):
            self._writer.write(bins, self._layout)
            if self._scratch and not self._is_remote:
                with suppress(OSError):  # The sync itself reports any fault.
                    self._early_sync.catch_up(self._writer.files[0])

    def commit(self) -> None:
        self._writer.finish(self._layout)
        if self._scratch is None:
            return
        with io_errors(self._name, "write it"):
            moves = dict(zip(self._writer.files, self._targets, strict=True))
            if FORMATS[self._format].has_nemo_metadata:
                metadata = self._targets[0].with_name(metadata_name(self._layout.pack_size))
                (self._scratch / metadata.name).write_bytes(self._nemo_metadata(self._writer.counts))
                moves = {self._scratch / metadata.name: metadata} | moves
            if self._is_remote:
                from stream.storage.remote_store import upload

                upload(list(moves), self._folder, self._stopping)
                return
            for file in moves:  # Otherwise a power cut can leave the new name on a file with no content.
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            for stale in self._targets[1:]:  # An old index must never describe new tokens.
                stale.resolve().unlink(missing_ok=True)
            for file, target in moves.items():
                file.replace(target.resolve())

    def _nemo_metadata(self, counts: Counts) -> bytes:
        name = metadata_name(self._layout.pack_size)
        earlier = open_store(self._folder, self._stopping).read(name)
        try:
            return encode_metadata({self._targets[0].name: counts}, self._layout.pack_size, earlier)
        except ValueError:
            place = f"{self._folder}/{name}".removeprefix("./")
            raise DataError("this is not NeMo's metadata; move it away", place) from None

    def close(self) -> None:
        self._writer.close()
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _scratch_beside(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(".tmp", ".streampack-", target.resolve().parent))


def open_output(
    output: PathLike | None, settings: Settings, stopping: Callable[[], bool]
) -> AbstractContextManager[FileOutput | StdoutOutput]:
    return nullcontext(StdoutOutput(stopping)) if output is None else closing(FileOutput(output, settings, stopping))
