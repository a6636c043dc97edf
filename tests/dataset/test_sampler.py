"""The order of `BinSampler`, and every way back to a place in it."""

import json
import pickle
import random
import shutil
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
from support import jsonl

import stream
from stream import BinDataset, BinSampler, ResumeError, SettingsError


class Named:
    """A dataset that says what it is, and whose bins cannot be read."""

    def __init__(self, fingerprint, size):
        self.fingerprint, self._size = fingerprint, size

    def __len__(self):
        return self._size

    def __getitem__(self, index):
        raise AssertionError


def order_of(size, epoch=0, **settings):
    sampler = BinSampler(range(size), **settings)
    sampler.set_epoch(epoch)
    return list(sampler)


def ranks_of(size, world_size, **settings):
    return [BinSampler(range(size), rank=rank, world_size=world_size, **settings) for rank in range(world_size)]


def in_turns(shares):
    return [index for turn in zip(*shares, strict=True) for index in turn]


def resumed(state, **settings):
    sampler = BinSampler(range(state["bins"]), seed=state["seed"], **settings)
    sampler.load_state_dict(json.loads(json.dumps(state)))
    return sampler


def records_of(numbers):
    return [{"input_ids": [number] * 4} for number in numbers]


def folder_of(records, path, **options):
    stream.pack_to_folder_sync(records, path, pack_size=4, strategy="sequential", **options)
    return BinDataset(path)


def test_the_order_never_changes():
    """A saved state is a place in this order."""
    assert order_of(10) == [7, 9, 4, 5, 0, 1, 6, 3, 8, 2]
    assert order_of(1000, epoch=2, seed=7)[:5] == [576, 253, 709, 418, 326]
    assert BinSampler(range(10**12), seed=-1, global_batch=2).bins_of_step(10**11) == [438804558384, 160397761599]


@pytest.mark.parametrize("size", [0, 1, 2, 3, 7, 255, 256, 257, 1023, 1024, 1025, 4097, 70_001])
def test_an_epoch_has_every_bin_once(size):
    assert sorted(order_of(size, seed=size)) == list(range(size))


def test_all_orders_of_a_few_bins_are_equally_likely():
    counts = Counter(tuple(order_of(4, seed=seed)) for seed in range(480))
    assert len(counts) == 24
    assert sum((count - 20) ** 2 / 20 for count in counts.values()) < 50  # Chi-squared, with 23 degrees of freedom.


@pytest.mark.parametrize("size", [257, 1000, 4097, 65_536])
def test_the_order_follows_neither_the_data_nor_another_order(size):
    order = order_of(size)
    for other in (range(size), order_of(size, epoch=1), order_of(size, seed=1), order[1:] + order[:1]):
        assert abs(np.corrcoef(order, other)[0, 1]) < 4 / size**0.5
    # Three sources, one after another, change places in two steps out of three.
    changes = sum(3 * one // size != 3 * other // size for one, other in pairwise(order))
    assert changes / size == pytest.approx(2 / 3, abs=2 / size**0.5)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 6, 12])
