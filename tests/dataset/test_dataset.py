"""Folders read back: verified, and shared between ranks."""

import hashlib
import itertools
import json
import os
from pathlib import Path

import pytest
import zstandard
from folder_kit import edit, pack
from support import jsonl, of_lengths, run

import stream

pytestmark = pytest.mark.usefixtures("folder_inputs")


def faults():
    done = run("verify", "out")
    assert done.returncode == 1
    return done.stderr.decode()


def test_verify_passes_a_sound_folder():
    pack()
    done = run("verify", "out")
    assert (done.returncode, done.stderr) == (0, b"") and done.stdout.startswith(b"out: ok: ")


def test_verify_fails_shards_that_packed_nothing_between_them():
    for shard in ("0/2", "1/2"):
        pack(source=[{"text": None}] * 4, shard=shard)
    assert "packed none" in faults()


def resealed(change):
    """Changes the first part, and its checksum to match, as a faulty writer would."""
    path, manifest = Path("out/part-00000.jsonl.zst"), json.loads(Path("out/manifest.json").read_text())
    with zstandard.open(path, "rt") as file:
        found = [json.loads(line) for line in file]
    change(found)
    path.write_bytes(zstandard.compress(jsonl(found)))
    manifest["parts"][0]["files"][0]["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    Path("out/manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: edit("out/part-00001.jsonl.zst", b"\x28", b"\x29"), "part-00001.jsonl.zst: its checksum"),
        (lambda: os.remove("out/part-00001.jsonl.zst"), "part-00001.jsonl.zst: cannot read"),
        (lambda: Path("out/part-00099.jsonl.zst").touch(), "part-00099.jsonl.zst: no manifest lists"),
        (lambda: resealed(list.pop), "part-00000.jsonl.zst: the manifest gives bins as 7, but it is 6"),
        (lambda: resealed(lambda found: found[1]["input_ids"].pop()), "part-00000.jsonl.zst: row 2: "),
        (lambda: resealed(lambda found: found[0].update(input_ids=[1] * 17, seq_lengths=[17])), "17 slots"),
        (lambda: resealed(lambda found: found[0].update(input_ids=[999], seq_lengths=[1])), "outside the vocabulary"),
        (lambda: edit("out/manifest.json", b'"tokens_in": ', b'"tokens_in": 1'), "tokens_in"),
    ],
)
def test_verify_names_what_is_wrong(damage, message):
    pack()
    damage()
    assert message in faults()


@pytest.mark.parametrize("change", [list.pop, lambda found: found.append(found[0])], ids=["fewer", "more"])
def test_a_part_with_another_number_of_bins_than_its_manifest_gives_is_refused(change):
    pack()
    resealed(change)
    for read in (stream.BinReader, lambda name: stream.pack(name, pack_size=32)):
        with pytest.raises(stream.DataError, match="the manifest gives bins as 7"):
            list(read("out"))


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("world_size", [2, 5])
def test_ranks_get_equal_disjoint_shares(seed, world_size):
    pack(source=of_lengths(*[16] * 31))

    def numbers(**options):
        readers = [
            stream.BinReader("out", rank=rank, world_size=world_size, seed=seed, **options)
            for rank in range(world_size)
        ]
        assert {(len(each), each.left_over) for each in readers} == {(31 // world_size, 1)}
        return [[int(packed.input_ids[0]) for packed in each] for each in readers]

    shares = numbers()
    assert {len(share) for share in shares} == {31 // world_size}
    assert len(set(itertools.chain(*shares))) == 30
    assert numbers() == shares
    assert (numbers(epoch=1) == shares) == (seed is None)


@pytest.mark.parametrize("change", [list.pop, lambda parts: parts.append(parts[0])], ids=["dropped", "doubled"])
def test_a_manifest_whose_parts_do_not_add_up_is_refused_by_every_reader(change):
    pack()
    manifest = json.loads(Path("out/manifest.json").read_text())
    change(manifest["parts"])
    Path("out/manifest.json").write_text(json.dumps(manifest))
    for read in (stream.BinReader, stream.BinDataset, lambda name: stream.pack(name, pack_size=32)):
        with pytest.raises(stream.DataError, match=r"wrote \d+ bins, but its manifest lists \d+"):
            list(read("out"))
    assert "but its manifest lists" in faults()


@pytest.mark.parametrize("wrong", ["1.5", '"1"', "4294967297", "1e30", "null"])
def test_an_id_that_is_no_whole_number_is_refused_and_not_rounded(wrong, file):
    row = '{"input_ids": [%s, 2], "seq_lengths": [2]}\n'
    assert next(iter(stream.BinReader(file((row % "1.0").encode(), "a.jsonl")))).input_ids.tolist() == [1, 2]
    with pytest.raises(stream.DataError, match=r"row 1: .*not a whole number"):
        list(stream.BinReader(file((row % wrong).encode(), "a.jsonl")))
