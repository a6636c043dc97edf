"""Inputs that are still growing."""

import gc
import gzip
import itertools
import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import zstandard
from feed_kit import Follower, finish, lines, packed, replace, write
from folder_kit import flags, pack
from support import run, sequences, started, wait_until

import stream
from stream.reading.following import feed as following
from stream.reading.following import identity, probing
from stream.reading.following.birth import birth_of
from stream.reading.raw_records import Frames

pytestmark = pytest.mark.usefixtures("folder_inputs")


def test_following_waits_for_halves_and_survives_a_restart():
    command = ["pack", "feed", "--tokenizer=bytes", "--pack-size=64", "--out-dir=out"]

    def texts():
        bins = stream.BinReader("out", allow_unfinished=True) if os.path.exists("out/manifest.json") else []
        return sorted(bytes(ids[:-1]).decode() for ids in sequences(bins))

    def append(name, data):
        with open(f"feed/{name}", "ab") as file:
            file.write(data)

    os.mkdir("feed")
    frame = zstandard.compress(b'{"text": "c"}')
    with started(*command, "--follow", "--max-wait=0.05") as process:
        append("b.zst", frame[:-3])
        append("z.jsonl", b'{"text": "a"}\n{"text": "')
        wait_until(lambda: texts() == ["a"])
        append("z.jsonl", b'b"}')
        append("b.zst", frame[-3:])
        wait_until(lambda: texts() == ["a", "b", "c"])
        process.kill()
        process.wait()
    append("z.jsonl", b'\r\n{"text": "d"}\n')
    with started(*command, "--follow", "--max-wait=0.05") as process:
        append("a.jsonl", b'{"text": "e"}\n')
        wait_until(lambda: texts() == list("abcde"))
        process.terminate()
        assert process.wait() == 143
    assert run(*command).returncode == run("verify", "out").returncode == 0
    assert texts() == list("abcde")


def test_a_followed_run_has_a_summary_and_resumes_under_other_names():
    with started("pack", "in", "--out-dir=out", "--follow", "--stats=stats.json", *flags()) as process:
        wait_until(Path("out/part-00000.jsonl.zst").exists)
        process.terminate()
        assert (process.wait(), b"still in open bins" in process.stderr.read()) == (143, True)
    assert json.loads(Path("stats.json").read_text())["bins"] >= 7
    assert pack(source=os.path.abspath("in")).records_read == 24


def test_the_output_is_never_taken_for_input():
    write("a.jsonl", lines(1))
    with Follower(rejects="feed/rejects.jsonl") as follower, pytest.raises(stream.DataError, match="overwritten"):
        follower.until(lambda: False)


def compress(name, new_name):
    write(new_name, gzip.compress(Path("feed", name).read_bytes()))
    os.remove(f"feed/{name}")


def rotate():
    os.rename("feed/a.jsonl", "feed/a.jsonl.1")
    write("a.jsonl.1", lines(4), "ab")
    write("a.jsonl", lines(5))


def rotate_and_compress():
    rotate()
    compress("a.jsonl.1", "a.jsonl.2.gz")


def move_by_copying():
    shutil.copy2("feed/a.jsonl", "b.jsonl")
    os.remove("feed/a.jsonl")
    os.rename("b.jsonl", "feed/b.jsonl")


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize(
    ("change", "added"),
    [
        (rotate, [4, 5]),
        (rotate_and_compress, [4, 5]),
        (move_by_copying, []),
        (lambda: (shutil.copy("feed/a.jsonl", "feed/a.jsonl.1"), os.remove("feed/a.jsonl")), []),
        (lambda: compress("a.jsonl", "a.jsonl.gz"), []),
        (lambda: os.utime("feed/a.jsonl", (1, 1)), []),
        (lambda: replace("a.jsonl", lines(1, 2, 3, 4)), [4]),
        (lambda: os.remove("feed/a.jsonl"), []),
        # Most file systems give the new file the inode of the old.
        (lambda: (os.remove("feed/a.jsonl"), write("b.jsonl", lines(1, 4))), [1, 4]),
        (lambda: (os.remove("feed/a.jsonl"), write("b.jsonl", lines(1, 2, 3))), []),
        (lambda: (os.remove("feed/a.jsonl"), write("b.jsonl", lines(1, 2, 3, 4))), [4]),
    ],
)
def test_a_file_is_known_whatever_is_done_to_it(change, added, is_running):
    write("a.jsonl", lines(1, 2, 3))
    if birth_of("feed/a.jsonl") is None:
        pytest.skip("this file system keeps no time of creation")
    with Follower() as follower:
        follower.reaches(3)
        follower.looks_again(1)
        if not is_running:
            follower.stop()
        change()
        if is_running:
            follower.reaches(3 + len(added))
            follower.looks_again()
    finish()
    assert packed() == sorted([1, 2, 3, *added])


