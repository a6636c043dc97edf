"""An output that cannot be written is found before any input has come."""

import os

import pytest
from support import run, started

PACK = ["pack", "--tokenizer", "bytes", "--pack-size", 8]
LONG = "n" * 300
# Not even root can make a file in the first, or write to the second.
SEALED_FOLDER, SEALED_FILE = "/proc", "/sys/kernel/uevent_seqnum"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.idx").mkdir()
    (tmp_path / "8_metadata.jsonl").write_text("words")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--stats", f"{SEALED_FOLDER}/stats.json"], "cannot write it"),
        (["--stats", SEALED_FILE], "cannot write it"),
        (["--stats", LONG], "too long"),
        (["--rejects", f"{SEALED_FOLDER}/bad.jsonl"], "cannot write it"),
        (["-o", f"{SEALED_FOLDER}/bins.jsonl"], "cannot write it"),
        (["-o", f"{LONG}.jsonl"], "too long"),
        (["-o", "taken.bin"], "taken.idx is a folder"),
        (["-o", "bins.npy"], "not NeMo's metadata"),
        (["--out-dir", f"{SEALED_FOLDER}/out"], "cannot write to it"),
    ],
)
def test_an_unwritable_output_is_refused_while_stdin_is_still_silent(flags, cause):
    if flags[1].startswith("/") and not os.path.exists(SEALED_FILE):
        pytest.skip("needs Linux's /proc and /sys")
    with started(*PACK, *flags) as process:
        assert process.wait(60) in (1, 2)
        stderr = process.stderr.read().decode()
    assert cause in stderr and stderr.count("\n") == 1
    assert sorted(os.listdir()) == ["8_metadata.jsonl", "taken.idx"]


def test_the_check_leaves_earlier_stats_alone(tmp_path):
    (tmp_path / "stats.json").write_text("earlier")
    assert run(*PACK, "--stats", "stats.json", input=b"{bad\n").returncode == 1
    assert (tmp_path / "stats.json").read_text() == "earlier"
