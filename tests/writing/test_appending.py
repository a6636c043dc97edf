"""--append: each record is in the folder once, whatever is named again, moved, repeated or interrupted."""

import gzip
import itertools
import json
import os
import random
import shutil
import signal
import tarfile
from contextlib import suppress
from pathlib import Path

import folder_kit
import pyarrow.parquet
import pytest
import zstandard
from folder_kit import FORMATS, edit, flags
from inside_kit import Stopped, faults_in, read_in_batches_of
from support import files_in, jsonl, rows, run, sequences, started, wait_until

import stream
from stream import DataError, ResumeError, SettingsError

FIXTURES = Path(__file__).parents[1] / "fixtures/release-1"
CASES = json.loads((FIXTURES / "cases.json").read_text())
OPTIONS = {"on_error": "fail", "rejects": None, "part_bins": 2}
FLAGS = [flag for flag in flags(**OPTIONS) if not flag.endswith("None")]


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read_in_batches_of(4, monkeypatch)
    os.mkdir("in")


def texts(tags, count=12):
    return sorted(f"{tag}{number}" + "." * (number * 5 % 11) for tag in tags for number in range(count))


def records(tags, count=12):
    return [{"text": text} for text in texts(tags, count)]


def write(tags, count=12):
    for tag in tags:
        Path(f"in/{tag}.jsonl").write_bytes(jsonl(records(tag, count)))
    return [f"in/{tag}.jsonl" for tag in tags]


def pack(source="in", out="out", **options):
    return folder_kit.pack(out, source, **OPTIONS | options)


def append(source="in", out="out", **options):
    return pack(source, out, append=True, **options)


def interrupt(source="in", after=1, **options):
    with pytest.raises(Stopped):
        append(source, stop_after=after, **options)


def packed(out="out", **options):
    """The texts in a folder, which must verify if it is finished."""
    assert options or not faults_in(out)
    return sorted(bytes(ids[:-1]).decode() for ids in sequences(stream.BinReader(out, **options)))


def files(pattern="**/*", out="out"):
    return files_in(out, pattern)


def untouched(pattern="**/*", out="out"):
    """What would differ if a file were written again, even with the same bytes."""
    return {name: (data, Path(out, name).stat().st_mtime_ns) for name, data in files(pattern, out).items()}


