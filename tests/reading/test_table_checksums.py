"""Every column of a table that bears on training counts in what a later run takes for the same file."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from inside_kit import FolderRun, Stopped, read_in_batches_of
from public_kit import options_of
from support import sequences

import stream


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read_in_batches_of(4, monkeypatch)


def write(record, name="in.parquet"):
    table = pa.Table.from_pylist([record] * 12)
    pq.write_table(table, name, compression="none", write_statistics=False)
    return name


def interrupted(**options):
    with pytest.raises(Stopped):
        FolderRun("in.parquet", "out", lambda stats: stats.records_read, **options).result()


@pytest.mark.parametrize(
    ("record", "change", "options"),
    [
        ({"prompt": "p", "chosen": "a", "rejected": "b"}, {"chosen": "c"}, {"train_on": "chosen"}),
        ({"prompt": "p", "completion": "a", "label": True}, {"label": False}, {}),
        ({"prompt": "p", "completion": "a", "reasoning": "r"}, {"reasoning": "s"}, {}),
        ({"text": "a", "id": "x"}, {"id": "y"}, {"keep": "id"}),
        ({"text": b"a"}, {"text": b"b"}, {}),
    ],
)
def test_a_run_does_not_go_on_after_a_change_to_a_column_that_it_reads(record, change, options):
    write(record)
    interrupted(**(options := options_of(**options)))
    write(record | change)
    with pytest.raises(stream.ResumeError, match="no longer holds the records"):
        stream.pack_to_folder_sync("in.parquet", "out", **options)
    write(record)
    assert stream.pack_to_folder_sync("in.parquet", "out", **options).records_packed == 12


def test_a_saved_state_goes_on_without_a_column_that_is_now_ignored():
    options = options_of(max_sequences=1)
    with stream.pack(write({"prompt": "p", "completion": "a", "label": True}), **options) as first:
        next(first)
        state = first.state_dict()
    second = stream.pack("in.parquet", ignore_fields="label", **options)
    second.load_state_dict(state)
    assert len(list(second)) == 11


def test_other_answers_to_the_same_prompts_are_appended():
    options, pair = options_of(None, train_on="chosen"), {"prompt": "p", "rejected": "r"}
    stream.pack_to_folder_sync(write(pair | {"chosen": "a"}), "out", **options)
    os.mkdir("later")
    stream.pack_to_folder_sync(write(pair | {"chosen": "b"}, "later/in.parquet"), "out", append=True, **options)
    assert sorted(sequences(stream.BinReader("out"))) == [[*b"pa", 256]] * 12 + [[*b"pb", 256]] * 12
