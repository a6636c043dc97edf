"""`datasets` opens our JSONL and Parquet, and TRL's SFTTrainer trains on them as on the records one by one."""

import datasets
import pytest
import torch
from trainer_kit import (
    PADDINGS,
    go_offline,
    labels_of,
    make_records,
    pack_file,
    pack_folder,
    summed_loss,
    tiny_model,
    trainer_of,
    unpacked_loss,
)

import stream

TOLERANCE = 1e-5


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path)


def load_file(path):
    return datasets.load_dataset("parquet" if path.endswith(".parquet") else "json", data_files=path, split="train")


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", ["bins.jsonl.zst", "bins.parquet"])
def test_packed_loss_equals_unpacked_loss(tmp_path, name, masked, padding):
    records, model = make_records(masked=masked), tiny_model()
    expected = unpacked_loss(model, records)
    dataset = load_file(pack_file(records, tmp_path / name, sources=True, **padding))
    assert len(dataset) < len(records) / 2
    batches = trainer_of(model, dataset, tmp_path).get_train_dataloader()
    assert summed_loss(tiny_model(), batches) == pytest.approx(expected, rel=TOLERANCE)


def test_the_check_fails_without_boundaries(tmp_path):
    records = make_records()
    expected = unpacked_loss(tiny_model(), records)
    dataset = load_file(pack_file(records, tmp_path / "bins.jsonl"))
    joined = trainer_of(tiny_model(), dataset.remove_columns("seq_lengths"), tmp_path).get_train_dataloader()
    assert summed_loss(tiny_model(), joined) != pytest.approx(expected, rel=100 * TOLERANCE)


@pytest.mark.parametrize("name", ["bins.jsonl", "bins.parquet"])
def test_steps_on_bins_are_the_steps_on_their_records(tmp_path, name):
    """One batch holds all the data, so both runs must see the same losses and end with the same weights."""
    records = make_records()
    singles = [{"input_ids": each["input_ids"], "labels": labels_of(each)} for each in records]
    settings = {"per_device_train_batch_size": 64, "max_steps": 3, "logging_steps": 1, "optim": "sgd"}
    losses, weights = [], []
    for dataset in (load_file(pack_file(records, tmp_path / name)), datasets.Dataset.from_list(singles)):
        trainer = trainer_of(tiny_model(), dataset, tmp_path, learning_rate=0.1, **settings)
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
        weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()))
    targets = sum(sum(each["loss_mask"][1:]) for each in records)
    assert losses[0][0] == pytest.approx(unpacked_loss(tiny_model(), records) / targets, rel=TOLERANCE)
    assert losses[0][0] > losses[0][1] > losses[0][2]
    assert losses[0] == pytest.approx(losses[1], rel=TOLERANCE)
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_a_conversation_trains_on_its_assistant_turns(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    turns = [("one", "1"), ("two", "22"), ("three", "333")]
    chats = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns]
    path = pack_file(chats, tmp_path / "bins.jsonl", tokenizer="bytes", chat_template=template, pack_size=128)
    [batch] = trainer_of(tiny_model(), load_file(path), tmp_path).get_train_dataloader()
    trained = batch["labels"][batch["labels"] != -100].tolist()
    assert sorted(trained) == [*b"122333", 256, 256, 256]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_datasets_opens_a_folder(tmp_path, format, shards, streaming):
    folder = pack_folder(make_records(), tmp_path / "packed", shards, format=format)
    rows = list(datasets.load_dataset(folder, split="train", streaming=streaming))
    assert {tuple(row) for row in rows} == {("input_ids", "seq_lengths", "labels")}
    assert [row["input_ids"] for row in rows] == [each.input_ids.tolist() for each in stream.BinReader(folder)]
    assert sum(len(row["seq_lengths"]) for row in rows) == 40
