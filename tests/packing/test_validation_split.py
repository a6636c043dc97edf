"""What is held out stays out: records on one subject fall on one side, and only the split's own seed moves it."""

import json
from functools import partial
from itertools import count
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from public_kit import assistant, chat, options_of, user, written
from support import sequences

import stream
from stream import Recipe, RecipeSource

FOLDERS = count()
SUBJECTS = range(60)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def held_out(source, **options):
    """The lines on the validation side."""
    folder = f"out-{next(FOLDERS)}"
    stream.pack_to_folder_sync(source, folder, **options_of(**{"validation": 0.3, "sources": True} | options))
    return {each.line for packed in stream.BinReader(folder, split="validation") for each in packed.sources}


def subjects_held_out(variants, **options):
    """`variants` gives the records on a subject, which must all be on one side."""
    records = [each for subject in SUBJECTS for each in variants(subject)]
    each = len(records) // len(SUBJECTS)
    lines = held_out(records, **options)
    subjects = {(line - 1) // each for line in lines}
    assert len(lines) == each * len(subjects) and 6 < len(subjects) < 32
    return subjects


def test_copies_that_differ_in_outer_whitespace():
    subjects_held_out(lambda n: [{"text": form.format(n)} for form in ("page {}", "page {}\n", " page {}\r\n\n")])


def test_answers_to_one_prompt_whatever_their_form():
    def pairs(n):
        return [{"system": "Be brief.", "instruction": f"Q{n}", "output": answer} for answer in "ab"]

    def chats(n):
        opening = {"role": "system", "content": "Be brief."}, user(f"Q{n}\n")
        return [chat(*opening, assistant("a")), chat(*opening, assistant("b"), user("more"), assistant("c"))]

    assert subjects_held_out(pairs, as_chat=False) == subjects_held_out(pairs) == subjects_held_out(chats)


def test_conversations_that_open_with_one_greeting():
    subjects_held_out(lambda n: [chat(assistant("Hello!"), user(f"Q{n}"), assistant(answer)) for answer in "ab"])


def test_ids_go_by_their_prompt_unless_that_is_only_a_first_token():
    subjects_held_out(lambda n: [{"input_ids": [1, 2 + n, last], "loss_mask": [0, 0, 1]} for last in (5, 6)])
    subjects_held_out(lambda n: [{"input_ids": [1, 2 + n], "loss_mask": [0, 1]}])


def test_only_its_own_seed_moves_the_split(caplog):
    lines = partial(held_out, [{"text": f"page {n}"} for n in SUBJECTS], template=None)
    assert lines() == lines(seed=1, shuffle=9) != lines(validation_seed=1)
    assert caplog.messages == []
    lines(seed=1)
    assert caplog.messages == ["seed has no effect without shuffle; see validation_seed"]


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"prepare": lambda record: {"text": record["text"]}}])
def test_a_field_decides_however_its_number_is_stored(options):
    def files(n):
        return [{"text": f"file {n} {repo!r}", "meta": {"repo": repo}} for repo in (n, str(n), float(n))]

    subjects_held_out(files, validation_by="meta.repo", **options)


def test_a_field_of_a_table_is_read_and_each_source_may_name_its_own():
    records = [{"text": f"file {n}", "repo": n // 2} for n in range(120)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    lines = held_out(records, validation_by="repo")
    assert held_out("a.parquet", validation_by="repo") == lines
    recipe = Recipe([RecipeSource("a", "a.parquet", validation_by="repo", epochs=2)])
    stream.pack_to_folder_sync(recipe, "mixed", **options_of(validation=0.3, sources=True))
    trained = sorted(each.line for packed in stream.BinReader("mixed") for each in packed.sources)
    assert trained == sorted([*set(range(1, 121)) - lines] * 2)


@pytest.mark.parametrize("odd", [{}, {"repo": None}, {"repo": " "}, {"repo": float("nan")}, {"repo": object()}])
def test_a_record_without_the_field_is_a_bad_record(odd):
    with pytest.raises(stream.DataError, match="record 2: validation_by needs a text or a number in 'repo'"):
        held_out([{"text": "a", "repo": 1}, {"text": "b"} | odd], validation_by="repo")


def test_bad_json_is_still_called_so():
    Path("in.jsonl").write_text('{"text": "a", "repo": 1}\n{"text": \n')
    with pytest.raises(stream.DataError, match="line 2: bad JSON"):
        held_out("in.jsonl", validation_by="repo")


def test_conversations_that_all_open_alike_do_not_all_vanish_from_training(caplog):
    source = written(chat(user("Hi"), assistant("Hello"), user(f"Q{n}"), assistant("a")) for n in SUBJECTS)
    outcomes = set()
    for seed in range(8):
        try:
            stream.pack_to_folder_sync(source, f"seed-{seed}", **options_of(validation=0.5, validation_seed=seed))
            outcomes.add(caplog.messages[-1].partition(",")[0])
        except stream.DataError as error:
            assert "validation_by='record'" in str(error)
            outcomes.add(str(error).partition(",")[0])
    assert outcomes == {"all 60 records were held out", "no record was held out"}
    assert 6 < len(held_out(source, validation_by="record")) < 32


def test_the_loss_share_is_that_of_the_training_split():
    short, long = ([{"input_ids": [first + n] * length} for n in range(20)] for first, length in [(0, 2), (100, 9)])
    recipe = Recipe([RecipeSource("short", short), RecipeSource("long", long)])
    stream.pack_to_folder_sync(recipe, "out", pack_size=64, validation=0.4)
    lengths = list(map(len, sequences(stream.BinReader("out"))))
    counts = json.loads(Path("out/manifest.json").read_text())["stats"]["by_source"]["short"]
    assert counts["loss_share"] == pytest.approx(2 * lengths.count(2) / sum(lengths)) != pytest.approx(2 / 11)
