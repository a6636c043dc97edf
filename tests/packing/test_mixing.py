"""Recipes: the order of the mix, its end, the validation split, shards and resuming."""

import gzip
import itertools
import json
import os
import random
from collections import Counter
from pathlib import Path

import pytest
from inside_kit import FolderRun, Stopped, faults_in, read_in_batches_of
from support import files_in, jsonl, rows, sequences

import stream
from stream import Recipe, RecipeSource

pytestmark = pytest.mark.usefixtures("folder_inputs")

IN_ORDER = {"strategy": "sequential", "max_sequences": 1}


def source(number, lengths, files=1, **options):
    """Every token of a record is its source's number times 10,000, plus its own."""
    records = [{"input_ids": [number * 10_000 + place] * length} for place, length in enumerate(lengths)]
    os.makedirs(f"s{number}", exist_ok=True)
    for file in range(files):
        Path(f"s{number}/{file}.jsonl").write_bytes(jsonl(records[file::files]))
    return RecipeSource(f"s{number}", f"s{number}", **options)


def order(recipe, **options):
    """Each record's source, number and length, as mixed."""
    with stream.pack(recipe, **{"pack_size": 4096} | IN_ORDER | options) as run:
        return [(*divmod(ids[0], 10_000), len(ids)) for ids in sequences(run)], run.stats


