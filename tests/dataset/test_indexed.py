"""`BinDataset`: any bin of any output, checked, without reading the others."""

import builtins
import gzip
import json
import multiprocessing
import os
import pickle
import random
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pyarrow.json
import pyarrow.parquet
import pytest
import zstandard
from support import is_open, jsonl, rows, run

import stream
from stream.dataset import indexed
from stream.formats import parquet, zstd_frames
from stream.storage import ranges
from stream.storage.compression import decompressed

OPTIONS = {"pack_size": 64, "tokenizer": "bytes"}
NAMES = ["a.jsonl.zst", "a.jsonl", "a.jsonl.gz", "a.parquet", "a.idx.parquet", "a.bin", "a.npy"]
INDEXED = ["jsonl", "parquet", "bridge", "megatron"]


def records(count=120, seed=0):
    draw = random.Random(seed)
    return [{"text": draw.randbytes(draw.randrange(1, 30)).hex(), "id": number} for number in range(count)]


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch, empty_cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(zstd_frames, "FRAME_BYTES", 700)
    monkeypatch.setattr(parquet, "_GROUP_TOKENS", 3 * 64)


def file(name, source=None, **options):
    stream.pack_to_file_sync(source or records(), name, **OPTIONS | options)
    return name


def folder(format="jsonl", name="out", source=None, **options):
    stream.pack_to_folder_sync(source or records(), name, format=format, **OPTIONS | {"part_bins": 25} | options)
    return name


def shuffled_rows(data):
    """Read in a random order, and put back in their own."""
    order = random.Random(0).sample(range(len(data)), len(data))
    found = dict(zip(order, rows(data[index] for index in order), strict=True))
    return [found[index] for index in range(len(data))]


@pytest.mark.parametrize("name", NAMES)
def test_any_bin_of_a_file(name):
    data = stream.BinDataset(file(name))
    assert shuffled_rows(data) == rows(data) == rows(stream.BinReader(name))
    assert len(data) > 50 and rows([data[-1]]) == rows(data)[-1:]
    with pytest.raises(IndexError):
        data[len(data)]


@pytest.mark.parametrize("format", [*INDEXED, "nemo"])
def test_any_bin_of_either_split_of_a_folder_in_shards(format):
    for shard in ("1/2", "0/2"):
        folder(format, shard=shard, validation=0.2, part_bins=10)
    for split in ("train", "validation"):
        assert shuffled_rows(stream.BinDataset("out", split=split)) == rows(stream.BinReader("out", split=split)) != []


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.parquet", "a.idx.parquet", "a.npy"])
def test_padding_and_sources_come_back(name):
    expected = [packed.to_dict() for packed in stream.BinReader(file(name, keep="id", align=8))]
    assert [packed.to_dict() for packed in stream.BinDataset(name)] == expected
    assert sorted(source.kept["id"] for packed in stream.BinDataset(name) for source in packed.sources) == [*range(120)]


@pytest.mark.parametrize("format", INDEXED)
def test_opening_reads_no_part_and_a_bin_reads_little_of_one(format, monkeypatch, empty_cache):
    folder(format, source=records(3000), part_bins=700)
    opened, taken, real_open, real_read = [], [], os.open, ranges.read_at
    for module, real in ((os, real_open), (builtins, open)):
        monkeypatch.setattr(module, "open", lambda at, *a, real=real, **k: opened.append(str(at)) or real(at, *a, **k))
    data = stream.BinDataset("out")
    assert not [name for name in opened if "part-" in name]
    data[700]
    monkeypatch.setattr(ranges, "read_at", lambda *given: taken.append(given[2] - given[1]) or real_read(*given))
    data[1399]
    assert {Path(name).name[:10] for name in opened if "part-" in name} == {"part-00001"}
    assert 0 < sum(taken) < 2000
    assert not any(map(is_open, Path("out").glob("part-*"))) and not (empty_cache / "parts").exists()


