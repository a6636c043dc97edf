"""A large job into a folder divides itself into shards, and is one job all the same."""

import json
import os
import random
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from inside_kit import FolderRun, Stopped, command_with_megabytes_of, count_megabytes_of, faults_in
from support import files_in, is_alive, jsonl, own_threads, rows, run, sequences, wait_until

import stream
from stream import Recipe, RecipeSource

MEGABYTE = 100
OPTIONS = {"tokenizer": "bytes", "pack_size": 128, "part_bins": 10}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


def texts(tag, count):
    draw = random.Random(tag)
    return [f"{tag} {number} " + "x" * draw.randint(0, 90) for number in range(count)]


def write(name, texts):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(jsonl({"text": text} for text in texts))
    return texts


@pytest.fixture(autouse=True)
def everything(tmp_path, monkeypatch):
    """The texts of five files, which make four shards."""
    monkeypatch.chdir(tmp_path)
    count_megabytes_of(MEGABYTE, monkeypatch)
    return sorted(text for file in range(5) for text in write(f"in/{file}.jsonl", texts(f"f{file}", 100 + 10 * file)))


def pack(out="out", source="in", **options):
    return stream.pack_to_folder_sync(source, out, **OPTIONS | options)


def arguments(*more, out="out"):
    return [*command_with_megabytes_of(MEGABYTE), "pack", "in", *FLAGS, "--out-dir", out, *more]


def command(*more, out="out", **options):
    return subprocess.run(arguments(*more, out=out), capture_output=True, text=True, timeout=120, **options)


def held_by(folder="out", split="train"):
    return sorted(bytes(ids[:-1]).decode() for ids in sequences(stream.BinReader(folder, split=split)))


def shards_in(folder="out"):
    return len(list(Path(folder).glob("manifest*.json")))


