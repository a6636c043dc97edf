"""The output formats, byte by byte and back again. tests/trainers gives them to the trainers' own readers."""

import asyncio
import json
import os
import random
import struct
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow.parquet
import pytest

import stream
from stream import Bin, Bins, RowLayout, Settings, stages

TRL = ["a.jsonl", "a.jsonl.zst", "a.jsonl.gz", "a.jsonl.bz2", "a.jsonl.xz", "a.parquet"]
SHIFTED = ["a.npy", "a.idx.parquet"]
ALL = [*TRL, *SHIFTED, "a.bin"]
MASKED = [
    {"input_ids": [10, 11, 12, 13], "loss_mask": [0, 0, 1, 1]},
    {"input_ids": [20, 21, 22], "loss_mask": [1, 0, 1]},
]


def write(records, path, pack_size=32, **options):
    stream.pack_to_file_sync(records, path, pack_size=pack_size, **{"strategy": "sequential"} | options)
    return path


def rows_of(path):
    """Read with no code of ours."""
    if path.suffix == ".npy":
        return np.load(path, allow_pickle=True).tolist()
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def random_records(count, masked):
    draw, records = random.Random(0), []
    for _ in range(count):
        ids = [draw.randrange(2 ** draw.choice([4, 16, 31])) for _ in range(draw.randint(2, 16))]
        mask = [*draw.choices([0, 1], k=len(ids) - 1), 1]
        records.append({"input_ids": ids, "loss_mask": mask} if masked else {"input_ids": ids})
    return records


@pytest.mark.parametrize(
    ("name", "masked", "options"),
    [(name, False, {}) for name in ALL]
    + [
        (name, masked, options)
        for name in ("a.jsonl", "a.parquet", *SHIFTED)
        for masked, options in [(True, {"sources": True}), (False, {"align": 4}), (True, {"align": 4, "pad": True})]
    ],
)
def test_records_come_back(tmp_path, name, masked, options):
    records, read, lines = random_records(200, masked), [], []
    for each in stream.BinReader(write(records, tmp_path / name, pad_id=9, **options)):
        slots = each.seq_lengths - (name in SHIFTED)
        assert not (slots % options.get("align", 1)).any()
        assert slots.sum() == 32 if options.get("pad") else slots.sum() <= 32
        for (start, end), real in zip(pairwise(each.cu_seqlens), each.real_lengths, strict=True):
            ids, labels = each.input_ids[start:end].tolist(), each.labels[start:end].tolist()
            assert (ids[real:], labels[real:]) == ([9] * (len(ids) - real), [-100] * (len(ids) - real))
            read.append((ids[:real], labels[1:real]))
        lines += [source.line for source in each.sources or ()]
    labels = [np.where(each.get("loss_mask", 1), each["input_ids"], -100).tolist() for each in records]
    assert read == [(each["input_ids"], own[1:]) for each, own in zip(records, labels, strict=True)]
    assert lines == (list(range(1, 201)) if options.get("sources") else [])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_trl_rows_are_unshifted_and_take_n_slots(tmp_path, name):
    ids, labels = [10, 11, 12, 13, 20, 21, 22], [-100, -100, 12, 13, -100, -100, 22]
    assert rows_of(write(MASKED, tmp_path / name, 7)) == [{"input_ids": ids, "seq_lengths": [4, 3], "labels": labels}]
    assert len(rows_of(write(MASKED, tmp_path / name, 6))) == 2
    assert rows_of(write([{"input_ids": ids}], tmp_path / name)) == [{"input_ids": ids, "seq_lengths": [7]}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"pad": True}, [-100, 2, 3, -100, 5, -100]),
        ({"align": 2}, [-100, 2, 3, -100, -100, 5]),
        ({"labels": True}, [-100, 2, 3, -100, 5]),
    ],
)
def test_no_stored_label_reaches_across_a_boundary(tmp_path, name, options, labels):
    path = write([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}], tmp_path / name, 6, **options)
    assert [row["labels"] for row in rows_of(path)] == [labels]
    assert [each.to_dict()["labels"] for each in stream.BinReader(path)] == [labels]


@pytest.mark.parametrize(
    ("name", "damaged"), [("a.npy", "a.npy"), *(("a.bin", f"a.{x}") for x in ("bin", "idx", "sums"))]
)
def test_a_flipped_bit_in_any_byte_is_noticed(tmp_path, name, damaged):
    path = write([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}, {"input_ids": [6, 7]}], tmp_path / name, 4)
    whole = (tmp_path / damaged).read_bytes()
    for place, byte in enumerate(whole):
        (tmp_path / damaged).write_bytes(whole[:place] + bytes([byte ^ 1 << place % 8]) + whole[place + 1 :])
        with pytest.raises(stream.DataError):
            list(iter(stream.BinReader(path)))


@pytest.mark.parametrize("name", SHIFTED)
def test_nemo_rows_are_shifted_and_take_one_slot_less(tmp_path, name):
    assert rows_of(write(MASKED, tmp_path / name, 5)) == [
        {"input_ids": [10, 11, 12, 13, 20, 21, 22], "loss_mask": [0, 1, 1, 0, 0, 1, 0], "seq_start_id": [0, 4]}
    ]
    assert len(rows_of(write(MASKED, tmp_path / name, 4))) == 2
    assert rows_of(write(MASKED, tmp_path / name, 8, align=4, pad_id=9)) == [
        {
            "input_ids": [10, 11, 12, 13, 9, 20, 21, 22, 9, 9],
            "loss_mask": [0, 1, 1, 0, 0, 0, 1, 0, 0, 0],
            "seq_start_id": [0, 5],
            "real_lengths": [4, 3],
        }
    ]


