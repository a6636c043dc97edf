"""`--prepare`, from a file and as a function."""

import json
from pathlib import Path

import pytest
from public_kit import packed, stop_after, written
from support import imported, jsonl, run, texts_of

import stream

BYTES = {"tokenizer": "bytes", "engine": "tokenizers", "pack_size": 64}
FLAGS = "--tokenizer=bytes", "--engine=tokenizers", "--pack-size=64", "--prepare=my.py:prepare"
RECORDS = [{"body": "a", "score": 0}, {"body": "b", "score": 1}, {"body": "c"}, {"body": "d", "score": 1}]
SCORED = 'return {"text": record["body"]} if record["score"] else None'


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(RECORDS)


def function(body, top="import sys"):
    Path("my.py").write_text(f"{top}\ndef prepare(record):\n    {body}\n")
    return "my.py:prepare"


def test_rejects_and_sources_keep_their_lines():
    Path("in.jsonl").write_bytes(b"\n" + jsonl(RECORDS) + b"{oops\n")
    [row] = stream.pack("in.jsonl", prepare=function(SCORED), on_error="skip", rejects="r.jsonl", **BYTES)
    assert [each.line for each in row.sources] == [3, 5]
    rejects = [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()]
    assert [(each["line"], each["reason"]) for each in rejects] == [
        (2, "prepare"),
        (4, "prepare-error"),
        (6, "bad-json"),
    ]


def test_it_sees_every_column_of_parquet():
    arrow, parquet = imported("pyarrow"), imported("pyarrow.parquet")
    parquet.write_table(arrow.table({"text": ["x", "y"], "body": ["a", "b"], "score": [0.0, 0.5]}), "in.parquet")
    assert texts_of("in.parquet", prepare=function(SCORED)) == ["b"]


@pytest.mark.parametrize("files", [1, 2, 4])
def test_shards_agree_on_the_shape_of_the_prepared_record(files):
    def prepare(record):
        return {"prompt": "p", "completion": record["text"]} if record["text"] != "0" else None

    records = [{"text": str(number)} for number in range(8)]
    paths = [written(records[each::files], f"{each}.jsonl") for each in range(files)]
    shown = [text for shard in (0, 1) for text in packed(paths, None, prepare=prepare, shard=(shard, 2)).shown()]
    assert sorted(shown) == [f"p«{number}¶»" for number in range(1, 8)]


def test_a_changed_file_cannot_resume():
    options = BYTES | {"prepare": function(SCORED)}
    stop_after(2, RECORDS, "out", **options)
    function(SCORED.replace('record["score"]', "True"))
    with pytest.raises(stream.ResumeError, match="prepare was"):
        stream.pack_to_folder_sync(RECORDS, "out", **options)


def test_a_run_goes_past_a_record_that_raises_once_it_may_skip():
    function(SCORED)
    failed = run("pack", "in.jsonl", *FLAGS, "--out-dir=out")
    assert failed.returncode == 1
    [line] = failed.stderr.decode().splitlines()
    assert "in.jsonl: line 3: my.py line 3 raised KeyError: 'score'" in line
    assert run("pack", "in.jsonl", *FLAGS, "--out-dir=out", "--on-error=skip").returncode == 0
    assert [each.input_ids.tolist() for each in stream.BinReader("out")] == [[ord("b"), 256, ord("d"), 256]]


@pytest.mark.parametrize(
    ("body", "top", "status", "message"),
    [
        ("sys.exit(0)", "import sys", 1, "in.jsonl: line 1: my.py line 3 raised SystemExit: 0"),
        ("open('missing')", "", 1, "in.jsonl: line 1: my.py line 3 raised FileNotFoundError"),
        ("return recrod", "", 1, "in.jsonl: line 1: my.py line 3 raised NameError"),
        ("return record['body']", "", 2, "in.jsonl: line 1: the function of --prepare must return a dict or None"),
        ("pass", "raise SystemExit", 2, "--prepare: my.py line 1 raised SystemExit"),
        ("return (", "", 2, "--prepare: my.py raised SyntaxError"),
    ],
)
def test_a_fault_of_the_function_is_one_line_and_is_never_skipped(body, top, status, message):
    function(body, top)
    result = run("pack", "in.jsonl", *FLAGS, "--on-error=skip")
    [line] = result.stderr.decode().splitlines()
    assert message in line
    assert result.returncode == status


@pytest.mark.parametrize("shard", [None, "0/2"])
def test_an_exception_from_a_python_function_comes_through_with_its_place(shard):
    with pytest.raises(KeyError) as caught:
        texts_of("in.jsonl", prepare=lambda record: record["missing"], on_error="skip", shard=shard)
    assert caught.value.__notes__ == ["while preparing in.jsonl line 1"]


def test_what_it_prints_stays_out_of_the_bins():
    function('print(record); return {"text": record["body"]}', top="print('loaded')")
    result = run("pack", "in.jsonl", *FLAGS)
    assert [json.loads(row)["seq_lengths"] for row in result.stdout.splitlines()] == [[2] * 4]
    assert b"loaded" in result.stderr


def test_a_record_that_raises_past_the_budget_does_not_count():
    source = stream.RecipeSource("a", "in.jsonl", prepare=function(SCORED))
    assert texts_of(stream.Recipe([source], max_tokens=2, take="start")) == ["b"]


def test_a_function_that_drops_repeats_keeps_the_first_record():
    body = 'return None if record["body"] in seen else seen.add(record["body"]) or {"text": record["body"]}'
    source = stream.RecipeSource("a", written(RECORDS * 2), prepare=function(body, top="seen = set()"))
    assert texts_of(stream.Recipe([source])) == ["a", "b", "c", "d"]
