"""How the input is divided between shards."""

import os
from pathlib import Path

import pytest
from folder_kit import OPTIONS, interrupted, pack
from support import jsonl, of_lengths, run, sequences

import stream

pytestmark = pytest.mark.usefixtures("folder_inputs")


def test_shards_that_interleave_a_file_must_read_the_same_one():
    records = of_lengths(16, 16, 16, 16)
    Path("ids").write_bytes(dirty := jsonl([*records[:2], {"input_ids": 1}, *records[2:]]))
    pack(source="ids", on_error="fail", shard="1/2")
    with pytest.raises(stream.DataError, match="line 3"):
        pack(source="ids", on_error="fail", shard="0/2")
    Path("ids").write_bytes(jsonl(records))
    with pytest.raises(stream.ResumeError, match="input changed"):
        pack(source="ids", on_error="fail", shard="0/2")
    Path("ids").write_bytes(dirty)
    for shard in ("0/2", "1/2"):
        pack(source="ids", shard=shard)
    assert sorted(sequences(stream.BinReader("out"))) == [record["input_ids"] for record in records]

    pack("streams", source=records, shard="0/2")
    pack("streams", source=records[::-1], shard="1/2")
    with pytest.raises(stream.DataError, match="did not read the same records"):
        stream.BinReader("streams")


def test_a_repair_moves_no_file_between_shards():
    os.mkdir("ids")
    Path("ids/a").write_bytes(jsonl(of_lengths(*[16] * 5)))
    Path("ids/b").write_bytes(jsonl(of_lengths(*[16] * 5))[:-9])
    pack(source="ids", on_error="fail", shard="0/2")
    with pytest.raises(stream.DataError, match="bad JSON"):
        pack(source="ids", on_error="fail", shard="1/2")
    Path("ids/b").write_bytes(jsonl(of_lengths(*[16] * 6)))
    assert [pack(source="ids", on_error="fail", shard=(shard, 2)).records_packed for shard in (0, 1)] == [5, 6]
    assert run("verify", "out").returncode == 0


@pytest.mark.parametrize("shards", [2, 3, 7, 40])
def test_shards_together_hold_the_sequences_of_one_run(shards):
    expected = sorted(sequences(stream.pack("in", **OPTIONS)))
    for shard in range(shards):
        if shard == 1:
            with pytest.raises(stream.DataError, match=f"of {shards} shards, these have not begun or are missing: 1"):
                stream.BinReader("out")
            interrupted(1, shard=(shard, shards))
            with pytest.raises(stream.DataError, match=f"shard 1/{shards} is unfinished"):
                stream.BinReader("out")
        pack(shard=(shard, shards))
    assert run("verify", "out").returncode == 0
    assert sorted(sequences(stream.BinReader("out"))) == expected


def test_shards_are_balanced_by_size():
    os.mkdir("skewed")
    for number, count in enumerate([300, 40, 30, 20, 10]):
        Path(f"skewed/{number}.jsonl").write_bytes(jsonl(of_lengths(4)) * count)
    counts = [len(list(stream.pack("skewed", pack_size=4, shard=(shard, 4)))) for shard in range(4)]
    assert counts == [100] * 4
