"""Packed folders mixed in phases, and a place among them."""

import itertools
import json
import os
import pickle
import random
import shutil
from collections import Counter

import pytest
from inside_kit import FolderRun, Stopped, read_in_batches_of
from support import sequences

import stream
from stream import BinMix, BinSampler, Phase, Recipe, RecipeSource

# The bins of each source, and the tokens in each of those. A bin holds 16.
SIZES = {"web": (900, 16), "code": (600, 9), "maths": (50, 12)}
MAIN, ANNEAL = {"web": 70, "code": 30}, {"web": 40, "code": 30, "maths": 30}


def packed(folder, number, bins, tokens, **options):
    records = [{"input_ids": [number * 10_000 + place] * tokens} for place in range(bins)]
    stream.pack_to_folder_sync(records, folder, **{"pack_size": 16, "part_bins": 256} | options)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("mix")
    return {name: packed(root / name, number, *size) for number, (name, size) in enumerate(SIZES.items())}


@pytest.fixture
def mix(folders):
    return BinMix(folders, [Phase(MAIN, tokens="8K"), Phase(ANNEAL, tokens=5000)], epochs={"maths": 2.6})


def known(packed):
    """A bin's source, and its number there."""
    source, number = divmod(int(packed.input_ids[0]), 10_000)
    return list(SIZES)[source], number


def test_weights_are_shares_of_real_tokens_in_every_hundred_bins(mix):
    bins, end = list(mix), mix.phases_until(len(mix))[0].bins
    assert [known(each)[0] for each in bins] == [mix.source_of(place) for place in range(len(mix))]
    for weights, tokens, own in ((MAIN, 8000, bins[:end]), (ANNEAL, 5000, bins[end:])):
        assert sum(len(each.input_ids) for each in own) == pytest.approx(tokens, abs=16)
        for start in range(len(own) - 100):
            found = Counter(known(each)[0] for each in own[start : start + 100] for _ in each.input_ids)
            assert all(abs(found[name] - found.total() * weights[name] / 100) < 2 * 16 for name in weights)


@pytest.mark.parametrize("seed", range(3))
def test_so_they_are_of_many_sources(folders, tmp_path, seed):
    rng = random.Random(seed)
    weights = {f"s{number}": rng.paretovariate(0.7) for number in range(40)}
    for name in weights:
        (tmp_path / name).symlink_to(folders["web"])
    mix = BinMix({name: tmp_path / name for name in weights}, [Phase(weights, bins=10**15)], epochs=10**15)
    start, found = rng.randrange(10**14), Counter()
    for count in range(1, 400):
        found[mix.source_of(start + count)] += 1
        assert all(abs(found[name] - count * weights[name] / sum(weights.values())) < 3 for name in weights)


def test_no_bin_comes_again_before_its_epoch_is_over(mix):
    orders = {name: [number for source, number in map(known, mix) if source == name] for name in SIZES}
    assert all(len(set(orders[name])) == len(orders[name]) > 400 for name in MAIN)
    first, second, third = (orders["maths"][start : start + 50] for start in (0, 50, 100))
    assert sorted(first) == sorted(second) == list(range(50)) and first != second and len(set(third)) == len(third) > 20
    assert sum(orders["web"][:100]) / 100 == pytest.approx(450, abs=80)


def test_the_order_is_pinned(mix, folders):
    """Saved states rely on it."""
    pinned = [("web", 202), ("code", 152), ("web", 271), ("code", 489), ("code", 296)]
    assert [known(mix[place]) for place in (0, 1, 2, 700, -1)] == pinned
    assert mix.origin_of(700) == (str(folders[pinned[3][0]]), pinned[3][1])
    assert known(BinMix(folders, mix.phases[:1], seed=1)[0]) != pinned[0]
    assert list(map(known, pickle.loads(pickle.dumps(mix)))) == list(map(known, mix))
    with pytest.raises(IndexError):
        mix[len(mix)]


def test_a_plan_that_needs_too_much_is_refused_with_the_figures(folders):
    with pytest.raises(stream.SettingsError, match=r"1,500 tokens of 'maths', which has 600: that is 2\.5 epochs"):
        BinMix(folders, [Phase(ANNEAL, tokens=2000), Phase(ANNEAL, tokens=3000)], epochs={"maths": 2})
    assert len(BinMix(folders, [Phase({"maths": 1}, tokens=300)], epochs=0.5)) == 25


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folders: Phase({"web": -1}, tokens=1), "weights must be numbers"),
        (lambda folders: Phase({"web": 0}, tokens=1), "not all 0"),
        (lambda folders: Phase(MAIN), "either tokens or bins"),
        (lambda folders: Phase(MAIN, tokens="lots"), "expected a number of tokens"),
        (lambda folders: Phase(MAIN, bins=0), "expected a number of bins"),
        (lambda folders: BinMix(folders, [Phase({"math": 1}, tokens=9)]), "did you mean 'maths'"),
        (lambda folders: BinMix(folders, [Phase(MAIN, tokens=9)], epochs={"math": 2}), "did you mean 'maths'"),
        (lambda folders: BinMix(folders, [Phase(MAIN, tokens=9)], epochs=0), "above 0"),
        (lambda folders: BinMix(folders | {"x": folders["web"]}, [Phase(MAIN, bins=1)]), "'web' and 'x' are one"),
        (lambda folders: BinMix(folders, []), "one or more Phase"),
    ],
)
def test_a_wrong_plan_is_refused(folders, make, message):
    with pytest.raises(stream.SettingsError, match=message):
        make(folders)


