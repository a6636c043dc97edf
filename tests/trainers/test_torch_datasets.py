"""`stream.torch` in real DataLoaders, workers and process groups."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from torch.utils.data import DataLoader
from trainer_kit import (
    PACK_SIZE,
    PADDINGS,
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
    torch.testing.assert_close(ours, dict(theirs), atol=0, rtol=0)
    torch.testing.assert_close(collate(bins[0]), collate(bins[:1]))


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
@pytest.mark.parametrize(
    ("name", "attention"), [("a.jsonl", "sdpa"), ("a.parquet", "eager"), ("a.npy", "sdpa"), ("a.idx.parquet", "eager")]
)
def test_packed_loss_equals_unpacked_loss(tmp_path, name, attention, padding):
    records, model = make_records(), tiny_model(attention)
    batches = loader_of(PackedDataset(pack_file(records, tmp_path / name, **padding), seed=1), batch_size=2)
    assert summed_loss(model, batches) == pytest.approx(unpacked_loss(model, records), rel=1e-5)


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


def test_a_pass_keeps_its_epoch(folder):
    dataset = PackedDataset(folder, seed=3)
    expected, bins = numbers_in(loader_of(dataset)), iter(dataset)
    first = next(bins)
    dataset.set_epoch(1)
    assert numbers_in(map(collate, [first, *bins])) == expected


_RANK = """
import datetime, json, sys, torch
from stream.torch import PackedDataset, collate
rank, folder, meeting = int(sys.argv[1]), *sys.argv[2:]
torch.distributed.init_process_group("gloo", f"file://{meeting}", datetime.timedelta(seconds=60), 2, rank)
steps = []
for batch in torch.utils.data.DataLoader(PackedDataset(folder, seed=3), 5, collate_fn=collate, num_workers=2):
    torch.distributed.all_reduce(torch.ones(1))
    steps.append(batch["input_ids"][batch["position_ids"] == 0].tolist())
torch.distributed.destroy_process_group()
print(json.dumps(steps))
"""


def test_two_real_ranks_keep_in_step(folder, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-c", _RANK, rank, folder, tmp_path / "meeting"] for rank in "01"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert len(first) == len(second) == 4
    numbers = [number for step in first + second for number in step]
    assert len(numbers) == len(set(numbers)) >= 93


@pytest.mark.parametrize(("workers", "start", "world_size"), [(0, None, 2), (2, "fork", 2), (2, "spawn", 1)])
def test_live_shards_hold_each_record_once(tmp_path, workers, start, world_size):
    path = tmp_path / "records.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    numbers = []
    for rank in range(world_size):
        dataset = LiveDataset(path, rank=rank, world_size=world_size, pack_size=PACK_SIZE)
        numbers += numbers_in(loader_of(dataset, workers, multiprocessing_context=start))
    assert sorted(numbers) == list(range(100))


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
