"""`BinSampler` under the loaders of torch, torchdata and accelerate, which prefetch and divide."""

from itertools import islice

import pytest
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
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


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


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
    order.seek(step=0)
    order.set_epoch(0)
    with pytest.raises(stream.ResumeError, match=r"resumed in epoch 1.*save the epoch"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_place_chosen_after_loading_a_stateful_loader_is_not_lost(data, workers):
    order, loader = loader_of(data, StatefulDataLoader, workers)
    next(iter(loader))
    order.finish_step()
    loaders, samplers = loader.state_dict(), order.state_dict()

    order, loader = loader_of(data, StatefulDataLoader, workers)
    loader.load_state_dict(loaders)
    with pytest.raises(stream.ResumeError, match="a number alone"):
        order.seek(step=3)
    order.load_state_dict(samplers)
    assert steps_in(loader) == expected(data, 1, STEPS)

    order.seek(step=3)
    assert steps_in(loader) == expected(data, 3, STEPS)
    loader.load_state_dict(loaders)
    order.seek(step=3)
    with pytest.raises(stream.ResumeError, match="another place"):
        list(loader)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_batches_that_come_out_of_order_are_refused(data, kind):
    with pytest.raises(stream.SettingsError, match="in_order=False"):
        list(kind(data, sampler=stream.BinSampler(data), collate_fn=collate, num_workers=2, in_order=False))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader, "accelerate"])
def test_a_batch_size_that_was_meant_for_fewer_ranks_is_refused(data, kind):
    if kind == "accelerate":
        loader = prepare_data_loader(loader_of(data)[1], num_processes=2, process_index=0)
    else:
        _, loader = loader_of(data, kind, rank=0, world_size=2)
    with pytest.raises(stream.SettingsError, match="makes 8 bins"):
        list(loader)


def test_accelerate_saves_no_checkpoint_without_the_place(data, accelerator, tmp_path):
    order, loader = loader_of(data)
    next(iter(accelerator.prepare(loader)))
    with pytest.raises(stream.SettingsError, match="register_for_checkpointing"):
        accelerator.save_state(tmp_path)
    accelerator.register_for_checkpointing(order)
    with pytest.raises(stream.SettingsError, match="finish_step"):
        accelerator.save_state(tmp_path)
    order.finish_step()
    accelerator.save_state(tmp_path)

    again = Accelerator(cpu=True)
    order, loader = loader_of(data)
    loader = again.prepare(loader)
    again.register_for_checkpointing(order)
    again.load_state(tmp_path)
    with pytest.raises(stream.SettingsError, match="skip_first_batches"):
        list(skip_first_batches(loader, 1))
    assert steps_in(loader) == expected(data, 1, STEPS)


def test_a_program_may_save_the_place_beside_accelerates_checkpoint(data, accelerator, tmp_path):
    order, loader = loader_of(data)
    next(iter(accelerator.prepare(loader)))
    order.state_dict(step=1)
    assert list(accelerator.save_state(tmp_path).iterdir())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("option", ["use_stateful_dataloader", "dispatch_batches"])
def test_accelerates_other_loaders_are_refused(data, option, workers):
    with pytest.raises(stream.SettingsError, match=option):
        list(prepare_data_loader(loader_of(data, workers=workers)[1], put_on_device=True, **{option: True}))


@pytest.mark.parametrize("step", [0, 2, STEPS, STEPS + 2])
def test_accelerate_deals_out_the_same_steps(data, monkeypatch, step):
    monkeypatch.setenv("WORLD_SIZE", "2")
    ranks = [[], []]
    for rank, seen in enumerate(ranks):
        order, loader = loader_of(data, batch_size=2)
        loader = prepare_data_loader(loader, num_processes=2, process_index=rank)
        order.load_state_dict(order.state_dict(step=step))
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
    order.load_state_dict(order.state_dict(step=step))
    with pytest.raises(stream.ResumeError, match="on the loader"):
        list(prepare_data_loader(loader))
