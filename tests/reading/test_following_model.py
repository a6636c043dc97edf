"""Random things happen to a feed and its runs. Each record is packed once, or a run stops with good cause."""

import gzip
import itertools
import os
import random
import re
import shutil
import time
from pathlib import Path

import pytest
from feed_kit import Follower, finish, lines, packed, replace, write
from support import run, wait_until

import stream
from stream.reading import reader
from stream.reading.following import feed as following
from stream.reading.following import identity, probing
from stream.writing import commit, sightings

SEEDS = int(os.environ.get("STREAMPACK_FOLLOWING_SEEDS", "24"))


class Feed:
    """The model is `written`: all the records that have been in the feed.

    No tool can know of records that come and go between two looks, so only what the runs have read is destroyed.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        shards = self.random.choice([1, 1, 2])
        max_wait = self.random.choice([0, None])
        self.options = [{"shard": (shard, shards), "max_wait": max_wait} for shard in range(shards)]
        self.runs = {}
        self.written = []
        self.files, self.freed = [], []
        self.names = (f"{'sub/' * (number % 2)}{self.random.random():.8f}.jsonl" for number in itertools.count())
        self.was_killed = self.was_destroyed = False

    def records(self, name):
        numbers = range(len(self.written) + 1, len(self.written) + self.random.randint(1, 9) + 1)
        self.written += numbers
        return gzip.compress(lines(*numbers)) if name.endswith(".gz") else lines(*numbers)

    def grow(self, name):
        data = self.records(name)
        cut = self.random.randrange(len(data))
        write(name, data[:cut], "ab")
        time.sleep(self.random.choice([0, 0, 0.02]))
        write(name, data[cut:], "ab")

    def create(self, name=None):
        self.files.append(name or next(self.names))
        self.grow(self.files[-1])

    def take(self):
        return self.files.pop(self.random.randrange(len(self.files)))

    def move(self, name, how=os.rename):
        self.files.append(next(self.names) + ".gz" * name.endswith(".gz"))
        how(f"feed/{name}", f"feed/{self.files[-1]}")

    def append(self):
        self.grow(self.random.choice(self.files))

    def rename(self):
        self.move(self.take())

    def rotate(self):
        self.move(name := self.take())
        self.create(name)

    def compress(self):
        if not (name := self.take()).endswith(".gz") and f"{name}.gz" not in self.files:
            write(f"{name}.gz", gzip.compress(Path("feed", name).read_bytes()))
            os.remove(f"feed/{name}")
            name += ".gz"
        self.files.append(name)

    def delete(self):
        self.settle(then_leave=True)
        self.freed.append(self.take())
        os.remove(f"feed/{self.freed[-1]}")
        self.was_destroyed = True

    def reuse(self):
        if self.freed and (name := self.freed.pop()) not in self.files:
            self.settle(then_leave=True)
            self.create(name)

    def replace(self):
        """Every shard must stop, and go on once the error's advice has been taken."""
        self.settle(then_leave=True)
        name, self.was_destroyed = self.take(), True
        self.random.choice([replace, write])(name, self.records(name))
        self.start_all()
        for shard in list(self.runs):
            with pytest.raises(stream.DataError) as error:
                self.runs.pop(shard).until(lambda: False)
            if "cut short or replaced" not in str(error.value):
                raise error.value
        self.move(name, shutil.copy)
        os.remove(f"feed/{name}")

    def stop(self):
        if self.runs:
            self.runs.pop(self.random.choice(list(self.runs))).stop()

    def kill(self):
        if self.runs:
            self.was_killed = True
            self.runs.pop(self.random.choice(list(self.runs))).kill()

    def start_all(self):
        for shard, options in enumerate(self.options):
            self.runs[shard] = self.runs.get(shard) or Follower(**options)

    def settle(self, then_leave=False):
        self.start_all()
        runs = list(self.runs.values())
        wait_until(lambda: sum(follower.looks_again(1) for follower in runs) >= len(self.written))
        for follower in runs:
            follower.looks_again(8)
        if then_leave:
            self.random.choice([self.stop, self.stop, self.kill, lambda: None, lambda: None, lambda: None])()

    def live(self):
        os.makedirs("feed/sub")
        steps = [self.create, self.append, self.rename, self.rotate, self.start_all] * 2
        steps += [self.compress, self.delete, self.delete, self.reuse, self.reuse, self.replace, self.stop, self.kill]
        for _ in range(30):
            step = self.random.choice(steps if self.files else [self.create])
            print(step.__name__, self.files, list(self.runs))  # Shown if the test fails.
            step()
        while self.runs:
            self.stop()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_record_is_silently_lost_or_doubled(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(reader, "TICK", 0.002)
    monkeypatch.setattr(reader, "_LISTING_SHARE", 100)
    monkeypatch.setattr(sightings, "_SHARE", 100)
    monkeypatch.setattr(sightings, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(commit, "_FEW_ENTRIES", 3)
    monkeypatch.setattr(following, "_TURN_BYTES", 200)
    if has_no_birth := seed % 6 == 5:
        for module in (identity, probing):
            monkeypatch.setattr(module, "birth_of", lambda file: None)
    feed = Feed(seed)
    try:
        feed.live()
    except stream.DataError as error:
        assert re.search("deleted before|replaced|may be", str(error))
    finally:
        for follower in feed.runs.values():
            follower.__exit__()
    try:  # A stop that came only from a listing in the middle of a move is over now.
        for options in feed.options:
            finish(**options)
    except stream.DataError as error:
        has_lost_some = feed.was_killed and feed.was_destroyed and feed.options[0]["max_wait"] is None
        # With no time of creation, a file that is both renamed and changed cannot be told.
        assert has_lost_some or has_no_birth, error
        assert len(packed()) == len(set(packed()))
        print("stopped:", error)
    else:
        assert packed() == feed.written
        assert run("verify", "out").returncode == 0
