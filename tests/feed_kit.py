"""A run that follows the folder `feed` in a thread, and files of numbered records for it."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

import pytest
from inside_kit import FolderRun, Stopped
from support import jsonl, sequences, wait_until

import stream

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
        self._run = FolderRun("feed", "out", self._watch, **OPTIONS | {"follow": True} | options)

    def _watch(self, stats):
        self.records_read, self.batches = stats.records_read, self.batches + 1

    def until(self, condition):
        """Raises what the run does, if it ends first."""
        wait_until(lambda: self._run.error or condition())
        if self._run.error:
            self._run.result()

    def reaches(self, records):
        self.until(lambda: self.records_read >= records)

    def looks_again(self, times=4):
        """An idle run lists its feed between batches. Gives the records read."""
        batches = self.batches
        self.until(lambda: self.batches >= batches + times)
        return self.records_read

    def stop(self):
        self._run.stop()
        with suppress(Stopped):
            self._run.result()

    def kill(self):
        with pytest.MonkeyPatch.context() as patch:
            self._run.kill(patch)
        self.stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._run.stop()
