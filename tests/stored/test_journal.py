"""A large folder's commits hold only what changed, and its manifest catches up later."""

import json
import os
from pathlib import Path

import pytest
from feed_kit import Follower, finish, lines, packed, write

import stream
from stream.storage.store import LocalStore
from stream.writing import commit

pytestmark = pytest.mark.usefixtures("folder_inputs")


def manifest():
    return json.loads(Path("out/manifest.json").read_text())


@pytest.fixture
def lagging(monkeypatch):
    monkeypatch.setattr(commit, "_FEW_ENTRIES", -1)
    monkeypatch.setattr(commit, "_MANIFEST_SHARE", 1e-9)


def killed_with_a_journal():
    write("a.jsonl", lines(1))
    with Follower(max_wait=0) as follower:
        for number in (2, 3, 4):
            follower.until(lambda number=number: os.path.exists(f"out/part-{number - 2:05d}.jsonl.zst"))
            write(f"{number}.jsonl", lines(number))
        follower.until(lambda: packed() == [1, 2, 3, 4])
        follower.kill()
    assert manifest()["parts"] == []


@pytest.mark.usefixtures("lagging")
def test_readers_and_the_next_run_see_what_only_the_journal_holds():
    killed_with_a_journal()
    write("a.jsonl", lines(5), "ab")
    assert (finish().records_read, packed()) == (5, [1, 2, 3, 4, 5])
    assert (len(manifest()["parts"]), os.listdir("out/.streampack/run")) == (5, ["lock"])


@pytest.mark.usefixtures("lagging")
@pytest.mark.parametrize("name", ["manifest.json", ".streampack/run/journal-*"])
def test_a_break_in_the_chain_is_reported(name):
    killed_with_a_journal()
    for path in Path("out").glob(name):
        path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(stream.ResumeError, match=r"manifest\.json or its journal is damaged"):
        finish()


def test_the_manifest_of_an_idle_run_catches_up(monkeypatch):
    monkeypatch.setattr(commit, "_FEW_ENTRIES", 0)
    monkeypatch.setattr(commit, "_MANIFEST_SHARE", 0.05)
    write("a.jsonl", lines(*range(1, 81)))
    with Follower(max_wait=0, part_bins=1) as follower:
        follower.until(lambda: os.path.exists("out/manifest.json") and manifest()["stats"]["tokens_out"] == 80)
        follower.until(lambda: not list(Path("out").glob(".streampack/run/journal-*")))


@pytest.mark.usefixtures("lagging")
def test_what_is_written_about_a_folder_grows_with_its_size_alone(monkeypatch):
    written, put = [], LocalStore.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(
        LocalStore, "replace", lambda self, name, data: written.append(len(data)) or put(self, name, data)
    )
    totals = []
    for count in (40, 160):
        for number in range(count):
            write(f"{number}.jsonl", lines(*range(8)))
        assert stream.pack_to_folder_sync("feed", f"out-{count}", pack_size=8, part_bins=1).bins == count
        totals.append(sum(written))
        written.clear()
    assert totals[1] < 4.2 * totals[0]


@pytest.mark.parametrize(("pack_size", "part_bins"), [(2048, 16_384), (131_072, 1024)])
def test_the_default_part_grows_with_the_pack_size(pack_size, part_bins):
    write("a.jsonl", lines(1))
    finish(pack_size=pack_size, part_bins=None)
    assert manifest()["settings"]["part_bins"] == part_bins


def test_a_folder_keeps_the_default_part_of_the_first_release():
    write("a.jsonl", lines(1))
    with Follower(pack_size=131_072, part_bins=256) as follower:
        follower.reaches(1)
    finish(pack_size=131_072, part_bins=None)
    assert (manifest()["settings"]["part_bins"], packed()) == (256, [1])