def stopped(after, out="out", **options):
    """Stops within the shard that brings the job to so many records."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        patch.setattr("stream.running.shards.board.REPORT_SECONDS", 0)
        patch.setattr("stream.running.shards.board._SUMMING_SHARE", 1e9)
        FolderRun("in", out, lambda stats: stats.records_read >= after, **OPTIONS | options).result()


def test_256_megabytes_in_several_files_are_divided_and_less_is_not():
    Path("big").mkdir()
    for file in range(4):
        Path(f"big/{file}.jsonl").write_bytes(jsonl({"text": f"{file} {n}", "x": "x" * 10**6} for n in range(64)))
    done = run("pack", "big", *FLAGS, "--out-dir", "out", "--workers", 2)
    assert done.returncode == 0 and b"packing 4 shards in 2 processes" in done.stderr
    assert held_by() == sorted(f"{file} {n}" for file in range(4) for n in range(64))
    os.truncate("big/3.jsonl", 0)
    assert run("pack", "big", *FLAGS, "--out-dir", "less").returncode == 0
    assert (shards_in("out"), shards_in("less")) == (4, 1)
    for path in Path("big").iterdir():
        path.unlink()


def test_the_bytes_are_those_of_shards_by_hand_in_any_number_of_processes(everything):
    for shard in range(4):
        pack("hand", shard=(shard, 4), validation=0.1)
    stats = pack("python", validation=0.1)
    assert files_in("python", "*.zst") == files_in("hand", "*.zst")
    assert sorted(held_by("python") + held_by("python", "validation")) == everything
    for workers in ("auto", "1", "3", "9"):
        done = command("--workers", workers, "--validation", "0.1", "--stats", "stats.json", out=workers)
        assert done.returncode == 0 and done.stderr.count("records  600 read as text, 600 packed") == 1, done.stderr
        assert files_in(workers, "*.zst") == files_in("hand", "*.zst")
        assert json.loads(Path("stats.json").read_text()) == stats.to_dict()


@pytest.mark.parametrize(
    "options",
    [
        {"shard": "0/1"},
        {"strategy": "sequential"},
        {"max_tokens": 30_000, "take": "start"},
        {"max_tokens": 20_000},
        {"max_wait": 1000},
        {"prepare": lambda record: record},
        {"normalize": str.lower},
        {"format": "nemo", "part_bins": None},
    ],
    ids=" ".join,
)
def test_a_job_stays_one_stream_where_its_order_may_matter_or_little_of_it_is_wanted(options):
    pack(**options)
    assert shards_in() == 1


def test_one_file_is_one_stream(everything):
    write("one.jsonl", everything)
    pack(source="one.jsonl")
    assert shards_in() == 1


def test_a_folder_keeps_its_number_of_shards(everything, monkeypatch):
    stopped(1, "one", shard=(0, 1))
    stopped(1, "three", shard=(1, 3))
    stopped(200, "four")
    with pytest.raises(stream.ResumeError, match="has 4 shards, and this run would have 1"):
        pack("four", shard=(0, 1))
    pack("one"), pack("three")
    count_megabytes_of(10**6, monkeypatch)
    pack("four")
    assert [shards_in(each) for each in ("one", "three", "four")] == [1, 3, 4]
    assert held_by("one") == held_by("three") == held_by("four") == everything


def test_records_that_can_be_read_only_once_are_not_dealt_to_the_shards_of_a_folder():
    stopped(200)
    with pytest.raises(stream.ResumeError, match="has 4 shards"):
        pack(source=iter([{"text": "a"}]))


def test_a_recipe_keeps_its_weights_and_its_budget():
    sources = [RecipeSource(name, name, weight=weight) for name, weight in (("a", 3), ("b", 1))]
    for name in "ab":
        for file in range(2):
            write(f"{name}/{file}.jsonl", texts(f"{name}{file}", 500))
    stats = pack(source=Recipe(sources), max_tokens=40_000)
    assert shards_in() == 2 and faults_in("out") == []
    assert 40_000 - 2 * 128 < stats.tokens_out <= 40_000
    assert stats.by_source["a"].share == pytest.approx(0.75, abs=0.01)
    assert len(set(held_by())) == stats.records_packed


def test_a_weighted_source_that_is_too_small_to_share_keeps_the_job_whole():
    write("tiny.jsonl", texts("t", 8))
    pack(source=Recipe([RecipeSource("a", "in", weight=99), RecipeSource("t", "tiny.jsonl", weight=1)]))
    assert shards_in() == 1


def test_a_folder_is_packed_again_in_shards(everything, monkeypatch):
    pack()
    count_megabytes_of(10, monkeypatch)
    pack("again", "out", pack_size=256, format="parquet")
    assert shards_in("again") > 1 and held_by("again") == everything


def spoil(name, line):
    lines = Path(name).read_bytes().splitlines(keepends=True)
    Path(name).write_bytes(b"".join([*lines[: line - 1], b"{bad\n", *lines[line - 1 :]]))


def rejected(name="bad.jsonl"):
    return sorted((each["file"], each["line"]) for each in map(json.loads, Path(name).read_text().splitlines()))


def test_there_is_one_list_of_rejects_however_often_the_job_is_stopped():
    for file in range(5):
        spoil(f"in/{file}.jsonl", 7)
    options = {"on_error": "skip", "rejects": "bad.jsonl"}
    stopped(100, **options), stopped(400, **options)
    for _ in range(2):
        assert command("--on-error=skip", "--rejects=bad.jsonl", "--workers=2").returncode == 0
        assert rejected() == [(f"in/{file}.jsonl", 7) for file in range(5)]
        assert sorted(os.listdir()) == ["bad.jsonl", "in", "out"]
    write("in/5.jsonl", ["new"])
    spoil("in/5.jsonl", 2)
    pack(append=True, **options)
    assert rejected()[4:] == [("in/4.jsonl", 7), ("in/5.jsonl", 2)]


@pytest.mark.parametrize("step", range(3))
def test_no_reject_is_lost_or_doubled_if_joining_them_is_cut_short(step, monkeypatch):
    for file in range(5):
        spoil(f"in/{file}.jsonl", 7)
    unlink, removed = Path.unlink, []

    def failing(path, **options):
        if path.name.startswith("bad-") and len(removed) == step:
            raise OSError(5, "Input/output error")
        removed.extend([path] * path.name.startswith("bad-"))
        unlink(path, **options)

    with monkeypatch.context() as patch, pytest.raises(stream.DataError, match="Input/output error"):
        patch.setattr(Path, "unlink", failing)
        pack(on_error="skip", rejects="bad.jsonl")
    pack(on_error="skip", rejects="bad.jsonl")
    assert rejected() == [(f"in/{file}.jsonl", 7) for file in range(5)]


def test_a_bad_record_is_one_line_and_a_repair_that_changes_the_order_of_sizes_goes_on(everything):
    whole = Path("in/3.jsonl").read_bytes()
    Path("in/3.jsonl").write_bytes(whole + b"{bad\n")
    done = command("-q", "--workers=1")
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "in/3.jsonl: line 131" in done.stderr
    assert shards_in() < 4
    Path("in/3.jsonl").write_bytes(whole + jsonl({"text": text} for text in texts("more", 30)))
    stopped(350)
    pack()
    assert held_by() == sorted(everything + texts("more", 30)) and faults_in("out") == []


@pytest.mark.parametrize(("options", "shards"), [({}, 4), ({"shard": (0, 1)}, 1), ({"strategy": "sequential"}, 1)])
def test_a_job_that_packed_nothing_can_begin_again_in_any_way(everything, options, shards):
    assert command("--text-field=body", "--rejects=bad.jsonl", "--workers=2").returncode == 1
    pack(rejects="bad.jsonl", **options)
    assert (shards_in(), held_by()) == (shards, everything)
    assert sorted(os.listdir()) == ["bad.jsonl", "in", "out"]


def test_a_job_that_failed_before_its_first_part_or_dropped_everything_starts_afresh(everything):
    spoil("in/4.jsonl", 1)
    with pytest.raises(stream.DataError, match="line 1"):
        pack("early", part_bins=1000)
    stopped(1, "early", exclude="4.jsonl", part_bins=1000)
    Path("in/4.jsonl").unlink()
    with pytest.raises(stream.DataError, match=r"read 460 records and packed none .* the first, at in/"):
        pack("dropped", pack_size=4, overlong="drop")
    assert "packed none" in faults_in("dropped")[0]
    with pytest.raises(stream.DataError, match="packed none"):
        pack("one", pack_size=4, overlong="drop", shard=(0, 1))
    for folder in ("dropped", "one"):
        pack(folder)
        assert (shards_in(folder), held_by(folder)) == (4, everything[:460])


def test_a_source_that_packs_nothing_fails_the_job_and_its_folder():
    for file in range(4):
        write(f"nulls/{file}.jsonl", [5] * 50)
    recipe = Recipe([RecipeSource("a", "in"), RecipeSource("b", "nulls", shape="text")])
    for _ in range(2):
        with pytest.raises(stream.DataError, match="source 'b': read 200 records and packed none"):
            pack(source=recipe, on_error="skip")
    assert shards_in() > 1
    with pytest.raises(stream.DataError, match="source 'b'"):
        stream.BinDataset("out")


def test_what_is_odd_in_one_shard_alone_is_no_fault_and_no_warning(caplog):
    for file in range(4):
        Path(f"in/{file}.jsonl").write_bytes(jsonl({"text": text, "site": file} for text in texts(f"f{file}", 100)))
    Path("in/4.jsonl").write_bytes(jsonl({"body": text} for text in texts("f4", 140)))
    stats = pack(on_error="skip", keep="site", validation=0.5, validation_by="site")
    assert shards_in() == 4 and stats.records_dropped == {"missing-field": 140}
    assert stats.records_held_out in (100, 200, 300) and not caplog.text
    pack("unkept", exclude="4.jsonl", keep="url")
    assert shards_in("unkept") > 1 and caplog.text.count("no record has that field") == 1


def test_no_file_is_cut_so_that_each_can_be_repaired(everything):
    large = write("in/large.jsonl", texts("large", 500))
    spoil("in/large.jsonl", 480)
    with pytest.raises(stream.DataError, match="line 480"):
        pack()
    write("in/large.jsonl", large)
    pack()
    assert (shards_in(), held_by()) == (2, sorted(everything + large))


@pytest.mark.parametrize("is_pipe", [True, False])
def test_the_list_of_rejects_may_be_stdout(is_pipe):
    spoil("in/1.jsonl", 7), spoil("in/2.jsonl", 7)
    with open("bad.jsonl", "wb") as file:
        flags = arguments("--on-error=skip", "--rejects=/dev/stdout", "--workers=2", "-q")
        done = subprocess.run(flags, stdout=subprocess.PIPE if is_pipe else file, timeout=120, check=True)
        file.write(done.stdout or b"")
    assert rejected() == [("in/1.jsonl", 7), ("in/2.jsonl", 7)]


def test_a_warning_comes_once():
    done = command("-q", "--workers=2", "--pad-id=5", "--validation=0.000001")
    assert done.returncode == 0 and len(lines := done.stderr.splitlines()) == 2, done.stderr
    assert "--pad-id has no effect" in lines[0] and "no record was held out" in lines[1]


def test_a_process_loads_the_tokenizer_once(monkeypatch):
    from stream.tokenizer.tokenizer import Tokenizer

    loads, load = [], Tokenizer.__init__
    monkeypatch.setattr(Tokenizer, "__init__", lambda *given, **more: loads.append(load(*given, **more)))
    pack()
    assert (shards_in(), len(loads), own_threads()) == (4, 1, [])


def test_a_damaged_part_is_made_again_and_no_other_is_written():
    pack()
    before, stamps = files_in("out"), {path: path.stat().st_mtime_ns for path in Path("out").glob("part-*")}
    damaged = Path("out/part-00002-of-00004-00001.jsonl.zst")
    damaged.write_bytes(damaged.read_bytes()[::-1])
    done = command("--workers=2")
    assert done.returncode == 0 and f"{damaged} was missing or damaged" in done.stderr
    assert "records  600 read" in done.stderr and files_in("out") == before
    assert [path for path, stamp in stamps.items() if path.stat().st_mtime_ns != stamp] == [damaged]


def test_verify_shows_how_far_each_shard_is():
    stopped(200)
    manifest = json.loads(Path("out/manifest-00001-of-00004.json").read_text())
    done = run("verify", "out")
    lines = done.stderr.decode().splitlines()
    assert done.returncode == 1 and "of 4 shards, these have not begun or are missing: 2, 3" in lines[0]
    counts = f"of 1 inputs read, {manifest['stats']['records_read']} records and {len(manifest['parts'])} part"
    assert len(lines) == 2 and "shard 1/4 is unfinished" in lines[1] and counts in lines[1]
    resumed = subprocess.run(arguments(), capture_output=True, text=True)
    assert resumed.returncode == 0 and "resuming with 1 of 4 shards finished" in resumed.stderr


def test_an_append_adds_one_part_after_all_bins_and_knows_every_shards_inputs(everything):
    pack()
    before, parts = rows(stream.BinReader("out")), len(files_in("out", "part-*"))
    assert pack(append=True).records_read == 600 and len(files_in("out", "part-*")) == parts
    new = write("in/5.jsonl", texts("new", 5))
    Path("in/0.jsonl").rename("in/renamed.jsonl")
    assert pack(append=True).records_packed == 605
    assert len(files_in("out", "part-*")) == parts + 1
    assert pack(source=({"text": text} for text in ["piped"]), append=True).records_packed == 606
    assert rows(stream.BinReader("out"))[: len(before)] == before
    assert held_by() == sorted([*everything, *new, "piped"]) and faults_in("out") == []
    with pytest.raises(stream.ResumeError, match="appended to as one stream"):
        pack(append=True, shard=(0, 4))


def test_an_append_that_is_stopped_goes_on_and_a_damaged_part_of_any_shard_is_noticed(everything):
    pack()
    new = write("in/5.jsonl", texts("new", 300)) + write("in/6.jsonl", texts("newer", 300))
    stopped(601, append=True)
    assert any("unfinished" in fault for fault in faults_in("out"))
    pack(append=True)
    assert held_by() == sorted(everything + new) and faults_in("out") == []
    Path("out/part-00000-of-00004-00000.jsonl.zst").unlink()
    for append in (False, True):
        with pytest.raises(stream.ResumeError, match=r"00000-of-00004-00000.jsonl.zst: this part is missing"):
            pack(append=append)


@pytest.mark.parametrize("follow", [False, True])
def test_a_job_that_was_cut_short_is_finished_before_new_files_are_added(everything, follow):
    stopped(200)
    new = write("in/00.jsonl", texts("new", 200))
    if follow:
        stopped(800, follow=True)
    pack(append=not follow)
    assert held_by() == sorted(everything + new) and faults_in("out") == []


def test_an_append_does_not_bury_that_shards_had_different_inputs():
    pack(shard=(0, 2))
    write("in/big.jsonl", texts("big", 2000))
    pack("other", shard=(1, 2))
    shutil.copytree("other", "out", dirs_exist_ok=True)
    with pytest.raises(stream.DataError, match="nothing can be added, since shard 1/2 does not match"):
        pack(append=True)


def test_a_finished_folder_can_be_followed(everything):
    pack()
    with pytest.raises(stream.ResumeError, match="only with append"):
        pack(follow=True)
    new = write("in/5.jsonl", texts("new", 5))
    with Path("in/1.jsonl").open("ab") as grown:
        grown.write(jsonl([{"text": "grown"}]))
    with pytest.raises(Stopped):
        FolderRun("in", "out", lambda stats: stats.records_read >= 606, follow=True, append=True, **OPTIONS).result()
    pack()
    assert held_by() == sorted([*everything, *new, "grown"]) and faults_in("out") == []


@contextmanager
def under_way():
    """A job that cannot end: its rejects go to a pipe that is full. Gives it and its processes, and what frees them."""
    for file in range(5):
        with Path(f"in/{file}.jsonl").open("ab") as more:
            more.write(b"{bad\n" * 3000 + jsonl([{"text": f"last {file}"}]))
    os.mkfifo("bad")
    flags = ["--on-error=skip", "--rejects=bad", "--workers=2", "-q"]
    with subprocess.Popen(arguments(*flags), stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            with open(os.open("bad", os.O_RDWR), "rb", 0) as pipe:
                pipe.read(1)
                wait_until(lambda: len(psutil.Process(process.pid).children()) == 2)
                yield process, psutil.Process(process.pid).children(), pipe
        finally:
            process.kill()


def drained(process, pipe):
    os.set_blocking(pipe.fileno(), False)
    wait_until(lambda: (pipe.read(1 << 20), process.poll())[1] is not None)
    return process.returncode, process.stderr.read()


@pytest.mark.parametrize("event", ["Ctrl-C", "a process is killed", "the command is killed"])
def test_no_process_outlives_the_job_and_it_resumes_to_the_same_rows(event):
    with under_way() as (process, children, pipe):
        if event == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
            assert drained(process, pipe) == (128 + signal.SIGINT, "")
        elif event == "a process is killed":
            children[0].kill()
            status, said = drained(process, pipe)
            assert status == 1 and "was killed or crashed" in said and said.count("\n") == 1
        else:
            process.kill()
        wait_until(lambda: not any(map(is_alive, children)))
    assert shards_in() < 4
    os.remove("bad")
    os.symlink(os.devnull, "bad")
    for folder in ("out", "whole"):
        pack(folder, on_error="skip", rejects="bad")
    assert files_in("out", "part-*") == files_in("whole", "part-*") and faults_in("out") == []
