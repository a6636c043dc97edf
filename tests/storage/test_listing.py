"""Folders as people really keep them."""

import glob
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import zstandard
from feed_kit import OPTIONS, finish, lines, packed, write
from folder_kit import interrupted, pack
from support import COMMAND, jsonl, texts_of

import stream

pytestmark = pytest.mark.usefixtures("folder_inputs")


def test_folders_and_globs_have_a_stable_order(file, tmp_path):
    names = ["B.JSONL", "a[1].jsonl", "readme/readme.json", "xaa", os.fsdecode(b"z\xff.jsonl")]
    for number, name in reversed(list(enumerate(names))):
        file(jsonl([{"text": str(number)}]), f"set/{name}")
    for name in ("empty.jsonl", "_SUCCESS"):
        file(b"", f"set/{name}")
    for name in (".hidden.jsonl", "README.txt", "half.jsonl.tmp"):
        file(b"not data", f"set/{name}")
    folder = tmp_path / "set"
    assert texts_of(folder) == list("01234")
    assert texts_of(f"{folder}/**/*.json*[nl]") + texts_of(f"{folder}/**/*.json") == list("142")
    assert texts_of([folder / "xaa", folder / "a[1].jsonl", folder / "xaa"]) == list("313")
    with pytest.raises(stream.DataError, match="no match"):
        texts_of([folder, f"{folder}/*.csv"])


def test_a_folder_has_the_zstd_file_without_a_suffix_that_pzstd_wrote(file, tmp_path):
    frame = zstandard.compress(jsonl([{"text": "b"}]))
    file(b"\x50\x2a\x4d\x18\4\0\0\0" + len(frame).to_bytes(4, "little") + frame, "set/b")
    file(jsonl([{"text": "a"}]), "set/a.jsonl")
    assert texts_of(tmp_path / "set") == ["a", "b"]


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


def test_a_run_that_began_with_a_file_goes_on_with_a_link_in_its_place():
    shutil.copy2("in/a.jsonl", "in/z.jsonl")
    interrupted(10)
    os.remove("in/z.jsonl")
    os.symlink("a.jsonl", "in/z.jsonl")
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
    [found] = stream.pack("feed", **OPTIONS)
    assert [each.file for each in found.sources] == ["feed/kept/a.jsonl"]
    shutil.move("elsewhere", "feed/secret")
    with pytest.raises(stream.DataError, match=r"^feed/secret: cannot list it: Permission denied"):
        list(stream.pack("feed", **OPTIONS))


@pytest.mark.parametrize("pattern", ["set/*/*.jsonl", "set/**/*.jsonl", "set/*/a.jsonl", "s*t", "set"])
def test_a_listing_fails_at_a_folder_that_it_may_not_read_unless_that_is_excluded(pattern):
    for name in ("open", "secret", "lost+found"):
        os.makedirs(f"set/{name}")
        Path("set", name, "a.jsonl").write_bytes(jsonl([{"text": name}]))
        os.chmod(f"set/{name}", 0o700 * (name == "open"))
    # Root reads any folder, unless it gives up that right.
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    command = [*as_user, *COMMAND, "pack", pattern, "--tokenizer=bytes", "--engine=tokenizers", "--pack-size=9"]
    refused, done = (subprocess.run(command + more, capture_output=True) for more in ([], ["--exclude=secret"]))
    for name in ("secret", "lost+found"):
        os.chmod(f"set/{name}", 0o700)
    assert refused.returncode == 1 and re.search(rb"set/secret\S*: cannot .*Permission denied", refused.stderr)
    assert json.loads(done.stdout)["input_ids"] == [*b"open", 256]


@pytest.mark.parametrize(
    "pattern",
    ["**/*.jsonl", "s/*", "s/**", "s/*/", "s/**/", "./s//?/../*.jsonl", "s/.*/*", "s/[a-b]/**/c*", "s/*/b.jsonl"],
)
def test_a_glob_matches_what_pythons_does(pattern):
    shutil.rmtree("in")
    for name in ("s/a.jsonl", "s/a/b.jsonl", "s/a/b/c.jsonl", "s/.h/d.jsonl", "s/b/.e.jsonl", "s/b/c.jsonl"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(jsonl([{"text": name}]))
    matches = glob.glob(pattern, recursive=True)
    matches += [each for match in matches for each in glob.glob(f"{match}/**", recursive=True)]
    expected = sorted({os.path.normpath(match) for match in matches if os.path.isfile(match)})
    assert texts_of(pattern) == texts_of(os.path.join(os.getcwd(), pattern)) == expected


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
