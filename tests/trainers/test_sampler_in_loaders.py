"""`BinSampler` under the loaders of torch, torchdata and accelerate, which prefetch and divide."""

from itertools import islice

import pytest
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from trainer_kit import make_records, pack_folder

import stream
from stream.torch import collate

STEPS = 5  # In an epoch, of four bins each.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """23 bins, each of the one record with its own number."""
    options = {"max_sequences": 1, "strategy": "sequential"}
    return stream.BinDataset(pack_folder(make_records(23), tmp_path_factory.mktemp("packed"), **options))


def loader_of(data, kind=DataLoader, workers=0, batch_size=4, **place):
    order = stream.BinSampler(data, global_batch=4, **place)
    return order, kind(data, batch_size, sampler=order, collate_fn=collate, num_workers=workers)


def steps_in(batches):
    return [sorted(batch["input_ids"][batch["position_ids"] == 0].tolist()) for batch in batches]


def expected(data, first, last):
    return [sorted(stream.BinSampler(data, global_batch=4).bins_of_step(step)) for step in range(first, last)]


def test_under_workers_the_state_needs_a_count(data):
    order, loader = loader_of(data, workers=2)
    assert steps_in(islice(loader, 2)) == expected(data, 0, 2)
    with pytest.raises(stream.SettingsError, match="ahead of training"):
        order.state_dict()
    again, loader = loader_of(data, workers=2)
    again.load_state_dict(order.state_dict(step=2))
    assert steps_in(loader) == expected(data, 2, STEPS)


def test_without_workers_the_sampler_knows_its_place(data):
    order, loader = loader_of(data)
    list(islice(loader, 2))
    assert order.state_dict() == order.state_dict(step=2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("taken", "next_epoch"), [(2, 1), (STEPS, 1), (STEPS, 2), (STEPS + 1, 1), (STEPS + 1, 2)], ids=str
)
def test_a_stateful_loader_resumes_on_fewer_ranks(data, workers, taken, next_epoch):
    """The state is from within epoch 1, from its last step, or from after its loop."""
    order, loader = loader_of(data, StatefulDataLoader, workers, 2, rank=1, world_size=2)
    order.set_epoch(1)
    done = STEPS + len(list(islice(loader, taken)))
    state, seen = loader.state_dict(), []
    order, loader = loader_of(data, StatefulDataLoader, workers)
    loader.load_state_dict(state)
    for epoch in range(next_epoch, 3):
        order.set_epoch(epoch)
        seen += steps_in(loader)
    assert seen == expected(data, done, 3 * STEPS)


def test_a_stateful_loader_remembers_the_epoch_and_refuses_an_earlier_one(data):
    order, loader = loader_of(data, StatefulDataLoader)
    order.set_epoch(1)
    next(iter(loader))
    state = loader.state_dict()
    order, loader = loader_of(data, StatefulDataLoader)
    loader.load_state_dict(state)
    assert steps_in(loader) == expected(data, STEPS + 1, 2 * STEPS)
    loader.load_state_dict(state)
    order.set_epoch(1)
    order.seek(step=0)
    order.set_epoch(0)
    with pytest.raises(stream.ResumeError, match=r"resumed in epoch 1.*save the epoch"):
        list(loader)


@pytest.mark.parametrize("step", [0, 2, STEPS, STEPS + 2])
def test_accelerate_deals_out_the_same_steps(data, monkeypatch, step):
    monkeypatch.setenv("WORLD_SIZE", "2")
    ranks = [[], []]
    for rank, seen in enumerate(ranks):
        order, loader = loader_of(data, batch_size=2)
        loader = prepare_data_loader(loader, num_processes=2, process_index=rank)
        order.seek(step=step)
        for epoch in range(order.epoch, 2):
            loader.set_epoch(epoch)
            seen += steps_in(loader)
    assert [sorted(one + other) for one, other in zip(*ranks, strict=True)] == expected(data, step, 2 * STEPS)
    with pytest.raises(stream.SettingsError, match="ahead of training"):
        order.state_dict()


def test_accelerate_may_not_divide_a_second_time(data):
    _, loader = loader_of(data, batch_size=2, rank=0, world_size=2)
    with pytest.raises(stream.SettingsError, match="leave out rank"):
        list(prepare_data_loader(loader, num_processes=2, process_index=0))


@pytest.mark.parametrize("step", [STEPS, STEPS + 2])
def test_accelerate_may_not_go_back_to_its_own_first_epoch(data, step):
    order, loader = loader_of(data)
    order.seek(step=step)
    with pytest.raises(stream.ResumeError, match="on the loader"):
        list(prepare_data_loader(loader))
