"""Folders as people really keep them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from feed_kit import OPTIONS, finish, lines, packed, write
from folder_kit import pack

import stream
from stream.storage import local_listing
from stream.storage.listing import list_inputs

pytestmark = pytest.mark.usefixtures("folder_inputs")


@pytest.mark.parametrize("source", ["feed", "feed/*/*.jsonl", "feed/**"])
@pytest.mark.parametrize("link", ["latest", "1"])
def test_a_link_to_what_is_read_anyway_is_left_out(source, link, caplog):
    write("2025/a.jsonl", lines(1, 2))
    os.symlink("2025", f"feed/{link}")
    [found] = stream.pack(source, **OPTIONS)
    assert [each[:2] for each in found.sources] == [("feed/2025/a.jsonl", 1), ("feed/2025/a.jsonl", 2)]
    assert f"feed/{link}/a.jsonl is feed/2025/a.jsonl by way of a link" in caplog.text


def test_a_file_that_is_named_twice_is_read_twice():
    write("a.jsonl", lines(1))
    finish(["feed", "feed/a.jsonl"])
    assert packed() == [1, 1]


def test_a_run_that_began_by_reading_links_goes_on_so(monkeypatch):
    os.symlink("a.jsonl", "in/z.jsonl")
    with monkeypatch.context() as patch, pytest.raises(stream.errors.Stopped):
        patch.setattr(local_listing, "_with_links_marked", lambda inputs: inputs)
        pack(stop_after=10)
    assert pack().records_read == 34
    assert len(json.loads(Path("out/manifest.json").read_text())["inputs"]) == 4


def test_a_subfolder_may_vanish_and_one_that_is_unreadable_is_named(monkeypatch):
    for folder in ("kept", "vanishing", "lost+found"):
        write(f"{folder}/a.jsonl", lines(1))
    scan = os.scandir

    def scandir(folder):
        if folder == "feed/vanishing":
            os.rename(folder, "elsewhere")
        if folder in ("feed/lost+found", "feed/secret"):  # No permission would keep out tests that run as root.
            raise PermissionError(13, "Permission denied")
        return scan(folder)

    monkeypatch.setattr(os, "scandir", scandir)
    assert [each.name for each in list_inputs("feed", follow=True)] == ["feed/kept/a.jsonl"]
    shutil.move("elsewhere", "feed/secret")
    with pytest.raises(stream.DataError, match=r"^feed/secret: cannot list it: Permission denied"):
        list_inputs("feed", follow=True)


@pytest.mark.parametrize("kept", [0, 9])
def test_a_file_that_is_cut_after_it_was_listed_stops_the_run_until_it_is_restored(kept, monkeypatch):
    sources, cut = ["in/b.jsonl.zst", "in/a.jsonl"], Path("in/a.jsonl")
    whole, open_file = cut.read_bytes(), os.open
    pack("unbroken", sources, part_bins=1)

    def cut_and_open(name, *args, **options):
        if str(name) == str(cut):
            cut.write_bytes(b"".join(whole.splitlines(keepends=True)[:kept]))
        return open_file(name, *args, **options)

    with monkeypatch.context() as patch, pytest.raises(stream.DataError, match=r"in/a\.jsonl: .* has shrunk from"):
        patch.setattr(os, "open", cut_and_open)
        pack("out", sources, part_bins=1, rejects="more.jsonl")
    cut.write_bytes(whole)
    pack("out", sources, part_bins=1, rejects="more.jsonl")
    resumed, unbroken = ([each.to_dict() for each in stream.BinReader(name)] for name in ("out", "unbroken"))
    assert resumed == unbroken