def test_folders_that_do_not_go_together_are_refused(folders, tmp_path, saved):
    phases = [Phase({"web": 1}, bins=1)]
    with pytest.raises(stream.SettingsError, match="pack sizes differ: 'web' has 16 and 'other' has 32"):
        BinMix({"web": folders["web"], "other": packed(tmp_path / "long", 0, 1, 5, pack_size=32)}, phases)
    for name, tokenizer in (("web", "bytes"), ("other", saved(normalizer={"type": "NFC"})[0])):
        stream.pack_to_folder_sync([{"text": "a"}], tmp_path / name, pack_size=16, tokenizer=tokenizer, no_eos=True)
    with pytest.raises(stream.SettingsError, match="tokenizers differ: 'web' has bytes"):
        BinMix({name: tmp_path / name for name in ("web", "other")}, phases)
    with pytest.raises(stream.DataError, match=r"source 'web': .* missing: 1"):
        BinMix({"web": packed(tmp_path / "half", 0, 4, 16, shard="0/2")}, phases)


def test_a_folder_that_grows_under_a_mix_is_noticed(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"input_ids": [ord(name)] * 4}))
    stream.pack_to_folder_sync(tmp_path / "a.jsonl", tmp_path / "out", pack_size=4)
    mix = BinMix({"web": tmp_path / "out"}, [Phase({"web": 1}, bins=1)])
    stream.pack_to_folder_sync(tmp_path / "b.jsonl", tmp_path / "out", pack_size=4, append=True)
    with pytest.raises(stream.DataError, match="had 1 bins when the mix was made, and now has 2"):
        mix[0]


def test_it_tells_what_it_holds_and_what_has_been_used(mix):
    for place in (0, 333, len(mix)):
        found = Counter(known(each)[0] for each in itertools.islice(mix, place) for _ in each.input_ids)
        assert Counter(mix.tokens_used(place)) == found
    assert str(mix).splitlines() == [
        "source       tokens       phase 1       phase 2  epochs  allowed",
        "web          14,400  5,600  70.0%  2,000  40.0%    0.53        1",
        "code          5,400  2,403  30.0%  1,503  30.0%    0.72        1",
        "maths           600                1,500  30.0%    2.50      2.6",
        "all                  8,003 100.0%  5,003 100.0%",
        "ends at bin                   617         1,034",
    ]


def stopped_at(mix, step, **options):
    order = BinSampler(mix, **{"rank": 1, "world_size": 2, "global_batch": 12} | options)
    for _ in itertools.islice(order, step * 6):
        pass
    return json.loads(json.dumps(order.state_dict()))


def resumed(mix, state, world_size):
    orders = [BinSampler(mix, rank=rank, world_size=world_size, global_batch=12) for rank in range(world_size)]
    for order in orders:
        order.load_state_dict(state)
    return [index for turn in zip(*orders, strict=True) for index in turn]


