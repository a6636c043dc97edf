"""Inputs that are still growing."""

import json
import os
from pathlib import Path

import pytest
import zstandard
from folder_kit import flags, pack
from support import run, sequences, started, wait_until

import stream

pytestmark = pytest.mark.usefixtures("folder_inputs")


def test_following_waits_for_halves_and_survives_a_restart():
    command = ["pack", "feed", "--tokenizer=bytes", "--pack-size=64", "--out-dir=out"]

    def packed():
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
        wait_until(lambda: packed() == ["a"])
        append("z.jsonl", b'b"}')
        append("b.zst", frame[-3:])
        wait_until(lambda: packed() == ["a", "b", "c"])
        process.kill()
        process.wait()
    append("z.jsonl", b'\r\n{"text": "d"}\n')
    with started(*command, "--follow", "--max-wait=0.05") as process:
        append("a.jsonl", b'{"text": "e"}\n')
        wait_until(lambda: packed() == list("abcde"))
        process.terminate()
        assert process.wait() == 143
    assert run(*command).returncode == run("verify", "out").returncode == 0
    assert packed() == list("abcde")


def test_a_followed_run_has_a_summary_and_resumes_under_other_names():
    with started("pack", "in", "--out-dir=out", "--follow", "--stats=stats.json", *flags()) as process:
        wait_until(Path("out/part-00000.jsonl.zst").exists)
        process.terminate()
        assert (process.wait(), b"still in open bins" in process.stderr.read()) == (143, True)
    assert json.loads(Path("stats.json").read_text())["bins"] >= 7
    assert pack(source=os.path.abspath("in")).records_read == 24
