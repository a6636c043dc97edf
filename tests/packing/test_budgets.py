"""Weights and budgets hold, or the run fails and says why."""

import json
import os
import random
from collections import Counter
from pathlib import Path

import pytest
from inside_kit import FolderRun, Stopped, faults_in, read_in_batches_of
from support import jsonl, sequences

import stream
from stream import Recipe, RecipeSource


def source(token, lengths, masked=False, **options):
    records = [{"input_ids": [token] * n} | ({"loss_mask": [0] + [1] * (n - 1)} if masked else {}) for n in lengths]
    Path(f"{token}.jsonl").write_bytes(jsonl(records))
    return RecipeSource(f"s{token}", f"{token}.jsonl", **options)


def in_shards(recipe, shards, **options):
    for shard in range(shards):
        stream.pack_to_folder_sync(recipe, "out", shard=(shard, shards), **options)
    assert not faults_in("out")
    return Counter(token for ids in sequences(stream.BinReader("out")) for token in ids)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("pack_size", [128, 2048])
@pytest.mark.parametrize("shards", [1, 8, 16])
def test_books_get_their_share_of_a_budget_in_any_number_of_shards(shards, pack_size):
    recipe = Recipe([source(1, [1570] * 40, weight=10), source(2, [10] * 6000, weight=90)])
    tokens = in_shards(recipe, shards, pack_size=pack_size, max_tokens=30_000)
    assert tokens[1] / tokens.total() == pytest.approx(0.1, abs=0.003)
    assert 30_000 - 10 * shards <= tokens.total() <= 30_000


def test_so_do_records_that_cannot_be_cut():
    recipe = Recipe([source(1, [75] * 64, masked=True, weight=1), source(2, [10] * 6000, weight=99)])
    tokens = in_shards(recipe, 16, pack_size=128, max_tokens=30_000)
    assert tokens[1] == 300


def test_a_conversation_is_never_cut_to_meet_its_share():
    pairs = RecipeSource("pairs", [{"prompt": "Q" * 200, "completion": "A" * 200}] * 9, weight=1, train_on="all")
    texts = RecipeSource("texts", [{"text": "t" * 9}] * 999, weight=4)
    found = sequences(stream.pack(Recipe([pairs, texts]), tokenizer="bytes", pack_size=512, max_tokens=3000))
    assert {len(ids) for ids in found} == {10, 401}


def test_and_books_where_there_is_no_budget():
    recipe = Recipe([source(1, [1000] * 32, weight=10), source(2, [10] * 7200, weight=90)])
    tokens = in_shards(recipe, 16, pack_size=128)
    assert tokens[1] / tokens.total() == pytest.approx(0.1, abs=0.012)


def test_a_source_that_cannot_supply_its_share_is_named():
    recipe = Recipe([source(1, [10] * 5, weight=1, epochs=3), source(2, [10] * 90, weight=3)])
    with pytest.raises(stream.DataError) as caught:
        list(stream.pack(recipe, pack_size=64, max_tokens=1000))
    assert str(caught.value) == (
        "source 's1' is 100 tokens short of its share of max_tokens: it has 150 in 3 epochs, and needs 250; "
        "pass allow_short to end there, or start anew and raise its epochs to 5.00, lower its weight, or lower "
        "max_tokens to 600"
    )
    assert sum(map(len, sequences(stream.pack(recipe, pack_size=64, max_tokens=600)))) == 600
    assert sum(map(len, sequences(stream.pack(recipe, pack_size=64, max_tokens=1000, allow_short=True)))) == 600


@pytest.mark.parametrize(("take", "epochs", "latest"), [(None, 1, 0.07), ("start", 4, 0.26)])
def test_a_shortfall_is_known_long_before_the_source_runs_out(take, epochs, latest):
    rng = random.Random(0)
    small = source(1, [rng.randint(1, 7) for _ in range(4000)], weight=1, epochs=epochs)
    recipe = Recipe([small, source(2, [400] * 500, weight=1)], max_tokens=80_000 * epochs, take=take)
    with stream.pack(recipe, pack_size=512) as run, pytest.raises(stream.DataError, match=r"'s1' is .*tokens short"):
        list(run)
    assert run.stats.by_source["s1"].records_read < latest * 4000 * epochs


