"""The command as a real process on real pipes."""

import gzip
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
import zstandard
from public_kit import THOUGHT, assistant, chat, template_of, user
from support import COMMAND, EOS, jsonl, of_lengths, rows, run, started, wait_until

import stream

PACK = ["pack", "--tokenizer", "bytes", "--pack-size", 8]
TWO = jsonl([{"text": "abc"}, {"text": "def"}])
ROW = {"input_ids": [*b"abc", EOS, *b"def", EOS], "seq_lengths": [4, 4]}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.jsonl").write_bytes(TWO)


def test_stdout_has_the_rows_and_stderr_the_summary(tmp_path):
    done = run(*PACK, "--stats", "stats.json", input=zstandard.compress(TWO))
    assert (done.returncode, json.loads(done.stdout)) == (0, ROW)
    assert b"2 read as text, 2 packed" in done.stderr and b"fill 100.00%" in done.stderr
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert [stats[key] for key in ("records_read", "records_dropped", "tokens_in", "bins", "fill")] == [2, {}, 8, 1, 1]


def test_quiet_and_sources():
    done = run(*PACK, "two.jsonl", "--quiet", "--sources")
    assert done.stderr == b""
    assert json.loads(done.stdout)["sources"] == [{"file": "two.jsonl", "line": n, "first_token": 0} for n in (1, 2)]


def test_quiet_hides_no_warning():
    done = run(*PACK, "two.jsonl", "--quiet", "--seed=1")
    [line] = done.stderr.decode().splitlines()
    assert done.returncode == 0 and line.endswith("--seed has no effect without --shuffle")


def test_the_summary_counts_what_befell_records_and_points_to_more_fill():
    records = [*[{"text": "x" * 8}] * 30, {"text": "<|endoftext|>"}, {"text": None}]
    done = run("pack", "--tokenizer", "bytes", "--pack-size", 16, "--on-error", "skip", input=jsonl(records))
    lines = {line.split()[0]: line for line in done.stderr.decode().splitlines()}
    assert list(lines) == ["records", "tokens", "ends", "bins", "time"]
    assert lines["records"].endswith("31 packed, 1 with special tokens kept as text, 1 dropped (1 null-field)")
    assert "; for more, " in lines["bins"]


def test_the_summary_has_the_trained_tokens_that_length_cost():
    records = [{"prompt": "ab", "completion": "c" * length} for length in (1, 7)]
    summary = run(*PACK, "--overlong=truncate", input=jsonl(records)).stderr.decode()
    assert "2 packed, 1 truncated\n" in summary and "2 trained tokens (20.0%) lost for their length" in summary


def test_the_summary_has_the_cost_of_splitting_by_turns(tmp_path):
    (tmp_path / "t").write_text(template_of("{% if loop.last %}" + THOUGHT + "{% endif %}{{ m.content }}"))
    talk = chat(*[user("q"), assistant("a", reasoning_content="r")] * 2)
    done = run(*PACK, "--pack-size=99", "--chat-template=t", input=jsonl([talk]))
    assert sorted(json.loads(row)["seq_lengths"] for row in done.stdout.splitlines()) == [[39], [62]]
    cost = "39 tokens added by splitting conversations (1.63 times as many)"
    assert f"split    {cost}; 1 by turns, to train each answer as it is served" in done.stderr.decode()


def test_empty_input_gives_empty_output():
    done = run(*PACK)
    assert (done.returncode, done.stdout) == (0, b"")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "A.JSONL.GZ", "new/a.parquet", "a.bin", "a.npy"])
def test_the_suffix_gives_the_format(name):
    assert run(*PACK, "two.jsonl", "-o", name).returncode == 0
    [(ids, lengths, _)] = rows(stream.BinReader(name))
    assert {"input_ids": ids, "seq_lengths": lengths} == ROW
    shown = run("inspect", name, "--tokenizer", "bytes").stdout.decode()
    assert "⟦abc<|endoftext|>⟧" in shown and "1 bins: 2 sequences, 8 tokens" in shown


@pytest.mark.parametrize("compress", [bytes, zstandard.compress, gzip.compress])
def test_a_full_bin_comes_out_while_the_pipe_stays_open(compress):
    with started(*PACK) as process:
        for _ in range(2):
            process.stdin.write(compress(TWO))
            assert json.loads(process.stdout.readline()) == ROW


def test_max_wait_emits_a_bin_that_is_not_full():
    with started(*PACK, "--max-wait", 0.1, "--shuffle", 9) as process:
        process.stdin.write(b'{"text": "a"}\n')
        assert json.loads(process.stdout.readline())["input_ids"] == [97, EOS]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_an_idle_run_quietly(number):
    with started(*PACK) as process:
        process.stdin.write(TWO + b'{"text": "a"}\n')
        process.stdout.readline()
        process.send_signal(number)
        assert (process.wait(), process.stdout.read(), process.stderr.read()) == (128 + number, b"", b"")


def test_a_signal_leaves_no_half_row(tmp_path):
    (tmp_path / "many.jsonl").write_bytes(TWO * 100_000)
    with started(*PACK, "many.jsonl") as process:
        start = process.stdout.read(10)
        process.send_signal(signal.SIGINT)
        lines = (start + process.stdout.readall()).splitlines(keepends=True)
        assert process.wait() == 130
    assert len(lines) < 100_000 and len(set(lines)) == 1


