"""What tests of behaviour need and no public name gives. Only this file and unit tests know the package's inside."""

import sys

import stream
from stream.dataset.folder import Folder
from stream.dataset.verify import find_faults
from stream.errors import Stopped
from stream.running.host import Host
from stream.running.shards.driver import run_to_folder
from stream.writing.folder import FolderOutput

__all__ = [
    "FolderRun",
    "Stopped",
    "command_with_megabytes_of",
    "count_megabytes_of",
    "faults_in",
    "hand_on_singly",
    "read_in_batches_of",
]


def read_in_batches_of(records, monkeypatch):
    monkeypatch.setattr("stream.reading.frame_source._MOST_RECORDS", records)


def count_megabytes_of(size, monkeypatch):
    """So that a small job divides itself."""
    monkeypatch.setattr("stream.planning.shard_count._MEGABYTE", size)


def command_with_megabytes_of(size):
    program = f"import stream.cli, stream.planning.shard_count as s; s._MEGABYTE = {size}; stream.cli.main()"
    return [sys.executable, "-P", "-c", program]


def hand_on_singly(monkeypatch):
    """Small batches no longer travel together, or share their bins."""
    monkeypatch.setattr("stream.running.pump.AHEAD_BYTES", 1)


def faults_in(folder):
    """What `streampack verify` would say, without the time that it takes to start."""
    return list(find_faults(Folder.open(folder)))


class FolderRun:
    """`pack_to_folder` in the background. It stops as at a signal, after the first batch whose stats pass `until`."""

    def __init__(self, source, folder, until=lambda stats: False, **options):
        settings = source.settings(options) if isinstance(source, stream.Recipe) else stream.Settings(**options)
        self._host = host = Host(watch=lambda progress: until(progress.stats) and host.stop.set())
        self._job = host.start("run", lambda: run_to_folder(source, settings, folder, host).stats)

    @property
    def error(self):
        return self._job.error

    def result(self):
        """Its stats, or else its error, which is Stopped if it was stopped."""
        self._host.join()
        return self._job.result()

    def signal(self):
        self._host.stop.set()

    def stop(self):
        self.signal()
        self._host.join()

    def kill(self, monkeypatch):
        """It leaves what a killed process would: no checkpoint of its own."""
        monkeypatch.setattr(FolderOutput, "_suspend", lambda self: None)
        self.stop()
