"""Files as people have them give the conversations that they hold."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from input_samples import FIRST, LIST_FILES, PAIRS, SECOND, TURNS, WHOLE
from public_kit import assistant, chat, manifest_of, options_of, packed, shown, user
from support import jsonl

import stream


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sheet(rows):
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return "in.csv"


@pytest.mark.parametrize("name", LIST_FILES)
def test_a_list_is_a_conversation_or_holds_the_records(name):
    content, expected = LIST_FILES[name]
    Path("in").write_bytes(content)
    assert packed("in").shown() == expected


@pytest.mark.parametrize(("name", "more"), [("in.json", {}), ("in.jsonl", {"id": 1})])
def test_lists_of_pairs_whose_name_speaks_against_their_look_may_be_either(name, more):
    Path(name).write_bytes(jsonl([[pair | more for pair in PAIRS]] * 2))
    with pytest.raises(stream.DataError, match=r"shape='messages'.*shape='completion'"):
        packed(name)
    assert packed(name, shape="messages").shown() == [WHOLE] * 2
    assert packed(name, shape="completion").shown() == [FIRST, SECOND] * 2


@pytest.mark.parametrize("faulty", [{"prompt": None, "completion": "A"}, {"completion": "A"}])
def test_a_faulty_first_pair_costs_only_its_own_conversation(faulty):
    Path("in.jsonl").write_bytes(jsonl([[faulty, *PAIRS], PAIRS]))
    assert packed("in.jsonl", on_error="skip").shown() == [WHOLE]


def test_a_field_flag_makes_each_turn_a_record():
    Path("in.json").write_text(json.dumps(TURNS[:2]))
    assert packed("in.json", None, text_field="content").shown() == ["«A hill?¶»", "«Brocken.¶»"]


def test_pairs_may_repeat_their_system_text():
    pairs = [{"system": "S", "input": pair["prompt"], "output": pair["completion"]} for pair in PAIRS]
    assert shown({"conversation": pairs}) == "system: S¶\n" + WHOLE


@pytest.mark.parametrize(
    "keys", ["question answer", "query response", "input output", "instruction response", "prompt generation"]
)
def test_a_question_and_its_answer_are_read_from_any_file(keys):
    names = [*keys.split(), "label"]
    rows = [["Half of 8?", 4, True], ["Half of 6?", 5, False]]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    pq.write_table(pa.Table.from_pylist(records), "in.parquet")
    for source in records, "in.parquet", sheet([["My sums"], [name.title() for name in names], *rows]):
        assert packed(source).shown() == ["user: Half of 8?¶\nassistant: «4¶»\n"]


@pytest.mark.parametrize(
    ("record", "options"),
    [({"text": "a"}, {}), (chat(*TURNS), {}), (PAIRS[0], {}), ({"chosen": TURNS}, {"train_on": "chosen"})],
)
def test_the_checksum_of_a_table_leaves_out_the_columns_of_looser_names(record, options):
    def checksum(cell):
        looser = dict.fromkeys(["question", "answer", "dialog"], cell)
        pq.write_table(pa.Table.from_pylist([record | looser]), "in.parquet")
        stream.pack_to_folder_sync("in.parquet", cell, **options_of(**options))
        return manifest_of(cell)["inputs"][0]["crc"]

    assert checksum("one") == checksum("other") != 0


@pytest.mark.parametrize("listed", [list, lambda items: np.array(items, object)], ids=["python", "numpy"])
def test_turns_as_pandas_prints_them(listed):
    call = {"name": "f", "arguments": {"names": ["a", "b"], "sure": True, "at": 2.5}}
    said = 'It\'s "array([1])",\n\\d é\x00'
    printed = call | {"arguments": call["arguments"] | {"names": listed(["a", "b"])}}
    cell = str(listed([user(said, tool_calls=None), assistant("", tool_calls=listed([printed]))]))
    assert packed(sheet([["", "messages"], [0, cell]])).shown() == [
        shown(chat(user(said), assistant("", tool_calls=[call])))
    ]


@pytest.mark.parametrize("middle", ["...", "open('x')", "{'role': 'user', 'content': '\\ud800'}", "[" * 200])
def test_printed_turns_that_are_shortened_or_no_literal_are_refused(middle):
    with pytest.raises(stream.DataError, match="not valid JSON"):
        packed(sheet([["messages"], [f"[{TURNS[0]}, {middle}, {TURNS[1]}]"]]))
