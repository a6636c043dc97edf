"""A function that remembers records sees each of them once, or is refused."""

import itertools
from pathlib import Path

import pytest
from inside_kit import FolderRun, Stopped, read_in_batches_of
from public_kit import written
from support import sequences, texts_of

import stream

OPTIONS = {"tokenizer": "bytes", "engine": "tokenizers", "pack_size": 8, "open_bins": 1, "part_bins": 1}
TEXTS = ["a", "b", "c", "d", "e", "e", "a", "b", "c", "f", "g", "a"]
FILTERS = """
seen, first = set(), {}
def unseen(record):
    return None if record["text"] in seen else seen.add(record["text"]) or record
def first_of_its_kind(record):
    return record if first.setdefault(record["text"], record["id"]) == record["id"] else None
def short(record):
    seen.add(record["text"])
    return record if record["text"] < "e" else None
"""


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read_in_batches_of(4, monkeypatch)
    written([{"id": number, "text": text} for number, text in enumerate(TEXTS)])
    Path("own.py").write_text(FILTERS)


def is_new():
    seen = set()
    return lambda text: text not in seen and not seen.add(text)


def as_prepare():
    check = is_new()
    return {"prepare": lambda record: record if check(record["text"]) else None}


def as_transform():
    check = is_new()
    return {"transform": lambda batch: batch.filter(check, "repeat")}


def from_file(name):
    return lambda: {"prepare": f"own.py:{name}"}


def interrupted(**options):
    with pytest.raises(Stopped):
        FolderRun("in.jsonl", "out", lambda stats: stats.records_read, **OPTIONS | options).result()


def stored():
    return "".join(sorted(chr(ids[0]) for ids in sequences(stream.BinReader("out", allow_unfinished=True))))


REMEMBERING = [as_prepare, as_transform, from_file("unseen"), from_file("first_of_its_kind")]


@pytest.mark.parametrize("make", REMEMBERING)
def test_a_filter_of_duplicates_works_in_one_pass_and_cannot_resume(make):
    assert texts_of("in.jsonl", **make()) == list("abcdefg")
    interrupted(**make())
    for _ in range(2):
        with pytest.raises(stream.SettingsError, match=r"remembers.*going on from an earlier run"):
            stream.pack_to_folder_sync("in.jsonl", "out", **OPTIONS | make())
    assert set(stored()) <= set("abcd") and len(set(stored())) == len(stored())


@pytest.mark.parametrize("make", REMEMBERING[:3])
def test_a_filter_of_duplicates_is_refused_in_shards_and_epochs(make):
    with pytest.raises(stream.SettingsError, match=r"remembers.*shards"):
        texts_of("in.jsonl", shard="1/2", **make())
    with pytest.raises(stream.SettingsError, match=r"remembers.*epochs"):
        texts_of(stream.Recipe([stream.RecipeSource("a", "in.jsonl", epochs=2)]), **make())


def test_a_function_whose_memory_changes_nothing_resumes():
    interrupted(prepare="own.py:short")
    stream.pack_to_folder_sync("in.jsonl", "out", prepare="own.py:short", **OPTIONS)
    assert stored() == "aaabbccd"


@pytest.mark.parametrize("in_recipe", [False, True])
@pytest.mark.parametrize("source", ["in.jsonl", [{"id": number} for number in range(12)]], ids=["file", "list"])
def test_a_function_sees_each_record_once_and_in_order(source, in_recipe):
    seen, numbers = [], itertools.count()

    def prepare(record):
        seen.append(record["id"])
        return {"text": str(next(numbers))} if record["id"] > 5 else None

    if in_recipe:
        texts = texts_of(stream.Recipe([stream.RecipeSource("a", source, prepare=prepare)]))
    else:
        texts = texts_of(source, prepare=prepare)
    assert (seen, texts) == (list(range(12)), list("012345"))