@pytest.mark.parametrize("seed", range(12))
def test_every_source_is_always_within_one_record_of_its_share(seed, monkeypatch):
    rng = random.Random(seed)
    read_in_batches_of(rng.choice([7, 1000]), monkeypatch)
    weights = [rng.choice([1, 3, 20, 70]) for _ in range(rng.choice([2, 3, 12]))]
    scales = [1, 100, *(rng.choice([1, 10, 100]) for _ in weights[2:])]
    lengths = [[rng.randint(scale, 3 * scale) for _ in range(1000 // scale)] for scale in scales]
    mix = [source(number, own, weight=weights[number], epochs=6) for number, own in enumerate(lengths)]
    mixed, stats = order(Recipe(mix), max_tokens=5000, take="start" if seed % 2 else None)
    tokens = Counter()
    for number, _, length in mixed:
        tokens[number] += length
        for each, weight in enumerate(weights):
            assert abs(tokens[each] - tokens.total() * weight / sum(weights)) <= 300
    assert (stats.ended_by, stats.tokens_out) == ("max_tokens", tokens.total())
    assert 5000 - 300 < tokens.total() <= 5000
    for each, own in enumerate(lengths):
        places = [place for number, place, _ in mixed if number == each]
        in_order = list(itertools.islice(itertools.cycle(range(len(own))), len(places)))
        assert (
            places == in_order if seed % 2 else sorted(Counter(places).values()) == sorted(Counter(in_order).values())
        )
        assert stats.by_source[f"s{each}"].tokens_out == tokens[each]


def test_the_run_ends_when_a_source_has_used_up_its_epochs():
    mix = [source(0, [10] * 5, weight=1, epochs=3), source(1, [10] * 75, weight=3)]
    mixed, stats = order(Recipe(mix))
    assert Counter(number for number, _, _ in mixed) == {0: 15, 1: 45}
    assert (stats.ended_by, stats.used_up) == ("epochs", "s0")
    assert [(each.share, round(each.epochs, 1)) for each in stats.by_source.values()] == [(0.25, 3), (0.75, 0.6)]


def test_sources_without_weights_are_read_once_and_end_together():
    mix = [source(0, [3] * 300), source(1, [100] * 20), source(2, [7] * 100)]
    Path("s2/0.jsonl.gz").write_bytes(gzip.compress(Path("s2/0.jsonl").read_bytes()))
    os.remove("s2/0.jsonl")
    mixed, stats = order(Recipe(mix))
    assert (len(mixed), len(set(mixed)), stats.ended_by) == (420, 420, None)
    half = Counter(number for number, _, _ in mixed[:210])
    assert [round(half[number] / count, 1) for number, count in enumerate((300, 20, 100))] == [0.5] * 3
    assert [each.epochs for each in stats.by_source.values()] == [1, 1, 1]


def test_a_long_record_is_cut_at_the_budget():
    records = [{"input_ids": [1] * 5}, {"input_ids": [2] * 1000}] * 9
    with stream.pack(records, pack_size=16, max_tokens=100, take="start") as run:
        assert sum(map(len, sequences(run))) == 85
    stats = run.stats
    assert (stats.records_read, stats.records_truncated, stats.tokens_in, stats.tokens_dropped) == (2, 1, 1005, 920)


def test_a_budget_ends_an_endless_input():
    assert len(list(stream.pack(itertools.repeat({"input_ids": [1] * 4}), pack_size=8, max_tokens=80))) == 10


@pytest.mark.parametrize("junk", [b"junk\n", b'{"input_ids": [1, 1, 1, 1, 1, 1, 1, 1, 1]}\n'])
def test_a_bad_record_counts_only_if_the_mix_gets_to_it(junk):
    mix = [source(0, [4] * 10, weight=1, overlong="error"), source(1, [4] * 50, weight=1)]
    with open("s0/0.jsonl", "ab") as file:
        file.write(junk)
    assert len(order(Recipe(mix), pack_size=8, max_tokens=72, take="start")[0]) == 18
    with pytest.raises(stream.DataError, match=r"s0/0\.jsonl: line 11"):
        order(Recipe(mix), pack_size=8, take="start")


@pytest.mark.parametrize("weight", [None, 1])
@pytest.mark.parametrize("content", [b"", b'{"body": "x"}\n'])
def test_a_source_that_gives_nothing_is_an_error(content, weight):
    mix = [source(0, [4] * 10, weight=weight), source(1, [], weight=weight, on_error="skip")]
    Path("s1/0.jsonl").write_bytes(content)
    with pytest.raises(stream.DataError, match=r"source 's1': read \d records and packed none"):
        order(Recipe(mix))


@pytest.mark.parametrize("format", ["jsonl", "parquet", "nemo"])
def test_masked_and_unmasked_sources_share_a_run(format):
    texts = RecipeSource("texts", [{"text": "abc"}] * 9, weight=9)
    pairs = RecipeSource("pairs", [{"prompt": "Q", "completion": "An"}], weight=1)
    stats = stream.pack_to_folder_sync(Recipe([texts, pairs]), "out", tokenizer="bytes", pack_size=8, format=format)
    labels = [label for packed in stream.BinReader("out") for label in packed.labels.tolist()]
    assert Counter(labels) == {-100: 10, 98: 9, 99: 9, 256: 10, 65: 1, 110: 1}
    assert [each.trained_share for each in stats.by_source.values()] == [1, 0.75]
    assert json.loads(Path("out/manifest.json").read_text())["layout"]["masked"]


def test_an_option_that_cannot_be_used_names_its_source():
    mix = [RecipeSource("good", [{"text": "a"}]), RecipeSource("odd", [{"text": "a"}], eos="zzz")]
    with pytest.raises(stream.SettingsError, match="source 'odd': eos 'zzz' is not a token"):
        order(Recipe(mix), tokenizer="bytes")


def numbers_in(split, folder="out"):
    return Counter(token for ids in sequences(stream.BinReader(folder, split=split)) for token in ids)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_record_and_all_its_repeats_and_pieces_are_on_one_side(shards):
    lengths = [3, 5, 40] * 20
    mix = [source(0, lengths, files=2, epochs=3), source(1, [4] * 30)]
    Path("s1/again.jsonl").write_bytes(jsonl({"id": n, "input_ids": [10_000 + n] * 4} for n in range(30)))
    for shard in range(shards):
        stream.pack_to_folder_sync(
            Recipe(mix), "out", pack_size=16, part_bins=20, validation=0.25, shard=(shard, shards)
        )
    train, held = numbers_in("train"), numbers_in("validation")
    assert not train.keys() & held.keys() and 12 < len(held) < 35
    for number, length in enumerate(lengths):
        assert (train[number], held[number]) in [(3 * length, 0), (0, length)]
    assert all((train + held)[10_000 + number] == 8 for number in range(30))
    assert not faults_in("out")
    stream.pack_to_folder_sync(["s0", "s1"], "plain", pack_size=64, validation=0.25)
    stream.pack_to_folder_sync(["s0", "s1"], "seeded", pack_size=64, validation=0.25, validation_seed=1)
    assert numbers_in("validation", "plain") == held != numbers_in("validation", "seeded")


def test_the_budget_counts_the_training_split_and_is_divided_among_shards():
    recipe = Recipe([source(0, [4] * 300, files=3, weight=3), source(1, [2] * 300, weight=1)], max_tokens=1001)
    for shard in range(2):
        stats = stream.pack_to_folder_sync(recipe, "out", pack_size=16, validation=0.1, shard=(shard, 2))
        assert stats.ended_by == "max_tokens"
    assert 1001 - 2 * 4 < numbers_in("train").total() <= 1001
    assert max(numbers_in("train").values()) == 4 and numbers_in("validation")


def test_a_second_split_needs_a_folder():
    for call in (stream.pack, lambda *inputs, **options: stream.pack_to_file_sync(*inputs, "out.jsonl", **options)):
        with pytest.raises(stream.SettingsError, match="validation needs a folder"):
            call("in", pack_size=8, validation=0.1)
    source(0, [4])
    stream.pack_to_folder_sync("s0", "out", pack_size=8)
    with pytest.raises(stream.SettingsError, match="no split 'validation'"):
        stream.BinReader("out", split="validation")


def untidy(weighted):
    rng = random.Random(0)
    mix = []
    for number, (count, longest) in enumerate([(40, 30), (12, 4), (25, 9)]):
        lengths = [rng.randint(0, longest) for _ in range(count)]
        mix.append(source(number, lengths, files=2, weight=weighted and 3 - number, epochs=1 + 3 * (number == 1)))
    return Recipe(mix, pack_size=16, open_bins=3, shuffle=2, take=weighted and "sample")


def contents(folder):
    return files_in(folder) | {"rejects": Path("rejects.jsonl").read_bytes()}


@pytest.mark.parametrize(
    ("weighted", "options"),
    [
        (True, {}),
        (None, {"max_tokens": 300}),
        (True, {"max_tokens": 160, "shard": "1/2"}),
        (None, {"format": "megatron", "overlong": "split"}),
        (True, {"max_tokens": 170, "format": "parquet"}),
        (None, {"shard": "1/2"}),
    ],
)
def test_stopping_anywhere_and_cutting_batches_anywhere_changes_no_byte(weighted, options, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    recipe = untidy(weighted)
    options = {"validation": 0.3, "part_bins": 3, "rejects": "rejects.jsonl", **options}
    with monkeypatch.context() as patch:
        read_in_batches_of(1000, patch)
        stats = stream.pack_to_folder_sync(recipe, "whole", **options)
    expected = contents("whole")
    assert stats.records_dropped and "validation" in " ".join(expected)
    for stops in itertools.count():
        turns = itertools.count(-stops)
        try:
            assert FolderRun(recipe, "out", lambda _, turns=turns: next(turns) > 2, **options).result() == stats
            break
        except Stopped:
            pass
    assert stops > 2 and contents("out") == expected
    os.utime("s1/0.jsonl", (1, 1))
    assert (stream.pack_to_folder_sync(recipe, "out", **options), contents("out")) == (stats, expected)


@pytest.mark.parametrize(("weighted", "budget"), [(True, None), (None, None), (True, 205)])
def test_a_state_saved_after_any_bin_goes_on_with_the_next(weighted, budget):
    recipe = untidy(weighted)
    expected, state, found = rows(stream.pack(recipe, max_tokens=budget)), {}, []
    while len(found) <= len(expected):
        with stream.pack(recipe, max_tokens=budget) as run:
            run.load_state_dict(json.loads(json.dumps(state)))
            if not (more := rows(itertools.islice(run, 3))):
                break
            found, state = found + more, run.state_dict()
    assert found == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mix: [mix[0], source(1, [4] * 30, weight=2)], "weight of 's1' was 1 and is now 2"),
        (lambda mix: [mix[0], source(1, [4] * 30, weight=1, overlong="drop")], "overlong of 's1' was not set"),
        (lambda mix: mix[::-1], "its sources were s0, s1 and are now s1, s0"),
        (lambda mix: [mix[0], source(1, [4] * 31, weight=1)], "s1/0.jsonl had"),
        (lambda mix: Path("s1/new.jsonl").touch() or mix, "differ"),
    ],
)
def test_a_changed_recipe_is_refused(change, message):
    mix = [source(0, [4] * 30, weight=1), source(1, [4] * 30, weight=1)]
    stream.pack_to_folder_sync(Recipe(mix), "out", pack_size=8, max_tokens=80)
    with pytest.raises(stream.ResumeError, match=message):
        stream.pack_to_folder_sync(Recipe(change(mix)), "out", pack_size=8, max_tokens=80)
    with pytest.raises(stream.ResumeError, match="recipe changed"):
        stream.pack_to_folder_sync(["s0", "s1"], "out", pack_size=8, max_tokens=80)


def test_a_source_is_read_only_as_far_as_the_mix_needs_it():
    drawn = itertools.count()
    rare = ({"input_ids": [next(drawn)] * 50} for _ in itertools.count())
    mix = [
        RecipeSource("rare", rare, weight=1),
        RecipeSource("usual", itertools.repeat({"input_ids": [1] * 50}), weight=999),
    ]
    assert order(Recipe(mix), max_tokens=500_000)[1].by_source["rare"].records_read == 10
    assert next(drawn) < 2000
