"""A run that follows the folder `feed` in a thread, and files of numbered records for it."""

import itertools
import os
from pathlib import Path

import pytest
from support import jsonl, sequences, wait_until

import stream
from stream.errors import Stopped
from stream.running.host import Host
from stream.running.outputs import run_to_folder
from stream.writing.folder import FolderOutput

OPTIONS = {"pack_size": 8, "open_bins": 2, "part_bins": 50}


def lines(*numbers):
    """Records of equal length and equal endings, each with its number as its one token."""
    return b"".join(b'{"input_ids": [%6d], "ending": "%s"}\n' % (number, b"x" * 20) for number in numbers)


def write(name, data, mode="wb"):
    path = Path("feed", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode) as file:
        file.write(data if isinstance(data, bytes) else jsonl(data))


def replace(name, data):
    write("draft.tmp", data)
    os.replace("feed/draft.tmp", f"feed/{name}")


def packed():
    return sorted(itertools.chain(*sequences(stream.BinReader("out", allow_unfinished=True))))


def finish(source="feed", **options):
    return stream.pack_to_folder_sync(source, "out", **OPTIONS | options)


class Follower:
    def __init__(self, **options):
        self.records_read = self.batches = 0
        self._host = Host(watch=self._watch)
        settings = stream.Settings(**OPTIONS | {"follow": True} | options)
        self._job = self._host.start("run", lambda: run_to_folder("feed", settings, "out", self._host))

    def _watch(self, progress):
        self.records_read, self.batches = progress.stats.records_read, self.batches + 1

    def until(self, condition):
        """Raises what the run does, if it ends first."""
        wait_until(lambda: self._job.error or condition())
        if self._job.error:
            self._host.join()
            raise self._job.error

    def reaches(self, records):
        self.until(lambda: self.records_read >= records)

    def looks_again(self, times=4):
        """An idle run lists its feed between batches. Gives the records read."""
        batches = self.batches
        self.until(lambda: self.batches >= batches + times)
        return self.records_read

    def stop(self):
        self._host.stop.set()
        self._host.join()
        if not isinstance(self._job.error, Stopped):
            raise self._job.error

    def kill(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(FolderOutput, "_suspend", lambda self: None)
            self.stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._host.stop.set()
        self._host.join()
