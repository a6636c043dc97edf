"""A refusal's suggestion is followed here, and works."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
from public_kit import TEMPLATE, assistant, user
from support import jsonl, of_lengths, run

from stream.cli.commands import streampack

PACK = ["pack", "--tokenizer", "bytes", "--pack-size", 999]


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"id": "1", "content": "the longest words"}, "--text-field 'content'"),
        ({"doc": {"title": "a long title", "text": "a"}}, "--text-field 'doc.text'"),
        ({"Question": "q", "Answer": "a"}, "--prompt-field 'Question' --completion-field 'Answer'"),
        ({"prompt": "q", "response": "a"}, "--prompt-field 'prompt' --completion-field 'response'"),
        ({"id": "1", "talk": json.dumps([user("q"), assistant("a")])}, "--messages-field 'talk'"),
        ({"data": {"dialogue": [user("q"), assistant("a")]}}, "--messages-field 'data.dialogue'"),
    ],
)
def test_an_unknown_schema(file, record, flags):
    path = file(json.dumps(record).encode())
    assert f"try {flags}" in run(*PACK, path).stderr.decode()
    assert run(*PACK, path, "--chat-template", file(TEMPLATE.encode(), "t"), *shlex.split(flags)).returncode == 0


@pytest.mark.parametrize(
    ("document", "query"),
    [
        ({"version": "1.0", "data": [{"text": "a"}, {"text": "b"}]}, ".data[]"),
        ({"data": [{"text": "a"}, {"text": "b"}], "meta": {"source": "a crawl", "about": "my own set"}}, ".data[]"),
        ({"my rows": ["a", "b"]}, '{text: .["my rows"][]}'),
        ({"train": [{"text": "a"}, {"text": "b"}], "test": [{"text": "c" * 99}]}, ".train[]"),
        ({"1": {"text": "a"}, "2": {"text": "b"}}, ".[]"),
    ],
)
def test_records_under_one_key(file, document, query):
    path = file(json.dumps(document, indent=2).encode())
    command = shlex.split(re.search(r"jq -c '.*'", run(*PACK, path).stderr.decode())[0])
    assert command[2] == query
    if shutil.which("jq"):
        unwrapped = subprocess.check_output([*command, path])
        assert json.loads(run(*PACK, input=unwrapped).stdout)["input_ids"] == [97, 256, 98, 256]


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
@pytest.mark.parametrize(
    ("document", "records"),
    [
        ({"q": {"0": "a", "1": "b"}, "a": {"0": "c", "1": None}}, [{"q": "a", "a": "c"}, {"q": "b", "a": None}]),
        ({"text": {"0": "a", "1": "b"}}, [{"text": "a"}, {"text": "b"}]),
        (
            {"columns": ["q", 1], "index": [0, 1], "data": [["a", 2], ["b", 3]]},
            [{"q": "a", "1": 2}, {"q": "b", "1": 3}],
        ),
        ({"q": ["a", "b"], "n": [1, 2]}, [{"q": "a", "n": 1}, {"q": "b", "n": 2}]),
        ([user("q"), assistant("a")], [{"messages": [user("q"), assistant("a")]}]),
    ],
)
def test_a_table_by_columns_and_a_bare_list_of_turns(file, document, records):
    path = file(json.dumps(document).encode())
    command = shlex.split(re.search(r"jq -c '.*'", run(*PACK, path).stderr.decode())[0])
    assert list(map(json.loads, subprocess.check_output([*command, path]).splitlines())) == records


def test_turns_as_python_prints_them_are_not_offered_as_a_text(file):
    said = run(*PACK, file(jsonl([{"dialog": str([user("q"), assistant("a")])}]))).stderr
    assert b"as Python prints them" in said and b"--text-field" not in said


def test_the_id_of_a_dataset_on_the_hub(tmp_path):
    assert b"write hf://datasets/openai/gsm8k," in run(*PACK, "openai/gsm8k", cwd=tmp_path).stderr
    (tmp_path / "data").mkdir()
    for mistyped in ("data/tarin", "dtaa/train.jsonl"):
        assert b"hf://" not in run(*PACK, mistyped, cwd=tmp_path).stderr


@pytest.mark.parametrize(("name", "way"), [("tokenizer.model", b"AutoTokenizer"), ("tekken.json", b"convert_tekken")])
def test_a_tokenizer_of_another_format(file, saved, name, way):
    path = file(b"{}", name)
    for given in (path, path.parent):
        assert way in run(*PACK, "--tokenizer", given).stderr
    saved()
    assert b"name the folder" in run(*PACK, "--tokenizer", path).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mix:\n\t- name: a\n", "not tabs"),
        ("seed:\xa01\nmix: []\n", "no-break space"),
        ("```yaml\nmix: []", "Markdown"),
    ],
)
def test_a_slip_in_a_recipe(file, text, cause):
    assert cause in run("pack", "--recipe", file(text.encode())).stderr.decode()


def test_the_summary_leads_with_what_was_lost():
    lines = run("pack", "--pack-size", 4, "--overlong", "drop", input=jsonl(of_lengths(4, 5))).stderr.splitlines()
    assert lines[0].startswith(b"note     1 of 2 records were dropped") and b"raise --pack-size" in lines[1]
    assert run("pack", "--pack-size", 4, input=jsonl(of_lengths(4))).stderr.startswith(b"records ")


def test_help_begins_with_the_few_flags_that_most_need_and_has_each_once():
    flags = re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", run("pack", "--help").stdout.decode())
    assert flags[:4] == ["--pack-size", "--tokenizer", "--output", "--out-dir"]
    assert sorted(flags) == sorted(each.opts[-1] for each in streampack.commands["pack"].params[1:])
