"""When a run says what to do next. tests/trainers gives what it says to the trainers."""

import ast
import shlex
from pathlib import Path

import pytest
import yaml
from support import jsonl, of_lengths, run, sequences

import stream


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_bytes(jsonl(of_lengths(*[5] * 20)))


def next_steps(*flags):
    done = run("pack", "a.jsonl", "--pack-size=8", *flags)
    assert done.returncode == 0, done.stderr
    return done.stderr.decode().partition("\n\n# Next")[2]


@pytest.mark.parametrize("flags", [[], ["-o", "/dev/null"], ["-o", "/dev/stdout"], ["-q", "--out-dir=out"]])
def test_nothing_is_said_of_a_pipe_or_when_quiet(flags):
    assert not next_steps(*flags)


def test_a_finished_folder_says_it_again():
    assert next_steps("--out-dir=out/") == next_steps("--out-dir=out") != ""


@pytest.mark.parametrize("name", ['a "b" #c\\', "no\xa0break 'é'", "line\nend\x7f\u2028", "😀\U000e0001"])
def test_a_path_is_the_same_in_python_and_in_yaml(name):
    lines = next_steps(f"--out-dir={name}", "--format=llama-factory").partition("\n")[2]
    assert yaml.safe_load(lines)["tokenized_path"] == name
    assert ast.literal_eval(lines.partition("tokenized_path: ")[2].partition("\n")[0]) == name


def test_a_split_that_holds_nothing_is_not_named():
    assert "validation" not in next_steps("--out-dir=none", "--validation=0.000001")
    assert "validation" in next_steps("--out-dir=some", "--validation=0.5")


def test_one_shard_waits_for_the_others():
    assert "once all 3 shards have finished" in next_steps("--out-dir=out", "--shard=1/3")


def test_several_parts_for_nemo_get_the_command_that_joins_them():
    command = shlex.split(next_steps("--out-dir=out", "--format=nemo", "--part-bins=5").splitlines()[1])
    assert command[:2] == ["#", "streampack"] and "joined/part-00000.npy" in run(*command[2:]).stderr.decode()
    assert len(sequences(stream.BinReader("joined/part-00000.npy"))) == 20