@pytest.mark.parametrize("seed", range(4))
def test_a_budget_that_a_few_huge_records_can_meet_is_met(seed):
    source(1, [3] * 3000 + [30_000])
    assert sum(map(len, sequences(stream.pack("1.jsonl", pack_size=50, max_tokens=38_000, seed=seed)))) > 37_900


@pytest.mark.parametrize("take", [None, "start"])
def test_a_folder_that_falls_short_fails_and_is_finished_when_that_is_allowed(take):
    source(1, range(1, 200))
    options = {"pack_size": 256, "open_bins": 2, "part_bins": 5, "take": take}
    with pytest.raises(stream.DataError, match="the input is 100 tokens short of max_tokens: it has 19,900"):
        stream.pack_to_folder_sync("1.jsonl", "out", max_tokens=20_000, **options)
    assert json.loads(Path("out/manifest.json").read_text())["parts"] and faults_in("out")
    options["max_tokens"] = 20_000
    assert stream.pack_to_folder_sync("1.jsonl", "out", allow_short=True, **options).tokens_short == 100
    max(Path("out").glob("part-*")).unlink()
    stream.pack_to_folder_sync("1.jsonl", "out", **options)
    assert sorted(map(len, sequences(stream.BinReader("out")))) == list(range(1, 200)) and not faults_in("out")


@pytest.mark.parametrize("records", [20, 4000])
def test_weights_without_a_budget_leave_most_of_the_data_out_only_if_asked(records):
    recipe = Recipe([source(1, [4] * records, weight=1), source(2, [4] * 9 * records, weight=1)])
    with stream.pack(recipe, pack_size=64) as run, pytest.raises(stream.DataError) as caught:
        list(run)
    assert caught.match(r"leave out about [678]\d% of the data, since the run ends when source 's1' is used up")
    assert records == 20 or run.stats.records_read < records
    assert sum(map(len, sequences(stream.pack(recipe, pack_size=64, take="sample")))) == 8 * records


@pytest.mark.parametrize("shard", ["0/1", "1/2"])
def test_a_recipe_resumes_by_any_spelling_of_its_path(shard, monkeypatch):
    os.makedirs("job/web")
    for name in ("web/a", "web/b", "code"):
        Path(f"job/{name}.jsonl").write_bytes(jsonl([{"input_ids": [n] * (n % 9)} for n in range(100)]))
    mix = [{"name": "web", "inputs": "web"}, {"name": "code", "inputs": "code.jsonl", "epochs": 2}]
    Path("job/mix.yaml").write_text(json.dumps({"pack_size": 16, "part_bins": 4, "rejects": "r.jsonl", "mix": mix}))
    whole, out, job = map(os.path.abspath, ("whole", "out", "job"))
    expected = stream.pack_to_folder_sync(stream.load_recipe("job/mix.yaml"), whole, shard=shard)
    read_in_batches_of(5, monkeypatch)
    for path, records in (("job/mix.yaml", 40), (f"{job}/mix.yaml", 80)):
        with pytest.raises(Stopped):
            FolderRun(stream.load_recipe(path), out, lambda s, n=records: s.records_read > n, shard=shard).result()
    monkeypatch.chdir(job)
    assert stream.pack_to_folder_sync(stream.load_recipe("mix.yaml"), out, shard=shard) == expected
    assert [each.read_bytes() for each in sorted(Path(out).glob("part-*"))] == [
        each.read_bytes() for each in sorted(Path(whole).glob("part-*"))
    ]
    Path("web/c.jsonl").write_bytes(jsonl([{"input_ids": [1]}]))
    with pytest.raises(stream.ResumeError, match="the input changed"):
        stream.pack_to_folder_sync(stream.load_recipe("mix.yaml"), out, shard=shard)