def test_a_late_mask_is_kept_or_refused(tmp_path):
    records = [{"input_ids": [1, 2, 3, 4]}, MASKED[0]]
    for name in ("a.jsonl", "a.parquet", "a.bin"):
        with pytest.raises(stream.DataError, match="a later one has"):
            write(records, tmp_path / name, 4)
        assert not (tmp_path / name).exists()
    for name, asked in {"a.jsonl": True, "a.parquet": True, **dict.fromkeys(SHIFTED, False)}.items():
        labels = [each.labels.tolist() for each in stream.BinReader(write(records, tmp_path / name, 4, labels=asked))]
        assert labels == [[-100, 2, 3, 4], [-100, -100, 12, 13]]


def test_nemo_metadata_keeps_one_entry_for_each_split(tmp_path):
    write(MASKED[:1], tmp_path / "training.npy", 6)
    write(MASKED[:1], tmp_path / "validation.npy", 6)
    write([*MASKED, MASKED[1]], tmp_path / "training.npy", 6)
    validation, training = json.loads((tmp_path / "6_metadata.jsonl").read_text())
    assert (validation["file"], validation["packing_efficiency"]) == ("validation.npy", 50)
    assert training == {
        "dataset_max_seqlen": 3,
        "max_samples_per_bin": 2,
        "min_packed_seqlen": 2,
        "pack_size": 6,
        "packing_factor": 1.5,
        "packing_efficiency": 58.33,
        "file": "training.npy",
    }


def test_the_megatron_index(tmp_path):
    write([{"input_ids": ids} for ids in ([1, 2, 3], [70_000], [5, 6])], tmp_path / "a.bin", 4)
    assert (tmp_path / "a.bin").read_bytes() == struct.pack("<6i", 1, 2, 3, 70_000, 5, 6)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 3, 3)
    lengths, pointers, documents = (
        struct.pack("<3i", 3, 1, 2),
        struct.pack("<3q", 0, 12, 16),
        struct.pack("<3q", 0, 2, 3),
    )
    assert (tmp_path / "a.idx").read_bytes() == header + lengths + pointers + documents


def write_groups(path, layout, groups):
    """Gives the bytes of the output's files."""
    format = {"a.npy": "nemo", "a.idx.parquet": "bridge"}.get(path.name)

    async def runs():
        for group in groups:
            yield replace(Bins.join(group), layout=layout)

    async def write_all():
        async for _ in stages.write(runs(), path, Settings(pack_size=layout.pack_size, format=format)):
            pass

    asyncio.run(write_all())
    return [file.read_bytes() for file in sorted(path.parent.glob(f"{path.stem}.*"))]


def bin_of_ids(*ids):
    lengths = np.array([len(ids)], np.int32)
    return Bin(np.array(ids, np.int32), lengths, lengths, None, None)


@pytest.mark.parametrize(("vocab_size", "code", "kind"), [(65_499, 8, "H"), (65_500, 4, "i"), (None, 4, "i")])
def test_megatron_takes_two_bytes_for_a_small_vocabulary(tmp_path, vocab_size, code, kind):
    tokens, index, _ = write_groups(tmp_path / "a.bin", RowLayout(4, vocab_size=vocab_size), [[bin_of_ids(0, 65_498)]])
    assert (tokens, index[17]) == (struct.pack(f"<2{kind}", 0, 65_498), code)
    assert [each.input_ids.tolist() for each in stream.BinReader(tmp_path / "a")] == [[0, 65_498]]


def test_megatron_never_wraps_an_id(tmp_path):
    with pytest.raises(stream.DataError, match="65536"):
        write_groups(tmp_path / "a.bin", RowLayout(4, vocab_size=257), [[bin_of_ids(1, 65_536)]])


@pytest.mark.parametrize("options", [{}, {"pad": True}, {"align": 2}, {"sources": True}])
def test_megatron_refuses_what_it_cannot_hold(tmp_path, options):
    with pytest.raises(stream.SettingsError, match="megatron format"):
        write(random_records(3, masked=not options), tmp_path / "a.bin", **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ALL)
def test_an_output_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch, name):
    synced = {}

    def sync(descriptor):
        assert not (tmp_path / name).exists()
        synced[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    monkeypatch.setattr(os, "fsync", sync)
    write(random_records(3, masked=False), tmp_path / name)
    assert synced == {each.stat().st_ino: each.stat().st_size for each in tmp_path.iterdir()}


@pytest.mark.parametrize("name", [name for name in ALL if name != "a.jsonl"])
@pytest.mark.parametrize("reader", [stream.BinReader, stream.BinDataset])
def test_an_output_that_has_lost_all_its_bytes_is_refused(tmp_path, name, reader):
    write(random_records(3, masked=False), path := tmp_path / name).write_bytes(b"")
    with pytest.raises(stream.DataError, match=name):
        list(reader(path))


@pytest.mark.parametrize("name", ALL)
def test_an_empty_output_is_a_valid_one(tmp_path, name):
    reader = stream.BinReader(write([], tmp_path / name))
    assert (len(reader), list(reader)) == (0, [])


@pytest.mark.parametrize("name", ALL)
def test_bytes_do_not_depend_on_how_bins_are_grouped(tmp_path, name):
    """There are enough bins for several row groups, pickle frames and compression blocks."""
    layout = RowLayout(32, masked=name != "a.bin", shift=int(name in SHIFTED))
    bins = list(stream.pack(random_records(4000, layout.masked), pack_size=32))
    assert len(bins) > 1000
    cuts = [0, 1, 2, *sorted(random.Random(0).sample(range(3, len(bins)), 40)), len(bins)]
    groups = [bins[start:end] for start, end in pairwise(cuts)]
    assert write_groups(tmp_path / name, layout, groups) == write_groups(tmp_path / name, layout, [bins])