def test_the_indexes_in_memory_are_bounded(monkeypatch):
    monkeypatch.setattr(indexed, "_INDEX_BYTES", 10_000)
    data = stream.BinDataset(folder(part_bins=2))
    assert shuffled_rows(data) == rows(stream.BinReader("out"))
    assert len(data._held._opened) < 5


@pytest.mark.parametrize("format", [*INDEXED, "nemo"])
def test_no_damaged_byte_of_a_part_gives_other_bins(format, empty_cache):
    expected, refusals = rows(stream.BinReader(folder(format, source=records(14)))), 0
    for path in Path("out").glob("part-*"):
        whole = path.read_bytes()
        for place in range(0, len(whole), max(1, len(whole) // 400)):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
            try:
                assert rows(stream.BinDataset("out", cache_dir=empty_cache / str(place))) == expected
            except stream.DataError as error:
                refusals += 1
                assert "part-00000" in str(error)
        path.write_bytes(whole)
    assert refusals > 100


@pytest.mark.parametrize("format", INDEXED)
def test_a_part_that_is_missing_cut_short_or_another_is_refused(format):
    data, paths = stream.BinDataset(folder(format)), sorted(Path("out").glob("part-00000*"))
    for path in paths:
        shutil.copy(str(path).replace("00000", "00001"), path)
    for damage in (lambda: None, lambda: os.truncate(paths[0], 50), paths[0].unlink):
        damage()
        with pytest.raises(stream.DataError, match="part-00000"):
            data[0]
    assert len(data[25].input_ids)


def test_a_file_that_ends_between_two_frames_is_refused_by_every_reader():
    whole = Path(file("a.jsonl.zst")).read_bytes()
    Path("a.jsonl.zst").write_bytes(whole[: whole.rindex(b"\x28\xb5\x2f\xfd")])
    with zstandard.open("a.jsonl.zst") as plain:
        assert plain.read().endswith(b"}\n")
    for read in (stream.BinDataset, stream.BinReader, lambda name: stream.pack(name, pack_size=128)):
        with pytest.raises(stream.DataError, match="truncated"):
            list(read("a.jsonl.zst"))
    assert b"truncated" in run("verify", "a.jsonl.zst").stderr
    for end in (b"", whole):
        assert b"truncated" in run("pack", "--pack-size", 128, input=Path("a.jsonl.zst").read_bytes() + end).stderr


def test_frames_decompress_from_pieces_of_any_size():
    stored, plain = (Path(file(name, records(20))).read_bytes() for name in ("a.jsonl.zst", "a.jsonl"))
    for size in range(1, 40):
        pieces = (stored[start : start + size] for start in range(0, len(stored), size))
        assert b"".join(decompressed(pieces, "a")) == plain


def test_any_number_of_threads_compress_to_the_same_bytes(monkeypatch):
    alone = Path(file("a.jsonl.zst")).read_bytes()
    monkeypatch.setattr(zstd_frames, "allowed_cores", lambda: 64)
    assert Path(file("a.jsonl.zst")).read_bytes() == alone


def test_files_that_were_joined_are_read_whole():
    names = file("a.jsonl.zst"), file("b.jsonl.zst", records(seed=1))
    Path("c.jsonl.zst").write_bytes(b"".join(Path(name).read_bytes() for name in names))
    assert rows(stream.BinDataset("c.jsonl.zst")) == [row for name in names for row in rows(stream.BinReader(name))]


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_is_replaced_while_it_is_open_gives_none_of_its_new_bins(name, empty_cache):
    data = stream.BinDataset(file(name))
    file(name, records(seed=1))
    shutil.rmtree(empty_cache)
    with pytest.raises(stream.DataError, match=r"changed since|cut short"):
        data[20]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\n\n").strip(),
        zstandard.compress,
        gzip.compress,
    ],
)
def test_rows_that_another_program_saved_read_the_same(save):
    Path("b.jsonl").write_bytes(save(Path(file("a.jsonl")).read_bytes()))
    assert shuffled_rows(stream.BinDataset("b.jsonl")) == rows(stream.BinReader("a.jsonl"))


