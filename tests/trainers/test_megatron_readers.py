"""The readers of NeMo, Megatron-Bridge and Megatron-core get the intended inputs, labels and masks from our files."""

import json
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import released
from trainer_kit import EOS, PACK_SIZE, PADDINGS, go_offline, held_out, make_records, mask_of, pack_file, pack_folder

import stream

TOKENIZER = SimpleNamespace(eos_id=EOS)


def nemo_reader(path, align=1, **settings):
    return released.nemo_datasets().create_sft_dataset(path, TOKENIZER, seq_length=PACK_SIZE, **settings)


def bridge_reader(path, align=1, **settings):
    if path.endswith(".npy"):
        reader = released.bridge_packing("gpt_sft").GPTSFTPackedDataset
    else:
        reader = released.bridge_packing("parquet").GPTSFTPackedParquetDataset
    settings |= {"max_seq_length": PACK_SIZE, "prompt_template": "{input} {output}", "label_key": "output"}
    return reader(path, TOKENIZER, pad_seq_to_mult=align, truncation_field="input", **settings)


def batches_of(reader):
    return [reader.collate_fn([reader[row]]) for row in range(len(reader))]


def check_batches(batches, records, align=1, numbers=None):
    """Cut at the boundaries that attention will use, each stretch is one record and then padding without loss."""
    seen = []
    for batch in batches:
        key = next(key for key in ("cu_seqlens_q_padded", "cu_seqlens_q", "cu_seqlens") if key in batch)
        boundaries = sorted(set(batch[key][0].tolist()) - {-1})
        assert boundaries[0] == 0
        assert boundaries[-1] == batch["tokens"].shape[1] <= PACK_SIZE
        for start, end in pairwise(boundaries):
            names = ("tokens", "labels", "loss_mask", "position_ids")
            tokens, labels, mask, positions = (batch[name][0, start:end].tolist() for name in names)
            assert start % align == 0
            inputs = 0
            if tokens[0] != EOS:
                seen.append(tokens[0])
                record = records[tokens[0]]
                inputs = len(record["input_ids"]) - 1
                assert tokens[:inputs] == record["input_ids"][:-1]
                assert labels[:inputs] == record["input_ids"][1:]
                assert mask[:inputs] == mask_of(record)[1:]
                assert positions == list(range(end - start))
            assert set(tokens[inputs:]) <= {EOS}
            assert not any(mask[inputs:])
    assert sorted(seen) == sorted(range(len(records)) if numbers is None else numbers)


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("open_reader", "name"), [(nemo_reader, "a.npy"), (bridge_reader, "a.npy"), (bridge_reader, "a.idx.parquet")]
)
def test_inputs_labels_and_masks(tmp_path, open_reader, name, masked, padding):
    records, align = make_records(masked=masked), padding.get("align", 1)
    longest = {"input_ids": [len(records), *[7] * (PACK_SIZE - 1), EOS]}
    records.append(longest | {"loss_mask": mask_of(longest)} if masked else longest)
    batches = batches_of(open_reader(pack_file(records, tmp_path / name, sources=True, **padding), align))
    check_batches(batches, records, align)
    if padding.get("pad"):
        assert {batch["token_count"][0] for batch in batches} == {PACK_SIZE}


@pytest.mark.parametrize("pad", [False, True])
def test_bridge_tells_alignment_from_tokens(tmp_path, pad):
    records = make_records()
    for batch in batches_of(bridge_reader(pack_file(records, tmp_path / "a.idx.parquet", align=8, pad=pad), 8)):
        firsts = batch["tokens"][(batch["position_ids"] == 0) & ~batch["padding_mask"]].tolist()
        lengths = [length for length in batch["cu_seqlens_q"][0].diff().tolist() if length]
        assert lengths == [len(records[number]["input_ids"]) - 1 for number in firsts]


@pytest.mark.parametrize("shards", [1, 2])
def test_bridge_opens_a_folder(tmp_path, shards):
    records = make_records()
    folder = pack_folder(records, tmp_path / "packed", shards, format="bridge")
    specs = released.bridge_packing("config").PackedSequenceSpecs(PACK_SIZE, packed_train_data_path=folder)
    reader = bridge_reader(specs.packed_train_data_path)
    check_batches(batches_of(reader), records)
    for row in range(len(reader)):
        item = reader[row]
        reader.validate_row(row, item["input_ids"], item["loss_mask"], item["seq_boundaries"][:-1])


@pytest.mark.parametrize("shards", [1, 2])
def test_bridge_given_the_folder_trains_on_no_held_out_record(tmp_path, shards):
    records = make_records()
    folder = pack_folder(records, tmp_path / "packed", shards, format="bridge", validation=0.3)
    specs = released.bridge_packing("config").PackedSequenceSpecs(
        PACK_SIZE, packed_train_data_path=folder, packed_val_data_path=f"{folder}/validation"
    )
    held = held_out(folder)
    check_batches(batches_of(bridge_reader(specs.packed_train_data_path)), records, numbers=set(range(40)) - held)
    check_batches(batches_of(bridge_reader(specs.packed_val_data_path)), records, numbers=held)