def command(*arguments, **options):
    return run("pack", *arguments, "--out-dir", "out", *FLAGS, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_new_inputs_are_added_wherever_they_sort_and_only_once(format):
    write("bd")
    pack(format=format)
    parts = untouched("part-*")
    write("ace")
    assert append(format=format).records_read == 60
    assert packed() == texts("abcde")
    assert untouched("part-*").items() > parts.items()
    before = untouched()
    assert append(format=format).records_read == pack(format=format).records_read == 60
    assert untouched() == before


def test_old_inputs_may_be_left_out_deleted_or_named_again():
    pack(write("ab"))
    append(write("c"))
    os.remove("in/a.jsonl")
    append(write("d"))
    append(["in/c.jsonl", *write("e"), "in/b.jsonl", "in/b.jsonl"])
    before = untouched()
    append("in/b.jsonl")
    append()
    assert packed() == texts("abcde") and untouched() == before


def test_the_flag_may_be_given_from_the_first_run_on():
    write("a")
    interrupt()
    write("b")
    append()
    assert packed() == texts("ab")


@pytest.mark.parametrize("shard", [None, (0, 2), (1, 2)])
@pytest.mark.parametrize("source", ["in", "in/z.jsonl"])
@pytest.mark.parametrize("earlier", ["", "c"])
def test_without_the_flag_the_refusal_names_it(source, shard, earlier):
    for tags in ("ab", earlier):
        write(tags)
        for each in [(0, 2), (1, 2)] if shard else [None]:
            append(shard=each)
    write("z")
    before = untouched()
    with pytest.raises(ResumeError, match="append adds"):
        pack(source, shard=shard)
    assert untouched() == before


def test_the_command_appends_and_says_what_it_added():
    pack(write("b"))
    write("a")
    refused, added, again = command("in"), command("in", "--append"), command("in", "--append")
    assert refused.returncode and b"in/a.jsonl is new; --append" in refused.stderr
    assert not added.returncode and b"this append read 12 records and packed 12" in added.stderr
    assert not again.returncode and b"no input is new" in again.stderr
    assert packed() == texts("ab")


def test_only_a_folder_can_be_appended_to():
    with pytest.raises(SettingsError, match="append needs a folder"):
        stream.pack_to_file_sync(write("a"), "out.jsonl", tokenizer="bytes", pack_size=16, append=True)
    with pytest.raises(SettingsError, match="append needs a folder"):
        stream.pack("in", tokenizer="bytes", pack_size=16, append=True)


def test_other_settings_are_refused():
    pack(write("a"))
    before = untouched()
    with pytest.raises(ResumeError, match="pack_size was 16"):
        append(write("b"), pack_size=32)
    assert untouched() == before


@pytest.mark.parametrize("taken", [0, 1, 5, 13])
@pytest.mark.parametrize(("source", "flag"), [("in", True), ("in", False), (["in/a.jsonl", "in/c.jsonl"], True)])
def test_an_append_resumes_to_the_same_bytes(taken, source, flag):
    pack(write("b"))
    shutil.copytree("out", "unbroken")
    write("ac")
    append(out="unbroken")
    interrupt(after=taken)
    pack(source, append=flag or not taken)
    assert files("part-*") == files("part-*", "unbroken")
    assert files("manifest.json") == files("manifest.json", "unbroken")


def test_an_append_survives_a_crash_at_any_rename(monkeypatch):
    pack(write("b"))
    shutil.copytree("out", "unbroken")
    write("a")
    replace, copies = os.replace, []

    def copying(*arguments, **options):
        copies.append(shutil.copytree("out", f"copy-{len(copies)}"))
        replace(*arguments, **options)

    append(out="unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        append()
    assert len(copies) > 5
    for copy in copies:
        append(out=copy)
        assert files("[pm]*", copy) == files("[pm]*", "unbroken")


def test_an_interrupted_append_takes_more_inputs_but_gives_up_none():
    pack(write("b"))
    write("c", 40)
    interrupt(after=9)
    with pytest.raises(ResumeError, match=r"in/c\.jsonl is no longer part of it"):
        append(write("a"))
    with pytest.raises(ResumeError, match=r"in/a\.jsonl is new; append adds"):
        pack()
    append()
    assert packed() == sorted(texts("ab") + texts("c", 40))


def absolute():
    return os.path.abspath("in")


def linked():
    os.symlink("in", "link")
    return "link"


def moved():
    return shutil.move("in", "archive")


def hard_linked():
    os.link("in/a.jsonl", "in/also-a.jsonl")
    return "in"


def touched():
    os.utime("in/a.jsonl", (5, 5))
    return "in"


def touched_and_absolute():
    return touched() and absolute()


def copied():
    return shutil.copytree("in", "copy", copy_function=shutil.copyfile)


def copied_beside():
    shutil.copyfile("in/a.jsonl", "in/again.jsonl")
    return "in"


def compressed_beside():
    Path("in/again.jsonl.gz").write_bytes(gzip.compress(Path("in/a.jsonl").read_bytes()))
    return "in"


def compressed():
    Path("in/a.jsonl.gz").write_bytes(gzip.compress(Path("in/a.jsonl").read_bytes()))
    os.remove("in/a.jsonl")
    return "in"


RENAMINGS = [absolute, linked, moved, copied, compressed, touched, touched_and_absolute]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("rename", [*RENAMINGS, hard_linked, copied_beside, compressed_beside])
def test_an_old_file_under_another_name_is_not_packed_twice(rename, shards):
    write("a")
    for shard in range(shards):
        pack(shard=(shard, shards))
    write("b")
    source = rename()
    for shard in [*range(shards)] * 2:
        append(source, shard=(shard, shards))
    assert packed() == texts("ab")


def test_a_new_file_that_only_looks_like_an_old_one_is_new():
    pack(write("a"))
    write("b")
    shutil.copystat("in/a.jsonl", "in/b.jsonl")
    Path("in/a.jsonl.gz").write_bytes(gzip.compress(jsonl(records("c"))))
    os.mkdir("in/later")
    Path("in/later/a.jsonl").write_bytes(jsonl(records("d")))
    append()
    assert packed() == texts("abcd")


@pytest.mark.parametrize("spell", [str, os.path.abspath])
@pytest.mark.parametrize("new", [b"A1", b"a longer one"])
def test_an_old_file_that_has_changed_is_refused(spell, new):
    pack(write("a"))
    edit("in/a.jsonl", b"a1", new)
    os.utime("in/a.jsonl", (5, 5))
    write("b")
    with pytest.raises(ResumeError, match=r"the input changed: .*a\.jsonl"):
        append(spell("in"))
    append(spell("in/b.jsonl"))
    assert packed() == texts("ab")


@pytest.mark.parametrize("content", [b"{\n", b"\x1f\x8bnot gzip", jsonl([{"input_ids": [1]}])])
@pytest.mark.parametrize("flag", [True, False])
def test_a_file_that_fails_at_once_can_be_withdrawn_and_offered_again(content, flag):
    pack(write("a"))
    Path("in/b.jsonl").write_bytes(content)
    with pytest.raises(DataError, match=r"in/b\.jsonl"):
        append()
    os.remove("in/b.jsonl")
    pack(append=flag)
    assert packed() == texts("a")
    write("b")
    append()
    append()
    assert packed() == texts("ab")


def test_a_file_that_fails_before_a_part_is_full_can_be_withdrawn():
    pack(write("a"))
    Path("in/b.jsonl").write_bytes(jsonl(records("b")[:3]) + b"{\n")
    with pytest.raises(DataError, match="line 4"):
        append()
    append("in/a.jsonl")
    assert packed() == texts("a")


@pytest.mark.parametrize(
    ("count", "copy"), [(12, records("ab")), (30, records("a", 30)[:20]), (30, records("a", 30)[:20] + records("b"))]
)
def test_an_appended_file_that_shares_its_start_with_an_earlier_one_is_refused(count, copy):
    pack(write("a", count))
    os.remove("in/a.jsonl")
    Path("in/b.jsonl").write_bytes(jsonl(copy))
    with pytest.raises(ResumeError, match=r"in/b\.jsonl begins with records that were packed from in/a\.jsonl"):
        append()
    append(write("b"))
    assert packed() == sorted(texts("a", count) + texts("b"))


def test_a_new_file_and_its_copy_are_not_both_appended():
    pack(write("a"))
    shutil.copyfile(*write("b"), "in/c.jsonl")
    with pytest.raises(ResumeError, match=r"in/c\.jsonl begins with the same records as in/b\.jsonl"):
        append()
    append(exclude="c.jsonl")
    assert packed() == texts("ab")


def test_an_appended_file_may_share_a_header_with_an_earlier_one():
    pack(write("a"))
    Path("in/b.jsonl").write_bytes(jsonl(records("a")[:1] + records("b")))
    append()
    assert packed() == sorted(texts("ab") + texts("a")[:1])


def test_a_failed_append_can_be_withdrawn_with_the_files_that_it_never_reached(caplog):
    pack(write("a"))
    Path("in/b.jsonl").write_bytes(b"{\n")
    with pytest.raises(DataError):
        append(["in/b.jsonl", *write("c")])
    with pytest.raises(ResumeError, match=r"in/c\.jsonl is no longer part of it"):
        append("in/b.jsonl")
    append("in/a.jsonl")
    assert packed() == texts("a") and "in/c.jsonl is no longer named, so it is withdrawn" in caplog.text
    append("in/c.jsonl")
    assert packed() == texts("ac")


@pytest.mark.parametrize("remedy", ["repair", "skip"])
def test_a_file_that_fails_halfway_is_repaired_or_skipped_and_not_withdrawn(remedy):
    pack(write("a"))
    write("b", 40)
    interrupt(after=9)
    os.utime("in/b.jsonl", (5, 5))
    edit("in/b.jsonl", b'"b9.', b"'b9.")
    with pytest.raises(DataError, match=r"in/b\.jsonl"):
        append()
    with pytest.raises(ResumeError, match=r"in/b\.jsonl is no longer part of it; it is committed up to line"):
        append("in/a.jsonl")
    if remedy == "repair":
        edit("in/b.jsonl", b"'b9.", b' "b9.')
    append(on_error="skip" if remedy == "skip" else "fail")
    assert packed() == [text for text in texts("a") + texts("b", 40) if remedy == "repair" or text != "b9."]


def rejected(name="rejects.jsonl"):
    return [json.loads(line)["file"] for line in Path(name).read_text().splitlines()]


def write_with_bad(tag):
    Path(f"in/{tag}.jsonl").write_bytes(b"{\n" + jsonl(records(tag)) + b"{\n")


@pytest.mark.parametrize("spell", [str, Path, os.path.abspath, "./{}".format])
def test_the_list_of_rejects_goes_on(spell):
    write_with_bad("b")
    pack(on_error="skip", rejects="rejects.jsonl")
    write_with_bad("a")
    options = {"on_error": "skip", "rejects": spell("rejects.jsonl")}
    interrupt(after=5, **options)
    for _ in range(2):
        assert append(**options).records_dropped == {"bad-json": 4}
        assert rejected() == ["in/b.jsonl"] * 2 + ["in/a.jsonl"] * 2


def test_an_append_may_have_its_own_list_of_rejects_and_need_not_skip():
    write_with_bad("a")
    pack(on_error="skip", rejects="rejects.jsonl")
    write_with_bad("b")
    append(on_error="skip", rejects="second.jsonl")
    append(write("c"))
    write_with_bad("d")
    append(on_error="skip", rejects="rejects.jsonl")
    assert (rejected(), rejected("second.jsonl")) == (["in/a.jsonl"] * 2 + ["in/d.jsonl"] * 2, ["in/b.jsonl"] * 2)
    assert packed() == texts("abcd")


def test_an_iterable_is_added_unless_it_is_an_earlier_one():
    pack(records("a"))
    with pytest.raises(ResumeError, match="append adds"):
        pack(records("b"))
    for tags in ("b", "b", "a", "", "c", "b"):
        append(iter(records(tags)))
    append(write("d"))
    append(iter(records("c")))
    assert packed() == texts("abcd")


@pytest.mark.parametrize("other", [records("ab"), records("a")[:5], [*records("a")[:1], *records("b")]])
def test_a_stream_that_only_begins_like_an_earlier_one_is_refused_with_advice_that_works(other):
    pack(records("a"))
    with pytest.raises(ResumeError, match="save its new records in a file"):
        append(other)
    append(write("b"))
    assert packed() == texts("ab")


def test_an_appended_iterable_resumes_only_with_the_same_records(monkeypatch):
    monkeypatch.setattr("stream.reading.objects.CHUNK_BYTES", 400)
    pack(records("a"))
    shutil.copytree("out", "unbroken")
    append(records("b", 90), "unbroken")
    with pytest.raises(DataError):
        append([*records("b", 90)[:80], {}])
    for other in (records("a"), records("c", 90)):
        with pytest.raises(ResumeError, match="no longer holds the records"):
            append(other)
    append(records("b", 90))
    assert files("part-*") == files("part-*", "unbroken")


def test_stdin_is_added_unless_it_is_an_earlier_stream_by_any_name():
    pack(write("a"))
    for name, tag in [("-", "b"), ("-", "b"), ("/dev/stdin", "b"), ("-", "c")]:
        done = command(name, "--append", input=jsonl(records(tag)))
        assert done.returncode == 0, done.stderr
    assert packed() == texts("abc")


@pytest.mark.parametrize("seed", range(8))
def test_shards_append_in_any_order_repeated_and_interrupted(seed):
    draw, expected, old = random.Random(seed), [], []
    shards = draw.choice([2, 3])
    tags = iter(draw.sample("abcdefghijklmnop", 16))
    for _ in range(3):
        new = []
        for tag in itertools.islice(tags, draw.randint(1, 4)):
            new += write(tag, count := draw.choice([0, 1, 5, 30]) if new else 8)
            expected += texts(tag, count)
        parts, unfinished = untouched("part-*"), set(range(shards))
        while unfinished:
            shard = draw.randrange(shards)
            source = sorted(new + draw.sample(old, draw.randint(0, len(old))))
            with suppress(Stopped):
                append(source, shard=(shard, shards), stop_after=draw.choice([None, None, 0, 1, 5]))
                unfinished.discard(shard)
        assert packed() == sorted(expected)
        assert untouched("part-*").items() >= parts.items()
        old += new


def two_shards(source="in", **options):
    for shard in range(2):
        append(source, shard=(shard, 2), **options)


def test_shards_must_all_append_the_same_before_any_appends_more():
    two_shards(write("a"))
    append(write("b"), shard=(0, 2))
    assert any("append" in fault for fault in faults_in("out"))
    with pytest.raises(DataError):
        stream.BinReader("out")
    write("c")
    with pytest.raises(ResumeError, match="other shards of this folder are unfinished"):
        append(shard=(0, 2))
    for source in ("in", "in/a.jsonl", "in/c.jsonl"):
        with pytest.raises(ResumeError, match="another shard is appending other inputs"):
            append(source, shard=(1, 2))
    append("in/b.jsonl", shard=(1, 2))
    two_shards()
    assert packed() == texts("abc")


def test_shards_that_began_at_once_with_different_inputs_cannot_bury_that_under_another_append():
    two_shards(write("a"))
    shutil.copytree("out", "meanwhile")
    append(write("b"), shard=(0, 2))
    append(write("c"), "meanwhile", shard=(1, 2))
    for path in Path("meanwhile").glob("*-00001-of-*"):
        shutil.copy(path, "out")
    with pytest.raises(ResumeError, match="different inputs"):
        two_shards(write("d"))
    assert faults_in("out")


def test_shards_cannot_append_a_stream():
    two_shards(write("a"))
    with pytest.raises(SettingsError, match="only files and URLs"):
        append(records("b"), shard=(0, 2))


def test_a_finished_folder_can_be_followed_and_finished_again():
    pack(write("b"))
    parts = untouched("part-*")
    refused = command("in", "--follow")
    assert refused.returncode and b"--append" in refused.stderr
    with started("pack", "in", "--out-dir", "out", *FLAGS, "--follow", "--append", "--max-wait=0.05") as process:
        write("a")
        wait_until(lambda: process.poll() is not None or len(packed(allow_unfinished=True)) >= 24)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM, process.stderr.read()
    write("c")
    pack()
    assert packed() == texts("abc") and untouched("part-*").items() > parts.items()
    write("d")
    with pytest.raises(ResumeError, match="append adds"):
        pack()
    append()
    before = files()
    append()
    assert packed() == texts("abcd") and files() == before


@pytest.mark.parametrize("rename", RENAMINGS)
def test_following_does_not_pack_an_old_file_under_another_name(rename):
    pack(write("a"))
    write("b")
    interrupt(source := rename(), after=12, follow=True)
    append(source)
    assert packed() == texts("ab")


@pytest.mark.parametrize("was_followed", [False, True])
@pytest.mark.parametrize("growth", ["", "d"])
def test_old_files_that_a_feed_leaves_out_are_known_when_they_come_back(was_followed, growth):
    write("a")
    if was_followed:
        interrupt(follow=True)
    pack()
    interrupt(write("b"), after=12, follow=True)
    append("in/b.jsonl")
    write("c")
    with open("in/a.jsonl", "ab") as file:
        file.write(jsonl(records(growth)))
    append()
    assert packed() == texts("abc" + growth)


def reversed_copy(old):
    """A new file, and of the shape that the folder needs."""
    new, stored = Path(f"0-new-{old.name}"), old.read_bytes()
    if old.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(old)[::-1], new)
    elif old.suffix == ".json":
        new.write_text(json.dumps(json.loads(stored)[::-1]))
    else:
        plain = zstandard.ZstdDecompressor().stream_reader(stored).read() if old.suffix == ".zst" else stored
        new.write_bytes(b"\n".join(plain.splitlines()[::-1]))
    return str(new)


@pytest.mark.parametrize("name", CASES)
def test_a_folder_of_the_first_release_takes_more(name, tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, [each for each in archive if each.name.startswith(f"{name}/")], filter="data")
    monkeypatch.chdir(tmp_path / name / "finished")
    commands, stdin = CASES[name]["commands"], CASES[name]["stdin"]
    named = commands[0][1 : commands[0].index("--out-dir")]
    old = Path(stdin or named[0])
    old = min(old.iterdir()) if old.is_dir() else old
    new = reversed_copy(old)
    parts, before, lists = untouched("part-*", "packed"), rows(stream.BinReader("packed")), files("rejects*", ".")
    for arguments in commands:
        rest = arguments[1 + len(named) :]
        done = run("pack", new, *named, *rest, "--append", input=Path(stdin).read_bytes() if stdin else b"")
        assert done.returncode == 0, done.stderr
    assert not faults_in("packed")
    assert untouched("part-*", "packed").items() > parts.items()
    assert all(Path(path).read_bytes().startswith(data) for path, data in lists.items())
    manifests = [json.loads(data) for data in files("manifest*", "packed").values()]
    was = sum(each["records_read"] for each in json.loads(Path("../expected.json").read_text())["stats"].values())
    added = sum(manifest["stats"]["records_read"] for manifest in manifests) - was
    assert (
        0 < added <= max(each["line"] for manifest in manifests for each in manifest["inputs"] if each["name"] == new)
    )
    assert len(rows(stream.BinReader("packed"))) > len(before)