def test_a_parquet_file_that_was_filtered_does_not_keep_our_index():
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(file("a.parquet"))[5:], "b.parquet", row_group_size=7)
    assert shuffled_rows(stream.BinDataset("b.parquet")) == rows(stream.BinReader("a.parquet"))[5:]


def test_standard_tools_read_the_frames():
    plain = Path(file("a.jsonl")).read_bytes()
    with zstandard.open(file("a.jsonl.zst")) as whole, zstandard.open("a.jsonl.zst", "rt") as lines:
        assert whole.read() == "".join(lines).encode() == plain
    assert pyarrow.json.read_json("a.jsonl.zst").to_pylist() == [json.loads(line) for line in plain.splitlines()]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("format", ["jsonl", "parquet", "nemo"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_read_a_dataset_that_is_in_use(format, method):
    data = stream.BinDataset(folder(format))
    expected = rows(data)
    context = multiprocessing.get_context(method)
    with ProcessPoolExecutor(2, context, initializer=adopt, initargs=[data]) as pool:
        assert list(pool.map(adopted_rows, range(2))) == [expected] * 2
    assert len(pickle.dumps(data)) < 2000


def adopt(data):
    global adopted
    adopted = data


def adopted_rows(_):
    return shuffled_rows(adopted)


def test_threads_share_one(monkeypatch):
    monkeypatch.setattr(indexed, "_INDEX_BYTES", 5000)
    data = stream.BinDataset(folder(part_bins=5))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(shuffled_rows, [data] * 8)) == [rows(stream.BinReader("out"))] * 8


def test_the_cache_keeps_to_its_size_mends_itself_and_leaves_other_files_alone(caplog):
    expected = rows(stream.BinReader(folder("nemo", part_bins=8)))
    Path("cache").mkdir()
    Path("cache/notes.txt").write_text("x" * 5000)
    assert shuffled_rows(stream.BinDataset("out", cache_dir="cache", cache_bytes=2000)) == expected
    assert "more than cache_bytes" in caplog.text
    assert 0 < sum(path.stat().st_size for path in Path("cache").glob("*.cached")) <= 2000
    rows(stream.BinDataset("out", cache_dir="cache"))
    for path in Path("cache").glob("*.cached"):
        path.write_bytes(path.read_bytes()[:60] + b"damage" + path.read_bytes()[66:])
    assert rows(stream.BinDataset("out", cache_dir="cache")) == expected
    assert Path("cache/notes.txt").exists()


def test_a_cache_that_cannot_be_used_is_named():
    Path("cache").touch()
    with pytest.raises(stream.DataError, match="cache: cannot keep a cache here"):
        stream.BinDataset(folder("nemo"), cache_dir="cache")[0]


def test_what_is_no_finished_output_is_refused_by_its_cause():
    Path("raw.jsonl").write_bytes(jsonl(records()))
    with pytest.raises(stream.DataError, match="input_ids"):
        stream.BinDataset("raw.jsonl")[0]
    with pytest.raises(stream.DataError, match="No such file"):
        stream.BinDataset("missing.parquet")
    with pytest.raises(stream.DataError, match="allow_unfinished"):
        stream.BinDataset(folder(shard="0/2"))
    assert len(stream.BinDataset("out", allow_unfinished=True))
    with pytest.raises(stream.SettingsError, match="only a folder"):
        stream.BinDataset(file("a.jsonl"), split="validation")


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks", "attention_mask", "loss_mask"])
@pytest.mark.parametrize("reader", [stream.BinDataset, stream.BinReader])
def test_another_tools_mask_is_never_ignored(reader, key):
    row = {"input_ids": [1, 2, 3], "seq_lengths": [3], key: [0, 0, 1]}
    Path("a.jsonl").write_bytes(jsonl([row]))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    for name in ("a.jsonl", "a.parquet"):
        with pytest.raises(stream.DataError, match=f"its {key} would be ignored"):
            list(reader(name))
    Path("b.jsonl").write_bytes(jsonl([row | {"labels": [-100, -100, 3]}, row | {key: [1, 1, 1]}]))
    assert [each.labels.tolist() for each in reader("b.jsonl")] == [[-100, -100, 3], [-100, 2, 3]]
