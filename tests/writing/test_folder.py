"""Output folders: whatever stops a run, running it again gives the same bytes."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from folder_kit import FORMATS, OPTIONS, edit, flags, interrupted, pack
from inside_kit import Stopped, faults_in
from support import files_in, jsonl, needs, of_lengths, rows, run, sequences, started, wait_until

import stream
from stream.stored import parts
from stream.writing import commit

pytestmark = pytest.mark.usefixtures("folder_inputs")


def contents(folder):
    return files_in(folder) | {"rejects": Path("rejects.jsonl").read_bytes()}


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def part_stamps():
    return {path: stamp for path, stamp in stamps("out").items() if path.match("out/part-*")}


@pytest.mark.parametrize("format", FORMATS)
def test_stopping_after_every_batch_changes_no_byte(format, monkeypatch):
    monkeypatch.setattr(parts, "_STEP_BYTES", 50)
    options = {"format": format} | ({"overlong": "split"} if format == "megatron" else {"align": 2, "sources": True})
    stats = pack("whole", **options)
    expected, stops = contents("whole"), 0
    while True:
        try:
            assert pack(stop_after=1, **options) == stats
            break
        except Stopped:
            stops += 1
    assert stops > 2 and contents("out") == expected
    assert not faults_in("out")
    assert sequences(stream.BinReader("out")) == sequences(stream.pack("in", **OPTIONS | options))
    assert {part["bins"] for part in json.loads(expected["manifest.json"])["parts"][:-1]} == {7}


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("format", "fault", "few_entries"),
    [
        ("megatron", Killed(), 100),
        ("jsonl", OSError(errno.ENOSPC, "No space"), 100),
        ("nemo", Killed(), 0),
        ("llama-factory", Killed(), 100),
    ],
)
def test_a_fault_at_every_step_of_every_commit(format, fault, few_entries, monkeypatch):
    monkeypatch.setattr(commit, "_FEW_ENTRIES", few_entries)
    options = {"format": format, "overlong": "split"}
    pack("whole", **options)
    expected = contents("whole")
    for step in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        calls = itertools.count()

        def failing(real, calls=calls, step=step):
            def call(*arguments, **options):
                if next(calls) >= step:
                    raise fault
                return real(*arguments, **options)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(os, name, failing(getattr(os, name)))
            patch.setattr(os, "fsync", failing(lambda descriptor: None))
            try:
                interrupted(**options)
                pack(**options)
                break
            except (Killed, stream.DataError):
                pass
        visible = part_stamps()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda descriptor: None)
            pack(**options)
        assert contents("out") == expected, step
        assert visible.items() <= part_stamps().items()
    assert step > 30


def test_committed_input_is_not_parsed_again():
    seen = []

    def noting(text):
        return seen.append(text) or text

    interrupted(18, normalize=noting)
    done = json.loads(Path("out/manifest.json").read_text())["stats"]["records_packed"]
    seen.clear()
    assert pack(normalize=noting).records_packed == done + len(seen)
    assert done and seen


def test_rerunning_a_finished_job_changes_nothing_even_after_a_touch():
    stats, before, rejects = pack(), stamps("out"), Path("rejects.jsonl").read_bytes()
    os.utime("in/a.jsonl", (1, 1))
    assert (pack(), stamps("out"), Path("rejects.jsonl").read_bytes()) == (stats, before, rejects)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"pack_size": 32}, "pack_size was 16 and is now 32"),
        (None, {"normalize": "nfc", "seed": 3}, "normalize .*seed"),
        (None, {"tokenizer": "openai-community/gpt2"}, "tokenizer changed"),
        (None, {"shard": "0/2"}, "has 1 shard, and this run would have 2"),
        (lambda: edit("in/a.jsonl", b"0x", b"0y"), {}, "a.jsonl no longer holds"),
        (lambda: edit("in/c.json", b"x", b"xx"), {}, "c.json had"),
        (lambda: os.remove("in/c.json"), {}, "c.json is no longer"),
        (lambda: Path("in/d.jsonl").touch(), {}, "d.jsonl is new"),
    ],
)
def test_a_change_is_refused_by_name(finished, change, options, message):
    pack() if finished else interrupted(20)
    change and change()
    before = part_stamps()
    with pytest.raises(stream.ResumeError, match=message):
        pack(**options)
    assert part_stamps() == before


def test_another_engine_is_refused():
    needs("fastokens")
    interrupted()
    with pytest.raises(stream.ResumeError, match="engine changed"):
        pack(engine="tokenizers")


def test_a_replayed_stream_resumes_and_another_is_refused():
    records = of_lengths(*[5, 9, 16] * 9)
    interrupted(source=records)
    with pytest.raises(stream.ResumeError, match="no longer holds"):
        pack(source=records[1:])
    assert pack(source=records).records_read == 27
    with pytest.raises(stream.ResumeError, match="no longer holds"):
        pack(source=records * 2)


def test_the_file_that_failed_may_be_repaired():
    pack("whole")
    expected, whole = rows(stream.BinReader("whole")), Path("in/b.jsonl.zst").read_bytes()
    Path("in/b.jsonl.zst").write_bytes(whole[:-5])
    with pytest.raises(stream.DataError, match="truncated"):
        pack()
    Path("in/b.jsonl.zst").write_bytes(whole)
    pack()
    assert rows(stream.BinReader("out")) == expected


def test_a_run_that_failed_on_a_record_may_go_on_skipping():
    stats = pack("whole", part_bins=1)
    with pytest.raises(stream.DataError, match="line 5"):
        pack(on_error="fail", part_bins=1)
    assert pack(part_bins=1) == stats
    assert rows(stream.BinReader("out")) == rows(stream.BinReader("whole"))


def test_a_folder_of_other_files_is_refused_and_left_alone():
    for name in ("thesis.txt", "part-00000.jsonl.zst", "manifest.json"):
        os.mkdir(name + ".d")
        Path(name + ".d", name).write_text("{}")
        with pytest.raises(stream.ResumeError, match=name):
            pack(name + ".d")
        assert os.listdir(name + ".d") == [name]


def test_an_output_folder_inside_the_input_is_not_read():
    interrupted(out="in/out")
    assert pack("in/out").records_read == 24


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signalled_command_resumes_from_a_replayed_pipe(number):
    data = jsonl([{"text": "x" * (line % 20)} for line in range(60)])
    assert run("pack", "--out-dir=whole", *flags(), input=data).returncode == 0
    expected = contents("whole")
    with started("pack", "--out-dir=out", *flags()) as process:
        process.stdin.write(data[: len(data) // 2])
        wait_until(Path("out/part-00000.jsonl.zst").exists)
        second = run("pack", "--out-dir=out", *flags(), input=data)
        assert (second.returncode, b"another process is writing" in second.stderr) == (1, True)
        process.send_signal(number)
        assert process.wait() == (-number if number == signal.SIGKILL else 128 + number)
    assert b"unfinished" in run("verify", "out").stderr
    assert run("pack", "--out-dir=out", *flags(), input=data).returncode == 0
    assert contents("out") == expected


def test_a_real_write_failure_leaves_a_folder_that_resumes():
    Path("in/d.jsonl").write_bytes(jsonl([{"text": "x" * 15}]) * 1500)
    command = ["pack", "in", *flags(part_bins=10_000, format="megatron", overlong="split"), "--quiet"]
    command.remove("--template-date=2026-01-01")  # It would get a warning.
    run(*command, "--out-dir=whole")
    expected = contents("whole")
    done = run(*command, "--out-dir=out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)))
    assert (done.returncode, b"cannot write" in done.stderr, done.stderr.count(b"\n")) == (1, True, 1)
    assert run(*command, "--out-dir=out").returncode == 0
    assert contents("out") == expected


def test_a_repair_may_not_touch_what_was_packed():
    records = of_lengths(*[16] * 6)
    Path("ids").write_bytes(jsonl([*records[:2], {"input_ids": 1}, *records[2:]]))
    options = {"source": "ids", "on_error": "fail", "shuffle": 0, "part_bins": 1}
    with pytest.raises(stream.DataError, match="line 3"):
        pack(**options)
    Path("ids").write_bytes(jsonl(records[1:]))
    with pytest.raises(stream.ResumeError, match="no longer holds"):
        pack(**options)
    Path("ids").write_bytes(jsonl(records))
    assert pack(**options).records_packed == 6


def test_a_shard_with_other_settings_or_input_is_refused():
    pack(shard="0/2")
    with pytest.raises(stream.ResumeError, match=r"does not match the others.*pack_size"):
        pack(shard="1/2", pack_size=8)
    with pytest.raises(stream.ResumeError, match="other shards"):
        pack(shard="1/2", source="in/*.json*[lt]")