def test_a_sampler_keeps_its_order_and_goes_through_it_once(mix):
    order = BinSampler(mix, seed=5, global_batch=12)
    assert list(order) == list(range(len(mix) // 12 * 12)) and order.bins_of_step(3) == list(range(36, 48))
    with pytest.raises(stream.SettingsError, match="a mix is trained on once"):
        order.set_epoch(1)
    with pytest.raises(stream.SettingsError, match="another pass over a mix"):
        list(order)


def test_another_pass_goes_on_after_the_last_step(mix):
    order = BinSampler(mix, global_batch=12)
    assert len(list(itertools.islice(order, 30))) == 30
    order.finish_step()
    assert next(iter(order)) == 12


def test_a_place_at_the_end_stays_where_it_is_on_more_ranks(folders):
    mix = BinMix(folders, [Phase(MAIN, bins=100)])
    list(one := BinSampler(mix))
    (many := BinSampler(mix, rank=3, world_size=8)).load_state_dict(one.state_dict())
    assert (list(many), many.state_dict()["consumed"]) == ([], 100)


def test_a_wrapper_keeps_the_order_or_is_refused(mix):
    class Wrapper:
        def __init__(self):
            self.data = mix

        def __len__(self):
            return len(mix)

    with pytest.raises(stream.SettingsError, match="set its attribute `viewed`"):
        BinSampler(wrapper := Wrapper())
    wrapper.viewed = mix
    assert list(BinSampler(wrapper)) == list(range(len(mix)))


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("step", [0, 20, 60, "last"])
def test_a_place_loads_into_a_mix_that_goes_on_differently(mix, folders, tmp_path, step, world_size):
    step = len(mix) // 12 if step == "last" else step
    state, place = stopped_at(mix, step), step * 12
    sources = {
        "new": packed(tmp_path / "new", 2, 60, 16),
        **folders,
        "web": shutil.copytree(folders["web"], tmp_path / "w"),
    }
    later = BinMix(sources, [*mix.phases_until(place), Phase({"new": 1, "web": 1}, bins=96)], epochs={"maths": 3})
    assert resumed(later, state, world_size) == list(range(place, place + 96))
    assert [known(later[index]) for index in range(place)] == [known(mix[index]) for index in range(place)]
    web = [known(each) for index, each in enumerate(later) if later.source_of(index) == "web"]
    assert len(set(web)) == len(web)


def test_a_finished_pass_leaves_out_no_bin_of_a_longer_mix(folders):
    order = BinSampler(BinMix(folders, [Phase(MAIN, bins=100)]), global_batch=12)
    assert len(list(order)) == 96
    assert resumed(BinMix(folders, [Phase({"code": 0.3, "web": 0.7}, bins=120)]), order.state_dict(), 2)[0] == 96


def test_a_mix_that_differs_before_the_place_is_refused(mix, folders, tmp_path):
    state, phases = stopped_at(mix, 20), mix.phases[:1]
    others = [
        BinMix(folders, phases, seed=1),
        BinMix(folders, [Phase({"web": 71, "code": 30}, tokens="8K")]),
        BinMix(folders, [Phase(MAIN, bins=239), Phase({"web": 1}, bins=100)]),
        BinMix(folders, [Phase(MAIN, bins=100)]),
        BinMix(folders | {"code": packed(tmp_path / "code", 1, *SIZES["code"], shuffle=9)}, phases),
    ]
    for other in others:
        with pytest.raises(stream.ResumeError, match="first 240 bins"):
            resumed(other, state, 1)
    plain = stream.BinDataset(folders["web"])
    for data, saved in ((plain, state), (mix, stopped_at(plain, 20))):
        with pytest.raises(stream.ResumeError):
            resumed(data, saved, 1)


def test_each_source_has_its_validation_split(tmp_path, folders, caplog):
    held = packed(tmp_path / "held", 1, 100, 16, validation=0.2)
    mix = BinMix({"web": folders["web"], "held": held}, [Phase({"held": 1}, bins=60)])
    [(name, data)] = mix.validation.items()
    assert name == "held" and 5 < len(data) < 40 and not set(map(known, data)) & set(map(known, mix))
    assert "split by different rules" in caplog.text


@pytest.mark.parametrize(("shards", "format"), [(1, "jsonl"), (2, "parquet")])
def test_a_recipes_folder_has_the_validation_split_of_each_source(tmp_path, monkeypatch, shards, format):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    read_in_batches_of(20, monkeypatch)
    sources = {"a": range(300), "b": range(10_000, 10_150)}
    recipe = Recipe(
        [RecipeSource(name, [{"input_ids": [n] * (1 + n % 7)} for n in own]) for name, own in sources.items()]
    )
    options = {"pack_size": 16, "open_bins": 2, "part_bins": 20, "validation": 0.3, "format": format}
    for shard in range(shards):
        stream.pack_to_folder_sync(recipe, tmp_path / "whole", shard=(shard, shards), **options)
        for records in (60, 130):
            with pytest.raises(Stopped):
                until = lambda stats, records=records: stats.records_read > records  # noqa: E731
                FolderRun(recipe, tmp_path / "out", until, shard=(shard, shards), **options).result()
        stream.pack_to_folder_sync(recipe, tmp_path / "out", shard=(shard, shards), **options)
    held = sequences(stream.BinDataset(tmp_path / "whole", split="validation"))
    for name, own in sources.items():
        found = sequences(stream.BinDataset(tmp_path / "out", split="validation", source=name))
        assert found == [ids for ids in held if ids[0] in own] and len(found) > 20
    with pytest.raises(stream.SettingsError, match=r"no bin of 'c' was held out, but of [ab], [ab]"):
        stream.BinDataset(tmp_path / "out", split="validation", source="c")
    with pytest.raises(stream.SettingsError, match="only the validation split of a recipe's folder"):
        stream.BinDataset(tmp_path / "out", source="a")
