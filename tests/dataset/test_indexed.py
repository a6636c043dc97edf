"""Any bin of any output, checked: by its number without reading the others, and in order."""

import builtins
import gzip
import json
import multiprocessing
import os
import pickle
import random
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pyarrow.json
import pyarrow.parquet
import pytest
import zstandard
from support import is_open, jsonl, rows, run, sequences

import stream

# A row group of Parquet then has three bins.
OPTIONS = {"pack_size": 8192, "max_sequences": 2, "tokenizer": "bytes"}
# The real bound would take over 100,000 parts to reach.
INDEX_BYTES = "stream.dataset.indexed._INDEX_BYTES"
NAMES = ["a.jsonl.zst", "a.jsonl", "a.jsonl.gz", "a.parquet", "a.idx.parquet", "a.bin", "a.npy"]
INDEXED = ["jsonl", "parquet", "bridge", "megatron", "axolotl", "llama-factory"]


def records(count=120, seed=0, repeats=20):
    """By default, a part of 25 bins has several blocks in every format."""
    draw = random.Random(seed)
    return [{"text": draw.randbytes(draw.randrange(1, 30)).hex() * repeats, "id": number} for number in range(count)]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, empty_cache):
    monkeypatch.chdir(tmp_path)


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
    opened, taken, real_open, real_read = [], [], os.open, os.pread
    for module, real in ((os, real_open), (builtins, open)):
        monkeypatch.setattr(module, "open", lambda at, *a, real=real, **k: opened.append(str(at)) or real(at, *a, **k))
    data = stream.BinDataset("out")
    assert not [name for name in opened if "part-" in name]
    data[700]
    monkeypatch.setattr(os, "pread", lambda *given: taken.append(given[1]) or real_read(*given))
    data[1399]
    assert {Path(name).name[:10] for name in opened if "part-" in name} == {"part-00001"}
    assert 0 < sum(taken) < max(path.stat().st_size for path in Path("out").glob("part-*")) / 30
    assert not any(map(is_open, Path("out").glob("part-*"))) and not (empty_cache / "parts").exists()


def test_the_indexes_in_memory_are_bounded(monkeypatch):
    monkeypatch.setattr(INDEX_BYTES, 10_000)
    data = stream.BinDataset(folder(part_bins=2))
    assert shuffled_rows(data) == rows(stream.BinReader("out"))
    assert len(data._held._opened) < 5


@pytest.mark.parametrize("format", [*INDEXED, "nemo"])
def test_no_damaged_byte_of_a_part_gives_other_bins(format, empty_cache):
    # A frame needs long rows, which compress to little. Elsewhere they would draw all the damage away from the index.
    source = records(14, repeats=80 if format == "jsonl" else 1)
    expected, refusals = rows(stream.BinReader(folder(format, source=source))), 0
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
    for read in (stream.BinDataset, stream.BinReader, lambda name: stream.pack(name, pack_size=8192)):
        with pytest.raises(stream.DataError, match="truncated"):
            list(read("a.jsonl.zst"))
    assert b"truncated" in run("verify", "a.jsonl.zst").stderr
    for end in (b"", whole):
        assert b"truncated" in run("pack", "--pack-size", 8192, input=Path("a.jsonl.zst").read_bytes() + end).stderr


@pytest.mark.parametrize("name", NAMES)
def test_a_pass_in_order_outlives_its_file_and_keeps_nothing(name, empty_cache):
    expected, bins = rows(stream.BinReader(file(name))), iter(stream.BinReader(name))
    first = next(bins)
    file(name, records(seed=1))
    assert rows([first, *bins]) == expected
    assert not (empty_cache / "parts").exists()


@pytest.mark.parametrize("name", NAMES)
def test_a_pass_that_is_given_up_closes_its_file(name):
    bins = iter(stream.BinReader(file(name)))
    next(bins)
    assert is_open(name)
    bins.close()
    assert not is_open(name)


def test_a_file_with_an_index_is_read_in_order_from_a_named_pipe():
    os.mkfifo("pipe.jsonl.zst")
    stored = Path(file("a.jsonl.zst")).read_bytes()
    threading.Thread(target=Path("pipe.jsonl.zst").write_bytes, args=[stored], daemon=True).start()
    assert rows(stream.BinReader("pipe.jsonl.zst")) == rows(stream.BinReader("a.jsonl.zst"))


def test_a_damaged_index_fails_verify_and_leaves_the_rows_readable_in_order():
    expected, whole = rows(stream.BinReader(file("a.jsonl.zst"))), Path("a.jsonl.zst").read_bytes()
    Path("a.jsonl.zst").write_bytes(whole.replace(b"crcs", b"crux"))
    assert rows(list(stream.BinReader("a.jsonl.zst"))) == expected
    assert b"its index is damaged" in run("verify", "a.jsonl.zst").stderr
    with pytest.raises(stream.DataError, match="its index is damaged"):
        stream.BinDataset("a.jsonl.zst")


def test_no_damaged_byte_of_a_lone_megatron_index_gives_other_sequences():
    """The file has no checksums. But each length is also a distance between pointers, so only the bounds can move."""
    expected, whole = sequences(stream.BinReader(file("a.bin", records(14)))), Path("a.idx").read_bytes()
    refusals = 0
    for place in range(len(whole)):
        Path("a.idx").write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            assert sequences(stream.BinReader("a.bin")) == expected
        except stream.DataError:
            refusals += 1
    assert refusals > 0.9 * len(whole)


def test_megatron_documents_of_very_different_lengths_come_back():
    documents = [[number] * length for number, length in enumerate([3] * 600 + [100_000, 1, 40_000, 40_000] + [2] * 9)]
    stream.pack_to_file_sync([{"input_ids": ids} for ids in documents], "a.bin")
    assert sequences(stream.BinReader("a.bin")) == sequences(stream.BinDataset("a.bin")) == documents


@pytest.mark.parametrize("count", [0, 14])
def test_tokens_that_a_megatron_index_does_not_list_are_refused(count):
    stream.pack_to_file_sync(records(count), "a.bin", **OPTIONS)
    Path("a.bin").write_bytes(Path("a.bin").read_bytes() + b"\1\0")
    for read in (stream.BinReader, stream.BinDataset):
        with pytest.raises(stream.DataError, match="its index"):
            list(read("a.bin"))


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


def test_a_parquet_file_that_was_compressed_anew_with_our_index_reads_the_same():
    written = pyarrow.parquet.ParquetFile(file("a.parquet", records(repeats=1)))
    schema = written.schema_arrow.remove_metadata()
    with pyarrow.parquet.ParquetWriter("b.parquet", schema, compression="brotli", write_statistics=False) as copy:
        for number in range(written.num_row_groups):
            copy.write_table(written.read_row_group(number))
        copy.add_key_value_metadata({"streampack.index": written.metadata.metadata[b"streampack.index"]})
    assert shuffled_rows(stream.BinDataset("b.parquet")) == rows(stream.BinReader("b.parquet"))
    assert rows(stream.BinReader("b.parquet")) == rows(stream.BinReader("a.parquet"))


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
    monkeypatch.setattr(INDEX_BYTES, 5000)
    data = stream.BinDataset(folder(part_bins=5))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(shuffled_rows, [data] * 8)) == [rows(stream.BinReader("out"))] * 8


def test_the_cache_keeps_to_its_size_mends_itself_and_leaves_other_files_alone(caplog):
    expected = rows(stream.BinReader(folder("nemo", source=records(repeats=1), part_bins=8)))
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