def test_steps_are_the_same_at_any_world_size(world_size):
    ranks, seen = ranks_of(59, world_size, global_batch=12), []
    assert {(len(each), each.left_over) for each in ranks} == {(48 // world_size, 11)}
    for epoch in range(2):
        for each in ranks:
            each.set_epoch(epoch)
        seen += in_turns(ranks)
    assert seen == order_of(59)[:48] + order_of(59, epoch=1)[:48]
    assert seen == [index for step in range(8) for index in ranks[-1].bins_of_step(step)]


def test_without_a_global_batch_less_than_one_turn_is_left_over():
    ranks = ranks_of(11, 4)
    assert (in_turns(ranks), ranks[0].left_over) == (order_of(11)[:8], 3)


@pytest.mark.parametrize("seed", range(30))
def test_a_run_that_is_often_resumed_on_other_ranks_sees_the_same_bins(seed):
    draw = random.Random(seed)
    size, seen, state = draw.randint(12, 50), [], None
    expected = [index for epoch in range(3) for index in order_of(size, epoch, global_batch=6)]
    while len(seen) < len(expected):
        world_size, steps = draw.choice([1, 2, 3, 6]), draw.randint(0, 4)
        ranks, shares = ranks_of(size, world_size, global_batch=6), []
        for each in ranks:
            if state:
                each.load_state_dict(state)
            if state and draw.random() < 0.5:
                each.seek(step=len(seen) // 6)
            each.set_epoch(each.epoch)
            shares.append(list(islice(each, steps * 6 // world_size)))
        seen += in_turns(shares)
        state = ranks[0].state_dict()
        assert all(each.state_dict() == state for each in ranks)
    assert seen == expected


@pytest.mark.parametrize("exhausted", [False, True])
@pytest.mark.parametrize("world_size", [1, 4])
def test_a_state_from_the_end_of_an_epoch_neither_loses_nor_repeats_one(exhausted, world_size):
    sampler = BinSampler(range(10), rank=0, world_size=world_size)
    sampler.set_epoch(2)
    list(islice(sampler, len(sampler) + exhausted))
    state = sampler.state_dict()
    assert resumed(state).epoch == 3
    assert list(resumed(state)) == order_of(10, epoch=3)
    for first in (2, 3):  # The caller's own counter may be either.
        again, seen = resumed(state), []
        for epoch in range(first, 5):
            again.set_epoch(epoch)
            seen += again
        assert seen == order_of(10, epoch=3) + order_of(10, epoch=4)


def test_a_state_of_the_second_release_loads():
    state = {"seed": 7, "bins": 1000, "epoch": 2, "consumed": 2}
    assert list(resumed(state))[:3] == list(resumed(state, global_batch=2))[:3] == [709, 418, 326]


def test_what_a_state_says_of_its_data_never_changes(tmp_path):
    data = folder_of(records_of(range(50)), tmp_path)
    assert BinSampler(list(data)).state_dict()["data"] == 209176304459901
    stored = BinDataset(Path(__file__).parents[1] / "fixtures/format-2/finished")
    assert BinSampler(stored).state_dict()["data"] == 265355839898211
    assert BinSampler(Named("web", 50)).state_dict()["data"] == 232500730328806


def test_a_resumed_sampler_keeps_its_epoch_its_place_and_its_length():
    state = BinSampler(range(20), seed=5).state_dict() | {"epoch": 3, "consumed": 8}
    sampler, rest = resumed(state), order_of(20, epoch=3, seed=5)[8:]
    assert (sampler.epoch, len(sampler), sampler.state_dict()) == (3, 20, state)
    assert next(iter(sampler)) == rest[0]  # A look at the first batch costs nothing.
    sampler.set_epoch(3)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == rest
    sampler.set_epoch(4)
    assert list(sampler) == order_of(20, epoch=4, seed=5)
    with pytest.raises(ResumeError, match="would repeat bins"):
        sampler.set_epoch(0)


def test_any_stretch_can_be_skipped():
    ranks = ranks_of(20, 3)
    for each in ranks:
        each.load_state_dict(each.state_dict())
        each.set_epoch(1)
        each.seek(consumed=7)
    assert in_turns(ranks) == order_of(20, epoch=1)[7:19]


def test_a_place_in_a_huge_order_needs_nothing_before_it():
    sampler = BinSampler(range(10**15), global_batch=4)
    sampler.load_state_dict(sampler.state_dict(consumed=10**15 - 4))
    assert list(iter(sampler)) == sampler.bins_of_step(10**15 // 4 - 1)


def test_a_state_can_be_made_for_any_place():
    sampler = BinSampler(range(22), global_batch=4)
    assert sampler.state_dict(step=7) == sampler.state_dict() | {"epoch": 1, "consumed": 8}
    assert sampler.state_dict(step=5) == sampler.state_dict(consumed=20) == sampler.state_dict(consumed=22)
    assert list(sampler) == order_of(22)[:20]


def test_a_pass_does_not_outlive_a_move():
    sampler = BinSampler(range(10))
    next(indices := iter(sampler))
    sampler.seek(consumed=0)
    with pytest.raises(SettingsError, match="leave the loop"):
        next(indices)


def test_a_forgotten_set_epoch_is_reported(caplog):
    sampler = BinSampler(range(10))
    first = list(sampler)
    assert not caplog.text
    assert list(sampler) == first
    assert "call set_epoch" in caplog.text


def test_ranks_that_would_all_get_the_same_bins_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for settings in ({}, {"rank": 0}):
        with pytest.raises(SettingsError, match="all 2 processes"):
            order_of(10, **settings)
    assert len(order_of(10, rank=0, world_size=1)) == 10


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"seed": 1}, "seed 1"), ({"bins": 11}, "11 bins"), ({"consumed": 11}, "damaged"), ({"epoch": None}, "not the")],
)
def test_the_state_of_another_order_is_refused(change, complaint):
    sampler = BinSampler(range(10))
    with pytest.raises(ResumeError, match=complaint):
        sampler.load_state_dict(sampler.state_dict() | change)


def test_the_state_of_another_global_batch_is_refused_unless_that_is_meant():
    """The first is what a program gives whose global batch follows its number of ranks."""
    state = BinSampler(range(60), rank=0, world_size=2, global_batch=4).state_dict(step=5)
    for global_batch in (2, 8, None):
        with pytest.raises(ResumeError, match=f"global_batch=4, and this sampler {global_batch}"):
            resumed(state, global_batch=global_batch)
    assert list(resumed(state | {"global_batch": 8}, global_batch=8)) == order_of(60)[20:]


@pytest.mark.parametrize("view", [lambda data: data, list, lambda data: [each.to_dict() for each in data]])
def test_a_state_loads_over_a_copy_of_its_data_and_no_other(tmp_path, view):
    records = records_of(range(50))
    state = BinSampler(view(folder_of(records, tmp_path / "one"))).state_dict(consumed=9)
    sampler = BinSampler(view(BinDataset(shutil.copytree(tmp_path / "one", tmp_path / "copy"))))
    sampler.load_state_dict(state)
    assert list(sampler) == order_of(50)[9:]
    masked = [each | {"loss_mask": [0, 0, 1, 1]} for each in records]
    for number, other in enumerate([records_of(range(1, 51)), records[::-1], masked]):
        with pytest.raises(ResumeError, match="other data"):
            BinSampler(view(folder_of(other, tmp_path / str(number)))).load_state_dict(state)


@pytest.mark.parametrize("name", ["folder", "a.jsonl", "a.jsonl.zst", "a.parquet"])
def test_one_changed_bin_makes_other_data(tmp_path, name):
    write, samplers = stream.pack_to_folder_sync if name == "folder" else stream.pack_to_file_sync, []
    for number, second in enumerate([1, 1, 999]):
        (tmp_path / str(number)).mkdir()
        write(records_of([0, second, *range(2, 500)]), path := tmp_path / str(number) / name, pack_size=4)
        samplers.append(BinSampler(BinDataset(path)))
    samplers[1].load_state_dict(samplers[0].state_dict())
    with pytest.raises(ResumeError, match="other data"):
        samplers[2].load_state_dict(samplers[0].state_dict())


def test_a_dataset_may_say_what_it_is():
    state = BinSampler(Named("web", 9)).state_dict()
    BinSampler(Named("web", 9)).load_state_dict(state)
    with pytest.raises(ResumeError, match="other data"):
        BinSampler(Named("code", 9)).load_state_dict(state)


def test_no_place_from_before_an_append_is_taken(tmp_path, file):
    first, second = (file(jsonl(records_of(range(n, n + 20))), f"{n}.jsonl") for n in (0, 20))
    state = BinSampler(folder_of([first], tmp_path / "packed"), global_batch=4).state_dict(step=3)
    grown = BinSampler(folder_of([first, second], tmp_path / "packed", append=True), global_batch=4)
    with pytest.raises(ResumeError, match=r"is of 20 bins.* has 40"):
        grown.load_state_dict(state)
    for place in ({"step": 3}, {"consumed": 12}):
        with pytest.raises(ResumeError, match="a number alone"):
            grown.seek(**place)
    grown.seek(step=0)
    assert list(grown) == order_of(40)


def test_finished_steps_give_the_place_however_far_the_loader_has_drawn():
    sampler, order = BinSampler(range(22), global_batch=4), order_of(22, global_batch=4)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        list(sampler)
        for step in range(5 * epoch + 1, 5 * epoch + 6):
            sampler.finish_step()
            again = resumed(sampler.state_dict(), global_batch=4)
            assert sampler.step == again.step == step
            assert list(islice(again, 4)) == sampler.bins_of_step(step)
    sampler.seek(step=1)
    assert list(sampler) == order[4:]
    sampler.finish_step()
    assert sampler.step == 2


def test_more_steps_than_were_drawn_are_refused():
    """As when each accumulated batch is counted."""
    sampler = BinSampler(range(22), global_batch=4)
    list(islice(sampler, 6))
    sampler.finish_step()
    for overcount in (sampler.finish_step, lambda: sampler.state_dict(step=2), lambda: sampler.state_dict(step=6)):
        with pytest.raises(SettingsError, match="more than the 6 bins"):
            overcount()


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda: BinSampler(range(9), world_size=2), "not None of 2"),
        (lambda: BinSampler(range(9), rank=2, world_size=2), "not 2 of 2"),
        (lambda: BinSampler(range(9), rank=0, world_size=2, global_batch=3), "multiple"),
        (lambda: BinSampler(range(9), global_batch=10), "only 9"),
        (lambda: BinSampler(range(9)).bins_of_step(0), "global_batch"),
        (lambda: BinSampler(range(9), global_batch=1).seek(step=-1), "no step"),
        (lambda: BinSampler(range(9)).seek(consumed=10), "one epoch"),
        (lambda: BinSampler(range(9)).seek(), "either"),
        (lambda: BinSampler(range(9)).set_epoch(-1), "negative"),
    ],
)
def test_what_cannot_be_meant_is_refused(misuse, complaint):
    with pytest.raises(SettingsError, match=complaint):
        misuse()
