"""`BinLoader` under torchtitan's own base classes, collator and loss."""

import importlib
import json
from dataclasses import replace
from itertools import islice

import pytest
import released
import torch.distributed.checkpoint as dcp
from support import own_threads
from trainer_kit import PACK_SIZE, make_records, pack_folder, targets_in, tiny_model, unpacked_loss

import stream

RECORDS = make_records(110)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config_of(data, **settings):
    released.torchtitan("components.data.loader")
    return importlib.import_module("stream.torch.titan").BinLoader.Config(dataset=data, **settings)


@pytest.fixture
def build():
    """With the keywords of torchtitan's trainer."""
    built = []

    def build(data, rank=0, ranks=1, bins=2, context=PACK_SIZE, **settings):
        sizes = {"max_context_length": context, "num_tokens_per_microbatch": int(bins * context)}
        built.append(config_of(data, **settings).build(dp_world_size=ranks, dp_rank=rank, tokenizer=None, **sizes))
        return built[-1]

    yield build
    for loader in built:
        loader.close()
    assert not [name for name in own_threads() if "titan" in name]


def packed(folder="packed", records=RECORDS, **options):
    return stream.BinDataset(pack_folder(records, folder, **options))


def numbers_in(*microbatches):
    return sorted(n for each in microbatches for n in each.input[(each.positions == 0) & ~each.padding_mask].tolist())


def steps_of(loaders, count=None):
    return [numbers_in(*step) for step in islice(zip(*loaders, strict=True), count)]


def mix_of(bins):
    phase = stream.Phase({"a": 2, "b": 1}, bins=bins)
    return stream.BinMix({"a": "a", "b": "b"}, [phase], epochs=2)


@pytest.mark.parametrize("options", [{}, {"align": 8, "pad": True}, {"format": "bridge"}, {"format": "llama-factory"}])
def test_the_loss_is_that_of_the_records_one_by_one(build, options, monkeypatch):
    """The model is transformers', which begins a sequence where the positions do, as torchtitan's masks do."""
    losses, model, total, targets = released.torchtitan("components.loss"), tiny_model(), 0, 0
    monkeypatch.setattr(losses, "spmd_mesh_size", lambda axis: 1)
    for each in build(packed(**options), bins=3, repeat=False):
        inputs = each.to_input_dict("cpu")
        assert {value.shape for value in inputs.values()} == {(3 * PACK_SIZE,)}
        assert each.positions.max() < PACK_SIZE
        logits = model(inputs["input"][None], position_ids=inputs["positions"][None], use_cache=False).logits[0]
        total += losses.cross_entropy_loss(logits, inputs["labels"]).item()
        targets += int(each.loss_token_counts)
    assert total == pytest.approx(unpacked_loss(model, RECORDS), rel=1e-5) and targets == targets_in(RECORDS)


def test_multi_token_prediction_counts_within_each_record(build):
    records = make_records(masked=False)
    counts = sum(each.loss_token_counts for each in build(packed(records=records), repeat=False, num_mtp_layers=1))
    assert counts.tolist() == [sum(len(each["input_ids"]) - depth for each in records) for depth in (1, 2)]


def test_ranks_share_each_epoch_in_the_order_of_a_sampler(build):
    data = packed()
    order = stream.BinSampler(data, seed=5, global_batch=2)
    count = 3 * (len(data) // 2)
    firsts = [each.input_ids[each.cu_seqlens[:-1]].tolist() for each in data]
    expected = [sorted(n for index in order.bins_of_step(step) for n in firsts[index]) for step in range(count)]
    assert steps_of([build(data, rank, 2, bins=1, seed=5) for rank in (0, 1)], count) == expected


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_mix", [False, True])
def test_a_checkpoint_of_any_step_resumes_on_other_ranks(build, is_mix):
    """The state goes through the checkpoint that torchtitan uses."""
    data = packed(records=RECORDS[:8], max_sequences=1)
    if is_mix:
        packed("a", RECORDS[:60]), packed("b", RECORDS[60:])
        data = mix_of(28)
    expected = steps_of([build(data, bins=4)], 7)
    assert len(expected) == 7 and expected[:2] != expected[2:4]
    first = [build(data, rank, 2) for rank in (0, 1)]
    running = [iter(each) for each in first]
    for step in range(7):
        assert first[0].state_dict() == first[1].state_dict()
        dcp.save({"dataloader": first[0]}, checkpoint_id=f"step-{step}")
        for ranks in (1, 4):
            later = [build(data, rank, ranks, bins=4 // ranks) for rank in range(ranks)]
            for each in later:
                dcp.load({"dataloader": each}, checkpoint_id=f"step-{step}")
            assert steps_of(later, 7 - step) == expected[step:]
        assert numbers_in(*map(next, running)) == expected[step]


def test_a_mix_ends_on_all_ranks_at_once_and_a_longer_one_goes_on(build):
    packed("a", RECORDS[:60]), packed("b", RECORDS[60:])
    short = [build(mix_of(13), rank, 2) for rank in (0, 1)]
    steps = steps_of(short)
    longer = build(mix_of(24), bins=4)
    longer.load_state_dict(short[0].state_dict())
    assert len(steps) == 3 and steps + steps_of([longer]) == steps_of([build(mix_of(24), bins=4)])


def test_the_state_of_other_data_is_refused(build):
    state = build(packed()).state_dict()
    for other in (build(packed("other", RECORDS[::-1])), build(stream.BinDataset("packed"), seed=1)):
        with pytest.raises(stream.ResumeError):
            other.load_state_dict(state)


def test_the_config_is_one_that_its_validator_and_its_log_can_use():
    config = replace(config_of(data := packed()), repeat=False)
    assert json.loads(json.dumps(config.to_dict()))["dataset"] == f"BinDataset of {len(data)} bins"


PAIRS = [{"prompt": "a", "chosen": "b", "rejected": "c"}]


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        ({}, {"context": PACK_SIZE // 2}, "make that the pack size"),
        ({}, {"bins": 1.5}, "must be a multiple of max_context_length"),
        ({}, {"max_num_documents": 2}, "pack with max_sequences 1"),
        ({"loss_weights": "record"}, {}, "no place for"),
        ({"records": PAIRS, "tokenizer": "bytes", "train_on": "pairs"}, {}, "no place for"),
    ],
)
def test_what_it_would_get_wrong_is_refused(build, options, settings, cause):
    with pytest.raises(stream.SettingsError, match=cause):
        list(build(packed(**options), repeat=False, **settings))


def test_a_context_far_above_the_pack_size_is_warned_of(build, caplog):
    build(data := packed())
    assert "half" not in caplog.text
    build(data, context=2 * PACK_SIZE)
    assert "half" in caplog.text