def parquet(*numbers):
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[number] for number in numbers]}), "draft")
    return Path("draft").read_bytes()


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize("how", [write, replace])
@pytest.mark.parametrize("numbers", [(4, 5), (4, 5, 6), (1, 5, 3), (4, 5, 6, 7)])
@pytest.mark.parametrize("stored", [lines, parquet])
def test_a_replaced_file_stops_the_run_and_the_advice_works(stored, numbers, how, is_running):
    write("a", stored(1, 2, 3))
    with Follower() as follower:
        follower.reaches(3)
        if not is_running:
            follower.stop()
        how("a", stored(*numbers))
        with pytest.raises(stream.DataError, match=r"feed/a: .*replaced.*copy it to a new name"):
            follower.until(lambda: False) if is_running else finish()
    shutil.copy("feed/a", "feed/b")
    os.remove("feed/a")
    finish()
    assert packed() == sorted([1, 2, 3, *numbers])


@pytest.mark.parametrize("first", [1, 4])
def test_a_name_may_be_used_again_unless_the_file_begins_as_the_old_one(first):
    write("current.jsonl", lines(1, 2, 3))
    with Follower() as follower:
        follower.reaches(3)
    os.remove("feed/current.jsonl")
    with Follower() as follower:
        follower.looks_again(6)
        write("current.jsonl", lines(first, 5))
        if first == 1:
            with pytest.raises(stream.DataError, match=r"may be feed/current\.jsonl again"):
                follower.until(lambda: False)
            return
        follower.reaches(5)
    assert (finish().records_read, packed()) == (5, [1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    "copy",
    [
        lambda: os.link("feed/a.jsonl", "feed/b.jsonl"),
        lambda: write("a.jsonl.gz", gzip.compress(lines(1, 2))),
        lambda: write("old/b.jsonl.gz", gzip.compress(lines(1, 2))),
        lambda: write("a.jsonl.bak", lines(1, 2)),
        lambda: write("old/b.jsonl", lines(1, 2)),
        lambda: write("b.jsonl", lines(1, 2, 3)),
    ],
)
def test_a_copy_that_stays_beside_its_original_stops_the_run(copy, monkeypatch):
    monkeypatch.setattr(identity, "_BESIDE_SECONDS", 0.1)
    write("a.jsonl", lines(1, 2))
    with Follower() as follower:
        follower.reaches(2)
        copy()
        with pytest.raises(stream.DataError, match=r"a\.jsonl again.*remove one"):
            follower.until(lambda: False)
    assert follower.records_read == 2


def test_a_copy_is_known_though_its_original_has_yet_to_be_read():
    write("a.jsonl", lines(1, 2))
    write("b.jsonl", lines(1, 2))
    with pytest.raises(stream.DataError, match=r"b\.jsonl: .*a\.jsonl again"), Follower() as follower:
        follower.until(lambda: False)


def test_a_copy_is_known_long_after_its_original_has_gone_and_among_logs_with_one_header():
    write("a.jsonl", lines(1))
    with Follower() as follower:
        follower.reaches(1)
        write("a.jsonl", lines(2, 3), "ab")
        write("b.jsonl", lines(1, 4))
        follower.reaches(5)
    os.remove("feed/a.jsonl")
    finish()
    write("c.jsonl", lines(1, 2, 3, 5))
    finish(append=True)
    assert packed() == [1, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("has_gone", [False, True])
def test_a_copy_from_when_a_file_was_shorter_stops_the_run(has_gone):
    write("a.jsonl", lines(*range(1, 31)))
    with Follower() as follower:
        follower.reaches(30)
    write("b.jsonl", lines(*range(1, 21)))
    if has_gone:
        os.remove("feed/a.jsonl")
    with pytest.raises(stream.DataError, match=r"b\.jsonl: .*feed/a\.jsonl"):
        finish()
    os.remove("feed/b.jsonl")
    finish()
    assert packed() == list(range(1, 31))


def test_a_file_that_was_deleted_before_its_commit_is_missed_after_a_kill():
    with Follower() as follower:
        follower.looks_again(1)
        write("a.jsonl", lines(1, 2))
        write("b.jsonl", lines(3))
        note = Path("out/.streampack/run/sightings.json")
        follower.until(lambda: note.exists() and note.read_text().count('"done":true') == 2)
        follower.kill()
    os.remove("feed/a.jsonl")
    for _ in range(2):
        with pytest.raises(stream.DataError, match=r"a\.jsonl: line 1: .*deleted before.*on_error='skip'"):
            finish()
    assert (finish(on_error="skip").records_dropped, packed()) == ({"file-gone": 1}, [3])


def test_a_file_that_shrank_by_compression_is_missed_too():
    write("a.jsonl", lines(1, 2, 3))
    with Follower() as follower:
        follower.reaches(3)
    write("a.jsonl", lines(4), "ab")
    compress("a.jsonl", "a.jsonl.gz")
    with Follower() as follower:
        note = Path("out/.streampack/run/sightings.json")
        follower.until(lambda: note.exists() and '"line":4' in note.read_text())
        follower.kill()
    os.remove("feed/a.jsonl.gz")
    with pytest.raises(stream.DataError, match=r"line 4: .*deleted before"):
        finish()


def test_the_copy_of_a_file_that_was_then_truncated_is_not_packed_again():
    write("a.jsonl", lines(1, 2))
    with Follower() as follower:
        follower.reaches(2)
        write("a.jsonl.1", lines(1, 2, 3))
        write("a.jsonl", lines(4))
        with pytest.raises(stream.DataError, match="cut short"):
            follower.until(lambda: False)
    shutil.copy("feed/a.jsonl", "feed/b.jsonl")
    os.remove("feed/a.jsonl")
    finish()
    assert packed() == [1, 2, 3, 4]


def test_a_file_that_is_replaced_with_a_backup_is_not_packed_again():
    write("a.jsonl", lines(1, 2))
    with Follower() as follower:
        follower.reaches(2)
    os.rename("feed/a.jsonl", "feed/a.jsonl~")
    write("a.jsonl", lines(1, 2, 3))
    with pytest.raises(stream.DataError, match="remove one"):
        finish()
    os.remove("feed/a.jsonl~")
    finish()
    assert packed() == [1, 2, 3]


def test_a_log_of_only_a_header_is_not_taken_for_a_later_one():
    write("a.jsonl", lines(1))
    write("b.jsonl", lines(1, 2, 3))
    with Follower() as follower:
        follower.reaches(4)
    compress("a.jsonl", "log.3.gz")
    compress("b.jsonl", "log.2.gz")
    finish()
    assert packed() == [1, 1, 2, 3]


def test_a_log_of_only_a_header_may_leave_as_a_new_one_comes():
    write("a.jsonl.7", lines(1))
    with Follower() as follower:
        follower.reaches(1)
    os.remove("feed/a.jsonl.7")
    write("a.jsonl", lines(1, 2))
    finish()
    assert packed() == [1, 1, 2]


def test_a_file_that_keeps_moving_is_not_taken_for_deleted(monkeypatch):
    write("a.jsonl", lines(1, 2))
    with Follower() as follower:
        follower.reaches(2)
    compress("a.jsonl", "0.gz")
    moves, opening = iter(range(3)), probing.Probe.opening

    def after_a_move(*arguments):
        if (move := next(moves, None)) is not None:
            os.rename(f"feed/{move}.gz", f"feed/{move + 1}.gz")
        return opening(*arguments)

    monkeypatch.setattr(probing.Probe, "opening", after_a_move)
    finish()
    assert packed() == [1, 2]


def test_a_log_that_shares_its_header_with_a_compressed_one_does_not_wait(monkeypatch):
    monkeypatch.setattr(identity, "_BESIDE_SECONDS", 3600)
    write("a.jsonl.gz", gzip.compress(lines(1, 2, 3)))
    with Follower() as follower:
        follower.reaches(3)
        write("a.jsonl", lines(1, 4, 5)[:-9])
        follower.reaches(5)


def test_a_failure_keeps_the_records_of_files_that_are_deleted():
    write("a.jsonl", lines(1, 2))
    with Follower() as follower:
        follower.reaches(2)
        os.remove("feed/a.jsonl")
        write("b.jsonl", lines(3) + b"junk\n")
        with pytest.raises(stream.DataError, match="line 2"):
            follower.until(lambda: False)
    replace("b.jsonl", lines(3, 4))
    assert (finish().records_read, packed()) == (4, [1, 2, 3, 4])


@pytest.mark.parametrize("source", ["feed", "feed/*.jsonl", "feed/a.jsonl"])
def test_a_folder_finishes_after_its_feed_is_emptied_but_not_from_a_mistyped_one(source):
    write("a.jsonl", lines(1))
    with Follower() as follower:
        follower.reaches(1)
    os.remove("feed/a.jsonl")
    with pytest.raises(stream.DataError, match="no such file"):
        finish(source.replace("feed", "fed"))
    assert finish(source) == finish(source)
    assert packed() == [1]
    write("a.jsonl", lines(2))
    with pytest.raises(stream.ResumeError, match="append"):
        finish(source)


def test_verify_notices_a_file_that_only_one_shard_saw():
    write("a.jsonl", lines(1, 2))
    for shard in ("0/2", "1/2"):
        with Follower(shard=shard) as follower:
            follower.reaches(1)
    finish(shard="0/2")
    write("b.jsonl", lines(3, 4))
    finish(shard="1/2")
    done = run("verify", "out")
    assert (done.returncode, b"same records from feed/b.jsonl" in done.stderr) == (1, True)
    finish(shard="0/2", append=True)
    assert (run("verify", "out").returncode, packed()) == (0, [1, 2, 3, 4])


def test_files_take_turns(monkeypatch):
    monkeypatch.setattr(following, "_TURN_BYTES", len(lines(1, 2)))
    write("a.jsonl", lines(*range(1, 101)))
    write("b.jsonl", lines(101))
    with stream.pack("feed", pack_size=1, follow=True) as bins:
        assert sequences(itertools.islice(bins, 5)) == [[1], [2], [101], [3], [4]]


def test_a_file_at_rest_holds_no_record():
    def held():
        gc.collect()
        return sum(
            type(each) in (stream.Batch, Frames) and bool(each.lines if type(each) is stream.Batch else each.records)
            for each in gc.get_objects()
        )

    before = held()
    for number in range(30):
        write(f"{number}.jsonl.gz", gzip.compress(lines(*range(4 * number, 4 * number + 4))))
    with Follower(pack_size=4096) as follower:
        follower.reaches(120)
        follower.looks_again()
        assert held() < before + 10


def test_a_file_is_committed_as_done_by_a_shard_that_gets_none_of_it():
    write("a.jsonl", lines(1))
    manifest = Path("out/manifest-00001-of-00002.json")
    with Follower(shard="1/2", max_wait=0) as follower:
        follower.until(lambda: manifest.exists() and '"done": true' in manifest.read_text())


def test_a_bad_first_line_can_be_repaired():
    write("a.jsonl", b"{junk}\n" + lines(2))
    with Follower() as follower, pytest.raises(stream.DataError, match="line 1"):
        follower.until(lambda: False)
    replace("a.jsonl", lines(1, 2))
    assert (finish().records_read, packed()) == (2, [1, 2])
