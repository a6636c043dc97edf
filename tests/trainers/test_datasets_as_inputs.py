"""What `datasets`, pandas and polars hold or save is packed as its records are."""

import datasets
import pandas as pd
import polars as pl
import pytest
from public_kit import TEMPLATE, assistant, chat, user, wrapped
from support import rows, texts_of
from trainer_kit import go_offline

import stream

RECORDS = [{"text": f"text {number}"} for number in range(50)]
TEXTS = [each["text"] for each in RECORDS]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_saved_dataset_that_was_saved_again_and_mapped():
    data = datasets.Dataset.from_list(RECORDS)
    data.save_to_disk("saved", num_shards=3)
    data.save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"text": "other"})
    assert texts_of("saved") == TEXTS


def test_splits_are_packed_with_a_warning_or_chosen(caplog):
    splits = datasets.Dataset.from_list(RECORDS).train_test_split(10, shuffle=False)
    splits.save_to_disk("saved")
    assert texts_of("saved/train") == TEXTS[:40] and not caplog.text
    assert sorted(texts_of("saved")) == sorted(TEXTS) and "held-out split" in caplog.text
    assert texts_of([splits["train"], splits["test"].to_iterable_dataset()]) == TEXTS
    with pytest.raises(stream.SettingsError, match="choose one of its splits"):
        texts_of(splits)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, lambda records: pl.DataFrame(records).to_pandas()])
def test_a_data_frame_with_gaps(frame, file):
    calls = [[wrapped({"name": "f", "arguments": {key: "x"}})] for key in "ab"]
    chats = [chat(user("q"), assistant("a", tool_calls=each)) for each in calls]
    records = [chats[0] | {"system": "s", "weight": 1.0}, chats[1]]
    options = {"tokenizer": "bytes", "pack_size": 999, "chat_template": file(TEMPLATE.encode())}
    assert rows(stream.pack(frame(records), **options)) == rows(stream.pack(records, **options))
    assert texts_of([frame(RECORDS * 30), frame(RECORDS)]) == TEXTS * 31
    with pytest.raises(stream.DataError, match="record 2: field 'text' is null"):
        texts_of(frame([{"text": "a"}, {"text": None}]))
