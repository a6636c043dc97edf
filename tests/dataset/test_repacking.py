"""A repack keeps the split and the sources of its inputs, and never parts the pieces of a record."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
from inside_kit import FolderRun, Stopped, faults_in, read_in_batches_of
from support import jsonl, run, sequences

import stream

# Each token of a text is its number, so every piece tells its record.
TEXTS = [{"id": n, "text": chr(n) * (3 + 7 * n % 40)} for n in range(1, 61)]
OTHERS = [{"text": chr(n) * 5} for n in range(61, 121)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.jsonl").write_bytes(jsonl(TEXTS))


def first(name="a", **options):
    write = stream.pack_to_file_sync if "." in name else stream.pack_to_folder_sync
    write("texts.jsonl", name, **{"tokenizer": "bytes", "pack_size": 16, "overlong": "split"} | options)
    return name


def again(source, name="b", **options):
    stream.pack_to_folder_sync(source, name, **{"pack_size": 64} | options)
    return name


def splits(folder):
    return [Counter(map(tuple, sequences(stream.BinReader(folder, split=split)))) for split in ("train", "validation")]


def numbers(split):
    return {ids[0] for ids in split} - {256}


def sources(location):
    return sorted((*source, source.kept.get("id")) for each in stream.BinReader(location) for source in each.sources)


@pytest.mark.parametrize(
    ("format", "pattern"),
    [(format, "a") for format in ("jsonl", "megatron", "nemo", "bridge", "axolotl", "llama-factory")]
    + [("jsonl", "a/*.zst"), ("bridge", "a/*"), ("bridge", "a/**/*.parquet"), ("axolotl", "a/**/*.arrow")],
)
def test_each_sequence_stays_on_its_side(format, pattern):
    before = splits(first(validation=0.3, format=format, part_bins=9))
    assert all(before) and splits(again(pattern)) == before
    assert not faults_in("b")


@pytest.mark.parametrize("options", [{"validation": 0.5, "validation_seed": 9}, {"workers": 1}])
def test_no_option_moves_one(options):
    assert splits(again(first(validation=0.3, part_bins=9), **options)) == splits("a")


def test_nor_do_shards_or_stops(monkeypatch):
    first(validation=0.3, part_bins=9)
    for shard in range(3):
        again("a", shard=(shard, 3))
    assert splits("b") == splits("a")
    read_in_batches_of(4, monkeypatch)
    with pytest.raises(Stopped):
        FolderRun("a", "c", lambda stats: stats.records_held_out, pack_size=64).result()
    assert splits(again("a", "c")) == splits("a")


def test_the_command_says_what_stayed_held_out():
    held = splits(first(validation=0.3))[1]
    shown = run("pack", "a", "--pack-size=16", "--out-dir=b").stderr.decode()
    assert f"held out {held.total()} records" in shown and "left out" not in shown


def test_a_recipe_keeps_one_sources_split_and_makes_anothers():
    train, held = splits(first(validation=0.3, part_bins=9))
    mix = [stream.RecipeSource("old", "a", epochs=2), stream.RecipeSource("new", OTHERS)]
    mixed_train, mixed_held = splits(again(stream.Recipe(mix, tokenizer="bytes"), validation=0.5))
    new_train, new_held = mixed_train - train - train, mixed_held - held
    assert (mixed_train, mixed_held) == (train + train + new_train, held + new_held)
    assert new_held and sorted([*numbers(new_train), *numbers(new_held)]) == list(range(61, 121))


def test_a_budget_gets_some_of_both_splits():
    train, held = splits(first(validation=0.3, part_bins=9))
    some_train, some_held = splits(again("a", max_tokens=600))
    assert some_train and some_held and some_train < train and some_held <= held


def test_both_splits_are_trained_only_on_request():
    train, held = splits(first(validation=0.3))
    with pytest.raises(stream.SettingsError, match="two splits would be packed together"):
        stream.pack_to_file_sync("a/*.zst", "b.jsonl", pack_size=64)
    for source, expected in (("a/*.zst", train + held), ("a", train)):
        assert Counter(map(tuple, sequences(stream.pack(source, pack_size=64, validation=0)))) == expected


@pytest.mark.parametrize("name", ["a", "a.jsonl.zst", "a.parquet", "a.npy"])
def test_sources_and_kept_fields_come_along_unasked(name):
    assert sources(again(first(name, keep="id"))) == sources(name)
    assert {(file, line == id) for file, line, _, id in sources("b")} == {("texts.jsonl", True)}
    assert all(each.sources is None for each in stream.BinReader(again(name, "c", sources=False)))


def test_sources_come_along_in_a_recipe_and_an_append():
    mix = [stream.RecipeSource("old", first(keep="id")), stream.RecipeSource("new", OTHERS[:1])]
    expected = [("<iterable>", 1, 0, None), *sources("a")]
    assert sources(again(stream.Recipe(mix, tokenizer="bytes"), format="parquet")) == expected
    again("a", "c", format="parquet")
    assert sources(again([{"input_ids": [1, 2]}], "c", format="parquet", append=True)) == expected


def ways_to_pieces(way):
    if way == "repacked":
        return again(first(), "a2")
    if way == "rows":
        return [json.loads(line) for line in Path(first("a.jsonl")).read_text().splitlines()]
    return first(way)


WAYS = ["a", "repacked", "rows", "a.jsonl", "a.jsonl.zst", "a.parquet", "a.npy"]


@pytest.mark.parametrize("way", [*WAYS, "a.bin"])
@pytest.mark.parametrize("in_recipe", [False, True])
def test_pieces_are_not_split_anew(way, in_recipe):
    source = ways_to_pieces(way)
    with pytest.raises(stream.SettingsError, match="could hold out one and train on another"):
        again(stream.Recipe([stream.RecipeSource("old", source)]) if in_recipe else source, validation=0.5)
    assert not list(Path().glob("b/part-*"))


def test_a_kept_field_holds_them_together():
    train, held = map(numbers, splits(again(first(keep="id"), validation=0.5, validation_by="id")))
    assert train and held and not train & held


def test_the_user_may_vouch_for_a_file_but_not_against_a_manifest():
    assert all(splits(again(first("a.bin", pack_size=None, overlong=None), validation=0.5, validation_by="record")))
    with pytest.raises(stream.SettingsError, match="a has records in several sequences"):
        again(first(), "c", validation=0.5, validation_by="record")


@pytest.mark.parametrize("way", WAYS)
def test_pieces_do_not_become_megatrons_documents_unasked(way):
    source = ways_to_pieces(way)
    with pytest.raises(stream.SettingsError, match="Megatron would take for unrelated documents"):
        stream.pack_to_file_sync(source, "b.bin")
    assert not os.path.exists("b.bin")
    assert stream.pack_to_file_sync(source, "b.bin", shape="input_ids").bins > len(TEXTS)


def test_whole_records_do():
    stream.pack_to_file_sync(first(pack_size=64, sources=True), "b.bin")
    assert sorted(sequences(stream.BinReader("b.bin"))) == [[*each["text"].encode(), 256] for each in TEXTS]
