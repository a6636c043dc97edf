"""`stream.torch` in real DataLoaders, workers and process groups."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from ranks_kit import on_ranks
from support import jsonl, own_threads
from torch.utils.data import DataLoader
from trainer_kit import (
    PACK_SIZE,
    PADDINGS,
    BinTrainer,
    arguments_of,
    held_out,
    labels_of,
    make_records,
    pack_file,
    pack_folder,
    summed_loss,
    tiny_model,
    unpacked_loss,
)

import stream
from stream.torch import LiveDataset, PackedDataset, collate

RECORDS = make_records(100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """25 bins, in the parts of two shards."""
    options = {"pack_size": 256, "max_sequences": 4, "strategy": "sequential"}
    return pack_folder(RECORDS[:97], tmp_path_factory.mktemp("packed"), 2, **options)


def loader_of(dataset, workers=0, **settings):
    timeout = 60 if workers else 0
    return DataLoader(dataset, collate_fn=collate, num_workers=workers, timeout=timeout, **settings)


def numbers_in(batches):
    return [number for batch in batches for number in batch["input_ids"][batch["position_ids"] == 0].tolist()]


def test_collate_gives_what_the_collator_of_transformers_gives():
    bins = list(stream.pack(RECORDS, pack_size=PACK_SIZE))[:3]
    ours = collate(bins)
    singles = [{"input_ids": RECORDS[n]["input_ids"], "labels": labels_of(RECORDS[n])} for n in numbers_in([ours])]
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(singles)
    assert len(singles) > len(bins)
    torch.testing.assert_close(ours, dict(theirs, use_cache=False), atol=0, rtol=0)
    torch.testing.assert_close(collate(bins[0]), collate(bins[:1]))


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
@pytest.mark.parametrize(
    ("name", "attention"), [("a.jsonl", "sdpa"), ("a.parquet", "eager"), ("a.npy", "sdpa"), ("a.idx.parquet", "eager")]
)
def test_packed_loss_equals_unpacked_loss(tmp_path, name, attention, padding):
    records, model = make_records(), tiny_model(attention)
    batches = loader_of(PackedDataset(pack_file(records, tmp_path / name, **padding), seed=1), batch_size=2)
    assert summed_loss(model, batches) == pytest.approx(unpacked_loss(model, records), rel=1e-5)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_batch_needs_no_flag_to_keep_its_sequences_apart(attention):
    records, model = make_records(), tiny_model(attention).eval()
    assert model.config.use_cache
    loss = model(**collate(list(stream.pack(records, pack_size=PACK_SIZE))), num_items_in_batch=1).loss
    assert loss.item() == pytest.approx(unpacked_loss(model, records), rel=1e-5)


@pytest.mark.parametrize("spoiler", ["position_ids", "attention_mask", "use_cache"])
def test_the_loss_differs_once_attention_crosses_boundaries(spoiler):
    """The labels stay right, so attention alone makes the difference."""
    records, model = make_records(), tiny_model()
    batches, expected = list(loader_of(LiveDataset(records, pack_size=PACK_SIZE))), unpacked_loss(model, records)
    assert summed_loss(model, batches) == pytest.approx(expected, rel=1e-5)
    for batch in batches:
        ones = torch.ones_like(batch["input_ids"])
        batch[spoiler] = {"position_ids": None, "attention_mask": ones, "use_cache": True}[spoiler]
    assert summed_loss(model, batches) != pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_get_disjoint_bins_and_equally_many_batches(folder, workers):
    datasets = [PackedDataset(folder, seed=3, rank=rank, world_size=4) for rank in range(4)]
    assert {(len(each), each.left_over) for each in datasets} == {(6, 1)}
    ranks = [list(loader_of(each, workers, batch_size=2)) for each in datasets]
    assert {len(batches) for batches in ranks} == {4 if workers else 3}
    numbers = [number for batches in ranks for number in numbers_in(batches)]
    missing = set(range(97)) - set(numbers)
    assert len(numbers) == len(set(numbers))
    assert missing in [set(numbers_in([collate(each)])) for each in stream.BinReader(folder)]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_epoch_reaches_persistent_workers(folder, start):
    dataset, orders = PackedDataset(folder, seed=3), []
    loader = loader_of(dataset, 2, persistent_workers=True, multiprocessing_context=start)
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(numbers_in(loader))
        assert sorted(orders[-1]) == list(range(97))
    assert orders[0] == orders[2] != orders[1]


def test_workers_read_one_split(tmp_path):
    held = held_out(pack_folder(RECORDS, tmp_path, 2, validation=0.3))
    assert sorted(numbers_in(loader_of(PackedDataset(tmp_path, split="validation"), 2))) == sorted(held)
    assert sorted(numbers_in(loader_of(PackedDataset(tmp_path, seed=1), 2))) == sorted(set(range(100)) - held)


def test_bins_are_shuffled_across_parts_unless_the_seed_is_none(tmp_path):
    pack_folder(RECORDS, tmp_path, max_sequences=1, strategy="sequential", part_bins=50)
    assert numbers_in(loader_of(PackedDataset(tmp_path, seed=None))) == list(range(100))
    shuffled = numbers_in(loader_of(PackedDataset(tmp_path)))
    assert sorted(shuffled) == list(range(100))
    assert 15 < sum(number < 50 for number in shuffled[:50]) < 35


def test_a_pass_keeps_its_epoch(folder):
    dataset = PackedDataset(folder, seed=3)
    expected, bins = numbers_in(loader_of(dataset)), iter(dataset)
    first = next(bins)
    dataset.set_epoch(1)
    assert numbers_in(map(collate, [first, *bins])) == expected


def train_under_ddp(make_dataset, location, workers):
    torch.distributed.init_process_group("gloo")
    model, steps = torch.nn.parallel.DistributedDataParallel(tiny_model()), []
    for batch in loader_of(make_dataset(location), workers, batch_size=2):
        model(**batch).loss.backward()
        steps.append(numbers_in([batch]))
    assert not own_threads()
    Path(f"{torch.distributed.get_rank()}.json").write_text(json.dumps(steps))
    torch.distributed.barrier()


def live(location):
    return LiveDataset(location, pack_size=PACK_SIZE, max_sequences=1)


@pytest.mark.parametrize(("kind", "workers"), [(PackedDataset, 2), (live, 0), (live, 2)])
def test_two_ranks_under_ddp_end_together(tmp_path, file, kind, workers):
    """A bin is one record. Every other record is empty, so that shards of the source would be far from equal."""
    records = [each for record in RECORDS[:41] for each in (record, {"input_ids": []})]
    source = file(jsonl(records), "records.jsonl")
    location = source if kind is live else pack_folder(source, tmp_path / "packed", max_sequences=1)
    assert on_ranks(2, tmp_path, train_under_ddp, kind, location, workers) == [0, 0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert len(first) == len(second)
    numbers = [number for step in first + second for number in step]
    assert len(numbers) == len(set(numbers)) == 40


def test_spawned_live_workers_hold_each_record_once(file):
    dataset = LiveDataset(file(jsonl(RECORDS), "records.jsonl"), pack_size=PACK_SIZE)
    assert sorted(numbers_in(loader_of(dataset, 2, multiprocessing_context="spawn"))) == list(range(100))


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (RECORDS, {"prepare": dict}),
        (RECORDS, {"max_wait": 0}),
        (stream.Recipe([stream.RecipeSource("one", RECORDS, prepare=dict)]), {}),
    ],
)
def test_ranks_whose_bins_might_differ_have_their_own_records_and_fail_at_their_end(source, options):
    bins = []
    for rank in range(2):
        with pytest.raises(stream.DataError, match=f"rank {rank} has run out"):
            bins.extend(LiveDataset(source, rank=rank, world_size=2, pack_size=PACK_SIZE, **options))
    assert sorted(numbers_in([collate(bins)])) == list(range(100))


def refusals_under_trainers(folder):
    for kind in (transformers.Trainer, BinTrainer):
        for settings in ({}, {"dataloader_num_workers": 1}):
            for dispatch in (None, False):
                config = {"dispatch_batches": dispatch}
                arguments = arguments_of("run", max_steps=1, ddp_backend="gloo", accelerator_config=config, **settings)
                for dataset in (PackedDataset(folder), LiveDataset(RECORDS, pack_size=PACK_SIZE)):
                    with pytest.raises(stream.SettingsError, match="use BinDataset"):
                        kind(tiny_model(), arguments, data_collator=collate, train_dataset=dataset).train()
    torch.distributed.barrier()


def test_on_two_ranks_they_refuse_to_run_under_a_trainer(folder, tmp_path):
    assert on_ranks(2, tmp_path, refusals_under_trainers, folder) == [0, 0]


@pytest.mark.parametrize("engine", ["tokenizers", "auto"])
def test_workers_tokenize_after_the_parent_has(tmp_path, monkeypatch, engine):
    """A regex that fastokens does not know, on long texts, makes it use the pool that a fork breaks."""
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    texts = [f"text number {number} " * (20_000 if number < 2 else 3) for number in range(500)]
    tokenizer, steps = tokenizers.ByteLevelBPETokenizer(), tokenizers.pre_tokenizers
    words = steps.Split(tokenizers.Regex(r" ?\p{L}{1,9}|\s+(?!\S)|\s+|[^\s\p{L}]"), "isolated")
    tokenizer.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.train_from_iterator(texts, vocab_size=300, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    options = {"tokenizer": tmp_path / "tokenizer.json", "engine": engine, "no_eos": True, "pack_size": 4096}
    dataset = LiveDataset([{"text": text} for text in texts], **options)
    expected = sorted(token for each in tokenizer.encode_batch(texts) for token in each.ids)
    for loader in (loader_of(dataset), loader_of(dataset, 2, multiprocessing_context="fork")):
        assert sorted(token for batch in loader for token in batch["input_ids"][0].tolist()) == expected


@pytest.mark.parametrize(
    ("source", "options", "complaint"),
    [
        (iter(RECORDS), {}, "num_workers=0"),
        ("-", {}, "num_workers=0"),
        (RECORDS, {"rejects": os.devnull}, "rejects"),
    ],
)
def test_workers_refuse_what_they_cannot_share(monkeypatch, source, options, complaint):
    """No real workers here: a DataLoader that has raised is slow to shut them down."""
    monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda: SimpleNamespace(id=0, num_workers=2))
    with pytest.raises(stream.SettingsError, match=complaint):
        list(LiveDataset(source, pack_size=PACK_SIZE, **options))


def test_an_unclear_rank_is_refused(folder, monkeypatch):
    with pytest.raises(stream.SettingsError, match="not 1 of None"):
        PackedDataset(folder, rank=1)
    with pytest.raises(stream.SettingsError, match="not 2 of 2"):
        LiveDataset(RECORDS, rank=2, world_size=2, pack_size=PACK_SIZE)
    with pytest.raises(stream.SettingsError, match="shard"):
        LiveDataset(RECORDS, shard="0/2", pack_size=PACK_SIZE)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(stream.SettingsError, match="init_process_group"):
        PackedDataset(folder)