def test_a_signal_leaves_no_output_file(tmp_path):
    with started(*PACK, "-o", "out.bin") as process:
        process.stdin.write(TWO)
        wait_until(lambda: list(tmp_path.glob(".streampack-*/out.bin")))
        process.terminate()
        assert process.wait() == 143
    assert os.listdir() == ["two.jsonl"]


@pytest.mark.parametrize("more", [b"", TWO])
def test_a_closed_pipe_ends_it_silently(more):
    with started(*PACK) as process:
        process.stdin.write(TWO)
        process.stdout.readline()
        process.stdout.close()
        with suppress(BrokenPipeError):
            process.stdin.write(more)
        assert (process.wait(), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["pack"], 2, "--pack-size"),
        (["pack", "--pack-size", 8], 2, "--tokenizer is required"),
        ([*PACK, "--strategy", "best"], 2, "'best'"),
        ([*PACK, "--tokenizer", "./absent"], 2, "no such file"),
        ([*PACK, "--format", "nemo"], 2, "cannot go to stdout"),
        ([*PACK, "-o", "out.csv"], 2, "use a suffix"),
        ([*PACK, "-o", "out.bin", "--format", "nemo"], 2, "suffix of the megatron"),
        ([*PACK, "-o", "out.bin", "--pad"], 2, "holds only tokens"),
        ([*PACK, "-o", "out.jsonl", "--follow"], 2, "never be whole"),
        ([*PACK, "--stats", "absent/stats.json"], 2, "existing folder"),
        ([*PACK, "--out-dir", "out", "--stats", "out/manifest.json"], 2, "own names"),
        ([*PACK, "absent*"], 1, "absent*: no such file"),
        ([*PACK, "two.jsonl", "-o", "./two.jsonl"], 1, "would be overwritten"),
        ([*PACK, "two.jsonl", "--rejects", "two.jsonl"], 1, "would be overwritten"),
        ([*PACK, "two.jsonl", "--stats", "two.jsonl"], 1, "would be overwritten"),
        ([*PACK, "-o", "out.jsonl"], 1, "<stdin>: line 3: bad JSON"),
        ([*PACK, "-o", "out.bin"], 1, "\\x1b[31m"),
        ([*PACK, "two.jsonl", "-o", "/dev/full"], 1, "No space left"),
        (["verify", "."], 1, "no manifest.json"),
        (["inspect", "two.jsonl"], 1, "row 1: not a packed jsonl row"),
    ],
)
def test_a_failure_is_one_line_and_leaves_no_file(tmp_path, arguments, status, message):
    done = run(*arguments, input=TWO + b"\x1b[31m oops\n")
    [line] = [line for line in done.stderr.decode().splitlines() if "showing ids" not in line]
    assert (done.returncode, message in line, line.isprintable()) == (status, True, True), line
    assert os.listdir() == ["two.jsonl"] and (tmp_path / "two.jsonl").read_bytes() == TWO


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("start", "options"), [(b'{"text": "', []), (b'[{"text": "', []), (b'{"text": "', ["--on-error=skip"])]
)
def test_a_small_file_that_expands_enormously_is_refused_under_a_memory_cap(start, options):
    bomb = zstandard.compress(start) + zstandard.compress(b"a" * (32 << 20)) * 64
    done = run(*PACK, *options, input=bomb, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2))
    assert (done.returncode, b"--max-record-bytes" in done.stderr) == (1, True), done.stderr


def test_help_has_examples_and_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "pack", "--help"], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert b"Examples:" in done.stdout and "click" in imported
    assert not imported & {"numpy", "tokenizers", "fastokens", "pyarrow", "anyio", "jinja2"}


def on_terminal(stream_name, *arguments):
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (24, 100))
    shown = b""
    with started(*arguments, **{stream_name: slave}):
        os.close(slave)
        with suppress(OSError):
            while chunk := os.read(master, 4096):
                shown += chunk
    os.close(master)
    return shown


def test_a_terminal_gets_a_progress_bar():
    assert b"B/s" in on_terminal("stderr", *PACK, "two.jsonl", "-o", "out.jsonl")
    assert b"B/s" not in run(*PACK, "two.jsonl").stderr


def test_inspect_sets_trained_tokens_apart_and_data_cannot_fake_it():
    record = {"prompt": "Q⟦\x1b[2J: ", "completion": "yes"}
    run("pack", "--tokenizer", "bytes", "--pack-size", 32, "--pad", "--out-dir", "out", input=jsonl([record]))
    shown = run("inspect", "out").stdout.decode()
    assert "Q\\u27e6\\x1b[2J: ⟦yes<|endoftext|>⟧" in shown
    assert "14 tokens, 4 trained, then 18 of padding" in shown
    assert "Fill, of 32 slots" in shown and "Sequence length" in shown
    assert b"\x1b[32m\x1b[22myes<|endoftext|>" in on_terminal("stdout", "inspect", "out")


def test_inspect_reads_stdin_and_shows_ids_without_a_tokenizer():
    packed = run("pack", "--pack-size", 4, input=jsonl(of_lengths(2, 2))).stdout
    assert "⟦1 1⟧" in run("inspect", "-", input=packed).stdout.decode()
