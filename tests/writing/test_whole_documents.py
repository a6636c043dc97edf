"""Without a pack size, the megatron format holds each record whole, as one document, in input order."""

import asyncio
import random
from pathlib import Path

import numpy as np
import pytest
from public_kit import manifest_of, stop_after, to_folder, written
from support import EOS, files_in, run, sequences

import stream

LENGTHS = random.Random(0).choices([1, 7, 300, 70_000], [4, 4, 4, 1], k=30)
RECORDS = [{"text": f"{number}:" + "x" * length} for number, length in enumerate(LENGTHS)]
DOCUMENTS = [[*record["text"].encode(), EOS] for record in RECORDS]
OPTIONS = {"tokenizer": "bytes", "format": "megatron"}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def to_file(source, name="out.bin", **options):
    return asyncio.run(stream.pack_to_file(source, name, **{"tokenizer": "bytes"} | options))


def documents_in(location):
    bins = list(stream.BinReader(location))
    assert all(len(each.seq_lengths) == 1 for each in bins)
    return sequences(bins)


def test_a_file_holds_each_record_whole_and_in_order(caplog):
    stats = to_file(RECORDS)
    assert max(LENGTHS) > 2**16
    assert documents_in("out.bin") == DOCUMENTS
    assert np.fromfile("out.bin", "<u2").tolist() == [id for document in DOCUMENTS for id in document]
    assert (stats.bins, stats.records_split, stats.tokens_dropped) == (30, 0, 0)
    assert not caplog.records


def test_the_parts_of_a_folder_hold_what_one_file_does():
    to_file(RECORDS)
    to_folder(RECORDS, "out", part_bins=8, **OPTIONS)
    assert documents_in("out") == DOCUMENTS
    assert [part["bins"] for part in manifest_of("out")["parts"]] == [8, 8, 8, 6]
    assert b"".join(part.read_bytes() for part in sorted(Path("out").glob("*.bin"))) == Path("out.bin").read_bytes()


@pytest.mark.parametrize("part_bins", [None, 8])
def test_stopping_and_resuming_changes_no_byte(part_bins):
    options = OPTIONS | {"part_bins": part_bins}
    unbroken = to_folder(iter(RECORDS), "whole", **options)
    for count in (3, 8, 21):
        stop_after(count, RECORDS, "out", **options)
    assert not manifest_of("out")["complete"]
    assert to_folder(iter(RECORDS), "out", **options) == unbroken
    assert files_in("out", "*") == files_in("whole", "*")


def test_a_pack_size_cannot_be_added_halfway():
    stop_after(3, RECORDS, "out", **OPTIONS)
    with pytest.raises(stream.ResumeError, match="pack_size"):
        to_folder(iter(RECORDS), "out", pack_size=64, **OPTIONS)


@pytest.mark.parametrize("files", [1, 3])
def test_shards_hold_each_record_once_and_in_order(files):
    source = [written(RECORDS[i * 30 // files : (i + 1) * 30 // files], f"{i}.jsonl") for i in range(files)]
    counts = [to_folder(source, "out", shard=(shard, 3), **OPTIONS).bins for shard in range(3)]
    shares = [list(map(DOCUMENTS.index, documents_in(part))) for part in sorted(Path("out").glob("*.bin"))]
    assert counts == list(map(len, shares)) and all(share == sorted(share) for share in shares)
    assert sorted(documents_in("out")) == sorted(DOCUMENTS)


def test_a_part_ends_with_the_record_that_takes_it_to_its_size():
    # With its EOS each long text has 2**20 tokens, so the thirty-second passes 2**25 by the two of the first text.
    records = [{"text": "a"}, *[{"text": "x" * (2**20 - 1)}] * 32, {"text": "b"}, {"text": "c"}]
    to_folder(records, "out", **OPTIONS)
    assert [(part["bins"], part["tokens"]) for part in manifest_of("out")["parts"]] == [(33, 2**25 + 2), (2, 4)]


def test_an_empty_text_makes_no_document():
    stats = to_file([{"text": "a"}, {"text": ""}, {"text": " "}])
    assert documents_in("out.bin") == [[*b"a", EOS], [*b" ", EOS]]
    assert (stats.records_dropped, stats.tokens_in, stats.tokens_out) == ({"empty": 1}, 4, 4)


def test_ids_are_written_as_they_are_given():
    to_file([{"input_ids": [70_000, 5]}, {"input_ids": [6]}], tokenizer=None)
    assert documents_in("out.bin") == [[70_000, 5], [6]]


def test_the_commands_pack_verify_and_inspect_whole_documents():
    source = written([{"text": "first text"}, {"text": "second, longer text"}])
    done = run("pack", source, "--tokenizer=bytes", "--format=megatron", "--out-dir=out")
    assert done.returncode == 0 and b"2 documents, each a whole record" in done.stderr
    assert b"warning" not in done.stderr
    assert run("verify", "out").returncode == 0
    inspected = run("inspect", "out")
    assert inspected.returncode == 0
    assert inspected.stdout.index(b"first text") < inspected.stdout.index(b"second, longer text")
    assert b"2,147,483" not in inspected.stdout  # The format's limit is no pack size.

    part = Path("out/part-00000.bin")
    part.write_bytes(b"F" + part.read_bytes()[1:])
    damaged = run("verify", "out")
    assert damaged.returncode == 1 and part.name.encode() in damaged.stdout + damaged.stderr


def test_a_record_is_cut_to_a_pack_size_only_if_asked():
    with pytest.raises(stream.DataError, match=r"record 1: .*leave out pack_size.*or pass overlong='split'"):
        to_file(RECORDS, pack_size=256, on_error="skip")
    assert not Path("out.bin").exists()
    stats = to_file(RECORDS, pack_size=256, overlong="split")
    assert (stats.records_split, stats.tokens_dropped) == (sum(len(document) > 256 for document in DOCUMENTS), 0)


@pytest.mark.parametrize(("name", "pack_size"), [("out.bin", 2**17), ("out.jsonl", 256)])
def test_no_flag_is_needed_where_nothing_is_cut_or_for_another_format(caplog, name, pack_size):
    assert to_file(RECORDS, name, pack_size=pack_size).tokens_out == sum(map(len, DOCUMENTS))
    assert not caplog.records


@pytest.mark.parametrize("options", [{"strategy": "first-fit"}, {"overlong": "drop"}, {"max_sequences": 2}], ids=str)
def test_options_for_bins_change_nothing_and_are_warned_of(caplog, options):
    to_file(RECORDS, **options)
    assert documents_in("out.bin") == DOCUMENTS
    assert caplog.messages == [f"{name} has no effect without pack_size" for name in options]


@pytest.mark.parametrize("format", [None, "jsonl", "parquet", "nemo", "bridge"])
def test_other_formats_require_a_pack_size(format):
    for write in (to_file, to_folder):
        with pytest.raises(stream.SettingsError, match="pack_size is required"):
            write(RECORDS, "out", tokenizer="bytes", format=format)
    assert not list(Path().iterdir())
