"""The same command again makes a damaged part anew, or says that it cannot."""

import os
from pathlib import Path

import pytest
from folder_kit import FORMATS, flags, interrupted, pack
from support import files_in, of_lengths, run

import stream

pytestmark = pytest.mark.usefixtures("folder_inputs")


def contents(folder="out"):
    return files_in(folder) | files_in(".", "rejects.jsonl")


def flip_a_bit(name):
    content = bytearray(Path(name).read_bytes())
    content[len(content) // 2] ^= 1
    Path(name).write_bytes(content)


@pytest.mark.parametrize("format", FORMATS)
def test_parts_of_both_splits_are_made_again_and_no_other_is_touched(format):
    options = {"format": format, "overlong": "split", "validation": 0.3, "part_bins": 3}
    stats, expected = pack(**options), contents()
    others = {path: path.stat().st_mtime_ns for path in Path("out").glob("part-00000.*")}
    flip_a_bit(max(Path("out").glob("part-00001.*")))
    os.remove(max(Path("out").glob("part-*")))
    max(Path("out").rglob("validation-*")).write_bytes(b"")
    assert (pack(**options), contents()) == (stats, expected)
    assert others == {path: path.stat().st_mtime_ns for path in others}


def test_the_command_of_a_shard_says_which_part_it_made():
    pack(shard="0/2"), pack(shard="1/2")
    expected = contents()
    flip_a_bit(part := "out/part-00001-of-00002-00000.jsonl.zst")
    done = run("pack", "in", "--out-dir=out", *flags(shard="1/2"))
    assert (done.returncode, contents()) == (0, expected)
    assert f"{part} was missing or damaged, and has been made again" in done.stderr.decode()


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove])
def test_a_resumed_run_does_not_finish_around_a_damaged_part(damage):
    pack("whole")
    expected = contents("whole")
    interrupted(20)
    damage("out/part-00000.jsonl.zst")
    pack()
    assert contents() == expected


def test_a_recipe_with_a_budget_gives_the_same_part():
    mix = [
        stream.RecipeSource("a", "in/a.jsonl", weight=1, epochs=3),
        stream.RecipeSource("c", "in/c.json", weight=1, epochs=3),
    ]
    pack(source=stream.Recipe(mix), max_tokens=250)
    expected = contents()
    flip_a_bit("out/part-00001.jsonl.zst")
    pack(source=stream.Recipe(mix), max_tokens=250)
    assert contents() == expected


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove])
def test_one_that_came_from_a_stream_cannot_be_made_again(damage):
    records = of_lengths(*[16] * 9)
    pack(source=iter(records))
    damage("out/part-00001.jsonl.zst")
    with pytest.raises(stream.ResumeError, match=r"part-00001.*missing or damaged.*restore it from a copy"):
        pack(source=iter(records))


def test_a_part_with_other_bins_never_takes_its_place():
    suffix = ["a"]

    def marked(text):
        return text + suffix[0]

    pack(normalize=marked)
    flip_a_bit("out/part-00000.jsonl.zst")
    suffix[0], expected = "b", contents()
    with pytest.raises(stream.ResumeError, match="comes out differently"):
        pack(normalize=marked)
    assert contents() == expected
