"""Writes a run to stdout, or to one file that appears only when whole."""

import json
import os
import select
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stream.errors import DataError, SettingsError, Stopped, import_extra, io_errors
from stream.folder.store import open_store
from stream.formats import PART_SUFFIXES, Writer, files_of, format_of, open_writer
from stream.formats.counts import Counts
from stream.packing.layout import Layout
from stream.pipeline import Control, Pipeline
from stream.reading.inputs import is_url
from stream.settings import FormatName, PathLike, Settings
from stream.stats import Stats

if TYPE_CHECKING:
    from stream.formats.jsonl import RowEncoder
    from stream.packing.bins import Bins

# Stdout is written in whole rows of about this many bytes, so that a stop never leaves half of one.
_STDOUT_BYTES = 1 << 16


def with_format(settings: Settings, output: PathLike | None) -> Settings:
    """Settle the format between the flag and the output's suffix."""
    name = Path(output or "").name
    by_suffix, format = format_of(name), settings.format
    if output is None and format not in (None, "jsonl"):
        raise SettingsError(f"--format {format} cannot go to stdout; use -o or --out-dir")
    if format is None and by_suffix is None and Path(name).suffix:
        raise SettingsError(f"-o {name}: use a suffix such as .jsonl, .jsonl.zst, .parquet, .bin or .npy, or --format")
    if format and by_suffix and PART_SUFFIXES[format] != PART_SUFFIXES[by_suffix]:
        raise SettingsError(f"-o {name} has the suffix of the {by_suffix} format, but --format is {format}")
    return require_format(replace(settings, format=format or by_suffix or "jsonl"))


def require_format(settings: Settings) -> Settings:
    if settings.format in ("parquet", "bridge"):
        import_extra("pyarrow", "parquet")
    return settings


class CountingWriter:
    """One output's files, opened at the first bins since only then is their layout known."""

    def __init__(self, format: FormatName, path: Path, name: object) -> None:
        self.files = files_of(format, path)
        self.counts = Counts()
        self._format = format
        self._name = name
        self._writer: Writer | None = None

    def _opened(self, layout: Layout) -> Writer:
        self._writer = self._writer or open_writer(self._format, self.files[0], layout)
        return self._writer

    def write(self, bins: "Bins", layout: Layout) -> None:
        with io_errors(self._name, "write it"):
            self._opened(layout).write(bins)
        self.counts.add(bins, layout)

    def finish(self, layout: Layout) -> None:
        with io_errors(self._name, "write it"):
            self._opened(layout).finish()

    def close(self) -> None:
        if self._writer is not None:
            with suppress(OSError):  # The files are being abandoned, perhaps because the disk is full.
                self._writer.close()


class FileOutput:
    """Written in a hidden folder beside the target, or in a temporary one for a URL, and then moved into place."""

    def __init__(self, output: PathLike, settings: Settings) -> None:
        assert settings.format
        self._name = os.fspath(output)
        self._format = settings.format
        self._layout = Layout.of(settings)
        self._is_remote = is_url(self._name)
        self._scratch: Path | None = None
        target = Path(self._name)
        with io_errors(self._name, "write it"):
            if target.is_dir() and not self._is_remote:
                raise SettingsError(f"-o {self._name} is a folder; use --out-dir")
            if self._is_remote:
                from stream.folder.remote_store import require_writable

                require_writable(self._name)
                self._scratch = Path(tempfile.mkdtemp())
            elif target.is_file() or not target.exists():  # Anything else is a device or pipe, written in place.
                target.parent.mkdir(parents=True, exist_ok=True)
                self._scratch = Path(tempfile.mkdtemp(".tmp", ".streampack-", target.resolve().parent))
        self._targets = files_of(self._format, target)
        self._writer = CountingWriter(
            self._format, self._scratch / target.name if self._scratch else target, self._name
        )

    def write(self, bins: "Bins") -> None:
        self._layout = bins.layout or self._layout
        self._writer.write(bins, self._layout)

    def check(self) -> None:
        pass

    def commit(self) -> None:
        self._writer.finish(self._layout)
        if self._scratch is None:
            return
        with io_errors(self._name, "write it"):
            moves = dict(zip(self._writer.files, self._targets, strict=True))
            if self._layout.shift:
                metadata = self._targets[0].with_name(f"{self._layout.pack_size}_metadata.jsonl")
                (self._scratch / metadata.name).write_text(json.dumps(self._nemo_entries(metadata)))
                moves = {self._scratch / metadata.name: metadata} | moves
            if self._is_remote:
                from stream.folder.remote_store import upload

                upload(list(moves), self._name.rpartition("/")[0])
                return
            for stale in self._targets[1:]:  # An old index must never describe new tokens.
                stale.resolve().unlink(missing_ok=True)
            for file, target in moves.items():
                file.replace(target.resolve())

    def _nemo_entries(self, metadata: Path) -> list[Any]:
        """NeMo keeps one metadata file for all splits, so the entries of the others stay."""
        name, others = self._targets[0].name, []
        folder = self._name.rpartition("/")[0] if self._is_remote else metadata.parent
        if (stored := open_store(folder).read(metadata.name)) is not None:
            try:
                others = [entry for entry in json.loads(stored) if entry.get("file") != name]
            except (ValueError, TypeError, AttributeError):
                raise DataError("this is not NeMo's metadata; move it away", str(metadata)) from None
        return [*others, self._writer.counts.nemo_metadata(name, self._layout.pack_size)]

    def close(self) -> None:
        self._writer.close()
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)


class StdoutOutput:
    """Unbuffered, so that a bin is out as soon as it is complete and nothing is left to fail at exit."""

    def __init__(self, stopping: Callable[[], bool]) -> None:
        self._stopping = stopping
        self._encoder: RowEncoder | None = None
        self._closed_pipe = select.poll()
        self._closed_pipe.register(1, 0)

    def write(self, bins: "Bins") -> None:
        from stream.formats.jsonl import RowEncoder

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

    def check(self) -> None:
        """Notice that the reader has gone even while there is nothing to write."""
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in self._closed_pipe.poll(0)):
            raise BrokenPipeError

    def commit(self) -> None:
        pass

    def close(self) -> None:
        pass


def open_output(
    output: PathLike | None, settings: Settings, stopping: Callable[[], bool] = lambda: False
) -> FileOutput | StdoutOutput:
    return StdoutOutput(stopping) if output is None else FileOutput(output, settings)


def write_file(
    source: Any, settings: Settings, output: PathLike | None, control: Control, loop_token: Any = None
) -> Stats:
    """Pack `source` into `output`, or to stdout for None."""
    settings = with_format(settings, output)
    assert settings.format
    if settings.follow and output is not None and (os.path.isfile(output) or not os.path.exists(output)):
        raise SettingsError("under --follow the file of -o would never be whole; use --out-dir or stdout")
    outputs = [Path("/dev/stdout")] if output is None else files_of(settings.format, Path(output))
    if settings.rejects is not None and Path(settings.rejects).resolve() in map(Path.resolve, outputs):
        raise SettingsError("--rejects names the output itself")
    pipeline = Pipeline(source, settings, control, outputs=tuple(outputs), loop_token=loop_token)
    packer = pipeline.packer
    with closing(packer), closing(open_output(output, settings, lambda: control.stopping)) as sink:
        with closing(pipeline.turns()) as turns:
            for _ in turns:
                if not packer.ready and not pipeline.finished:
                    sink.check()
                for bins in packer.drain(sources=settings.sources):
                    sink.write(bins)
        sink.commit()
    return packer.stats
