"""A budget, a fraction of an epoch and `lengths --sample` draw from the whole of a source."""

import itertools
import json
import os
import random
from collections import Counter
from pathlib import Path

import pytest
import zstandard
from inside_kit import FolderRun, Stopped, faults_in, read_in_batches_of
from support import files_in, jsonl, rows, run, sequences

import stream
from stream import Recipe, RecipeSource

RECORDS = 10_000


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def sorted_source(files=1, records=RECORDS, folder="in", length=lambda rng, number: rng.randint(5, 35), names=None):
    """Every token of a record is its number. Returns the tokens of each."""
    rng = random.Random(0)
    lengths = [length(rng, number) for number in range(records)]
    os.makedirs(folder, exist_ok=True)
    for file, name in enumerate(names or range(files)):
        numbers = range(file * records // files, (file + 1) * records // files)
        lines = jsonl({"input_ids": [number] * lengths[number]} for number in numbers)
        Path(f"{folder}/{name:05d}.jsonl.zst").write_bytes(zstandard.compress(lines))
    return lengths


def taken(source, **options):
    """The tokens that were packed of each record."""
    with stream.pack(source, pack_size=4096, **options) as packing:
        return Counter(token for ids in sequences(packing) for token in ids)


def by_tenth(tokens, records=RECORDS):
    tenths = [0] * 10
    for number, count in tokens.items():
        tenths[number % 100_000 * 10 // records] += count
    return [count / sum(tenths) for count in tenths]


def assert_fair(tokens, records=RECORDS):
    assert all(0.07 < share < 0.13 for share in by_tenth(tokens, records)), by_tenth(tokens, records)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("files", "is_named_in_order"), [(1, True), (200, True), (200, False)])
def test_a_budget_of_a_tenth_takes_as_much_of_each_tenth(files, is_named_in_order, seed):
    lengths = sorted_source(files, names=None if is_named_in_order else random.Random(1).sample(range(files), files))
    tokens = taken("in", max_tokens=sum(lengths) // 10, seed=seed)
    assert_fair(tokens)
    assert sum(lengths) // 10 - 35 < tokens.total() <= sum(lengths) // 10
    assert all(count == lengths[number] for number, count in tokens.items())


@pytest.mark.parametrize("part", [0.02, 0.5, 0.95])
def test_so_does_a_budget_of_any_size_where_records_grow_longer(part):
    lengths = sorted_source(length=lambda rng, number: 2 + number // 200)
    tokens = taken("in", max_tokens=int(sum(lengths) * part))
    assert_fair(Counter(tokens.keys()))


def test_the_seed_alone_decides_and_start_takes_the_start():
    budget = sum(sorted_source()) // 10
    first, again, other = (taken("in", max_tokens=budget, seed=seed).keys() for seed in (0, 0, 1))
    assert first == again and len(first & other) < 0.3 * len(first)
    start = taken("in", max_tokens=budget, take="start")
    assert sorted(start) == list(range(len(start)))


def test_records_that_are_not_taken_are_not_parsed_and_none_is_parsed_twice():
    seen = Counter()

    def count(batch):
        seen.update(record.ids[:4] for record in batch.records)
        return batch

    tokens = taken("in", max_tokens=sum(sorted_source()) // 10, transform=count)
    assert len(seen) < 1.2 * len(tokens) and set(seen.values()) == {1}


def test_of_very_many_files_only_enough_are_opened():
    lengths = sorted_source(files=2000)
    stream.pack_to_folder_sync("in", "out", pack_size=4096, max_tokens=sum(lengths) // 10)
    inputs = json.loads(Path("out/manifest.json").read_text())["inputs"]
    assert 300 < sum("sample" in each for each in inputs) < 550
    assert_fair(Counter(token for ids in sequences(stream.BinReader("out")) for token in ids))


def test_a_large_file_among_many_small_ones_gets_its_share():
    lengths = sorted_source(files=1000, records=5000)
    Path("in/large.jsonl").write_bytes(jsonl({"input_ids": [5000 + n] * lengths[n]} for n in range(5000)))
    assert_fair(taken("in", max_tokens=sum(lengths) // 5))


@pytest.mark.parametrize("files", [1, 7])
def test_shards_draw_different_records_from_all_over(files):
    lengths = sorted_source(files)
    for shard in range(4):
        stream.pack_to_folder_sync("in", "out", pack_size=4096, max_tokens=sum(lengths) // 5, shard=(shard, 4))
    tokens = Counter(token for ids in sequences(stream.BinReader("out")) for token in ids)
    assert_fair(tokens)
    assert all(count == lengths[number] for number, count in tokens.items()) and not faults_in("out")


def test_shards_draw_alike_from_files_that_give_few_tokens_and_many():
    lengths = sorted_source(files=4)
    options = {"pack_size": 4096, "max_tokens": sum(lengths) // 4}
    options["prepare"] = lambda record: (
        record if record["input_ids"][0] >= 5000 or record["input_ids"][0] % 5 == 0 else None
    )
    for shard in range(4):
        stream.pack_to_folder_sync("in", "out", shard=(shard, 4), **options)
    shares = by_tenth(Counter(token for ids in sequences(stream.BinReader("out")) for token in ids))
    assert sum(shares[:5]) == pytest.approx(1 / 6, abs=0.02)


@pytest.mark.parametrize("books", [range(20), range(RECORDS - 20, RECORDS)])
def test_a_few_books_do_not_turn_a_sample_into_the_start(books):
    lengths = sorted_source(length=lambda rng, number: 4000 if number in books else 8)
    book_tokens = 0
    for seed in range(6):
        tokens = taken("in", max_tokens=sum(lengths) // 5, seed=seed)
        shares = by_tenth(Counter({number: count for number, count in tokens.items() if number not in books}))
        assert all(0.06 < share < 0.14 for share in shares), shares
        book_tokens += sum(tokens[number] for number in books)
    assert book_tokens / (6 * (sum(lengths) // 5)) == pytest.approx(0.5, abs=0.12)


def test_a_source_is_sampled_fairly_beside_an_iterator_that_ends_the_run():
    sorted_source()
    other = ({"input_ids": [100_000] * 10} for _ in range(5000))
    tokens = taken(Recipe([RecipeSource("a", "in", weight=1), RecipeSource("b", other, weight=1)]), take="sample")
    assert_fair(Counter({number: count for number, count in tokens.items() if number < 100_000}))


def test_a_list_is_sampled_and_an_iterator_gives_its_start():
    records = [{"input_ids": [number] * 5} for number in range(RECORDS)]
    assert_fair(taken(records, max_tokens=5000))
    assert sorted(taken(iter(records), max_tokens=5000)) == list(range(1000))
    with pytest.raises(stream.SettingsError, match="take='sample' needs inputs of a known size"):
        taken(iter(records), max_tokens=5000, take="sample")


@pytest.mark.parametrize("epochs", [0.25, 2.5])
def test_a_fraction_of_an_epoch_is_a_sample(epochs):
    lengths = sorted_source(files=3, records=2000)
    with stream.pack(Recipe([RecipeSource("a", "in", epochs=epochs)]), pack_size=4096) as packing:
        times = Counter(ids[0] for ids in sequences(packing))
    once_more = Counter({number: lengths[number] for number in times if times[number] > epochs})
    assert {times[number] for number in range(2000)} == {int(epochs), int(epochs) + 1}
    assert len(once_more) == pytest.approx(2000 * (epochs % 1), abs=10)
    assert packing.stats.by_source["a"].epochs == epochs
    assert_fair(once_more, 2000)


@pytest.mark.parametrize(("weights", "budget"), [((3, 1), 30_000), ((None, None), 30_000), ((3, 1), None)])
def test_each_source_of_a_recipe_is_sampled(weights, budget):
    sorted_source(files=2)
    other = [{"input_ids": [100_000 + number] * 4} for number in range(RECORDS)]
    recipe = Recipe([RecipeSource("a", "in", weight=weights[0]), RecipeSource("b", other, weight=weights[1])])
    tokens = taken(recipe, max_tokens=budget)
    for is_other in (False, True):
        assert_fair(Counter({number: count for number, count in tokens.items() if (number >= 100_000) == is_other}))


def test_lengths_are_those_of_the_whole_source():
    sorted_source(length=lambda rng, number: 1 + number // 100)
    result = run("lengths", "in", "--sample", "500", "--stats", "lengths.json")
    report = json.loads(Path("lengths.json").read_text())
    assert result.returncode == 0 and report["records"] == 500
    assert report["percentiles"]["50"] == pytest.approx(50, abs=5) and report["percentiles"]["99"] > 95


@pytest.mark.parametrize(("files", "reserve"), [(1, 0), (3, 3000), (400, 1 << 20)])
def test_stops_batches_and_the_reserve_change_no_byte(files, reserve, monkeypatch):
    options = {"pack_size": 64, "part_bins": 10, "max_tokens": sum(sorted_source(files, 1200)) // 4, "validation": 0.1}
    stream.pack_to_folder_sync("in", "whole", **options)
    monkeypatch.setattr("stream.reading.sampling._RESERVE_BYTES", reserve)
    read_in_batches_of(50, monkeypatch)
    for stops in itertools.count(1):
        try:
            FolderRun("in", "out", lambda stats, stops=stops: stats.records_read > 15 * stops, **options).result()
            break
        except Stopped:
            pass
    assert stops > 5 and files_in("out", "*") == files_in("whole", "*")


def test_a_saved_state_goes_on_and_other_records_are_refused():
    options = {"pack_size": 64, "open_bins": 2, "max_tokens": sum(sorted_source(records=1000)) // 2}
    Path("in.jsonl").write_bytes(lines := zstandard.decompress(Path("in/00000.jsonl.zst").read_bytes()))
    with stream.pack("in.jsonl", **options) as packing:
        first, state = rows(itertools.islice(packing, 70)), packing.state_dict()
        rest = rows(packing)
    with stream.pack("in.jsonl", **options) as packing:
        packing.load_state_dict(json.loads(json.dumps(state)))
        assert rows(packing) == rest and first and rest
    Path("in.jsonl").write_bytes(b"".join(reversed(lines.splitlines(keepends=True))))
    with pytest.raises(stream.ResumeError, match="the input changed"), stream.pack("in.jsonl", **options) as packing:
        packing.load_state_dict(state)
        rows(packing)


def test_workers_draw_the_same_sample():
    options = {"pack_size": 256, "max_tokens": sum(sorted_source(files=2, records=2000)) // 3}
    assert rows(stream.pack("in", workers=2, **options)) == rows(stream.pack("in", **options))