def test_datasets_finds_both_splits_of_such_a_folder(tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path)
    folder = pack_folder(make_records(), tmp_path / "packed", format="bridge", validation=0.3)
    rows = {split: len(stream.BinReader(folder, split=split)) for split in ("train", "validation")}
    assert datasets.load_dataset(folder).num_rows == rows


def test_nemo_finds_all_of_a_split_in_its_first_file(tmp_path):
    """With so large a pack size, a part of any other format ends after 1,024 bins."""
    records = [{"input_ids": [number, 7, EOS]} for number in range(1500)]
    options = {"pack_size": 1 << 15, "max_sequences": 1, "validation": 0.1, "part_bins": None}
    folder = pack_folder(records, tmp_path / "packed", format="nemo", **options)
    train, held = (nemo_reader(f"{folder}/{name}-00000.npy") for name in ("part", "validation"))
    assert len(train) > 1024
    assert sorted(each[row]["input_ids"][0] for each in (train, held) for row in range(len(each))) == list(range(1500))


def test_nemo_reads_one_file_for_each_split(tmp_path):
    records = make_records()
    folder = pack_folder(records, tmp_path / "packed", format="nemo", validation=0.3, part_bins=None)
    settings = {"pad_cu_seqlens": True, "pad_to_max_length": True}
    settings["pack_metadata_file_path"] = f"{folder}/{PACK_SIZE}_metadata.jsonl"
    held = held_out(folder)
    for name, numbers in {"part": set(range(40)) - held, "validation": held}.items():
        check_batches(batches_of(nemo_reader(f"{folder}/{name}-00000.npy", **settings)), records, numbers=numbers)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("open_reader", [nemo_reader, bridge_reader])
def test_the_metadata_gives_every_part_one_shape(tmp_path, open_reader, shards):
    records = make_records()
    folder = Path(pack_folder(records, tmp_path / "packed", shards, format="nemo"))
    settings = {"pad_cu_seqlens": True, "pad_to_max_length": True}
    settings["pack_metadata_file_path"] = folder / f"{PACK_SIZE}_metadata.jsonl"
    batches = [batch for part in folder.glob("*.npy") for batch in batches_of(open_reader(str(part), **settings))]
    check_batches(batches, records)
    boundaries, longest = (
        ("cu_seqlens", "max_seqlen") if open_reader is nemo_reader else ("cu_seqlens_q", "max_seqlen_q")
    )
    assert len({(batch[boundaries].shape, batch[longest].item()) for batch in batches}) == 1
    assert all(batch[boundaries].diff().max() <= batch[longest] for batch in batches)


def test_rows_and_metadata_are_those_that_nemo_writes(tmp_path):
    """Given the lengths in ascending order, first fit makes NeMo's bins. No two are equal, so its shuffle is idle."""
    by_length = {len(each["input_ids"]): each for each in make_records()}
    records = [by_length[length] for length in sorted(by_length)]
    path = pack_file(records, tmp_path / "a.npy", strategy="first-fit", open_bins=0)
    utils = released.nemo_packing_utils()
    sequences, histogram = utils.create_hist(records, PACK_SIZE)
    bins, metadata = utils.create_packing_strategy(histogram, PACK_SIZE)
    ours, theirs = np.load(path, allow_pickle=True), utils.fill_packing_strategy(bins, sequences, PACK_SIZE, EOS)
    assert sorted(ours, key=lambda row: row["input_ids"]) == sorted(theirs, key=lambda row: row["input_ids"])
    assert json.loads((tmp_path / f"{PACK_SIZE}_metadata.jsonl").read_text()) == [metadata | {"file": "a.npy"}]


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(("tokenizer", "dtype"), [("bytes", np.uint16), (None, np.int32)])
def test_megatron_core_reads_our_files_and_writes_the_same(tmp_path, tokenizer, dtype, mmap):
    module, texts = released.megatron_indexed_dataset(), [f"text {number} " * (number % 7 + 1) for number in range(30)]
    sequences = [[*text.encode(), EOS if tokenizer else 2**31 - 1] for text in texts]
    records = [{"text": text} for text in texts] if tokenizer else [{"input_ids": ids} for ids in sequences]
    path = pack_file(records, tmp_path / "ours.bin", tokenizer=tokenizer)
    dataset = module.IndexedDataset(str(tmp_path / "ours"), mmap=mmap)
    assert dataset[0].dtype == dtype
    assert sorted(dataset[place].tolist() for place in range(len(dataset))) == sorted(sequences)

    builder, bins = module.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype), list(stream.BinReader(path))
    for each in bins:
        builder.add_document(each.input_ids, each.seq_lengths.tolist())
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()


def test_megatron_core_reads_each_part_of_a_folder(tmp_path):
    records = make_records(masked=False)
    folder = Path(pack_folder(records, tmp_path / "packed", 2, format="megatron"))
    parts = [released.megatron_indexed_dataset().IndexedDataset(str(p.with_suffix(""))) for p in folder.glob("*.idx")]
    read = sorted(part[place].tolist() for part in parts for place in range(len(part)))
    assert read == [each["input_ids"] for each in records]
