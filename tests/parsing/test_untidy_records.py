"""Records that hold more than their shape names: each thing in them is used, refused or noted."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from public_kit import assistant, chat, function, packed, template_of, user, wrapped

import stream

Q, A = user("Q"), assistant("A")
GOOD, BAD = assistant("good"), assistant("bad")
CALL = {"name": "f", "arguments": {"x": 1}}
CALLING, RESULT = assistant("", tool_calls=[CALL]), {"role": "tool", "content": "R"}
SYSTEM = {"role": "system", "content": "S"}
CALLED = '<call>f {"x": 1}</call>¶'


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("record", "context"),
    [
        (chat(Q, CALLING, RESULT, chosen=GOOD, rejected=BAD), f"user: Q¶\nassistant: {CALLED}\ntool: R¶\n"),
        (chat(Q, CALLING, RESULT, BAD, chosen=GOOD, rejected=BAD), f"user: Q¶\nassistant: {CALLED}\ntool: R¶\n"),
        (chat(Q, A, chosen=[user("More"), GOOD]), "user: Q¶\nassistant: A¶\nuser: More¶\n"),
        ({"prompt": [SYSTEM], "chosen": [SYSTEM, Q, GOOD]}, "system: S¶\nuser: Q¶\n"),
        ({"prompt": "Q", "chosen": "Qgood", "rejected": "Qbad"}, "user: Q¶\n"),
        (
            {"chosen": "\n\nHuman: Q\n\nAssistant: A\n\nHuman: More\n\nAssistant: good"},
            "user: Q¶\nassistant: A¶\nuser: More¶\n",
        ),
    ],
)
def test_the_chosen_answer_keeps_all_of_its_context_once(record, context):
    assert packed([record], train_on="chosen").shown() == [context + "assistant: «good¶»\n"]


@pytest.mark.parametrize(
    ("more", "options", "answer", "notes"),
    [
        ({"rejected": "Go away."}, {"train_on": "chosen"}, "Hi there!", []),
        ({}, {"train_on": "chosen"}, "Hi there!", []),
        ({"rejected": "Hi, go away."}, {"train_on": "chosen"}, " there!", ["prompt-repeated"]),
        ({"rejected": "Hi, go away."}, {"completion_field": "chosen"}, "Hi there!", []),
    ],
)
def test_an_answer_loses_the_words_of_its_prompt_only_if_both_answers_repeat_them(more, options, answer, notes):
    result = packed([{"prompt": "Hi", "chosen": "Hi there!", **more}], **options)
    assert result.shown() == [f"user: Hi¶\nassistant: «{answer}¶»\n"]
    assert list(result.stats.records_noted) == notes


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"prompt": [Q], "completion": json.dumps([A])}, "A¶"),
        ({"prompt": json.dumps([Q]), "completion": "A"}, "A¶"),
        ({"prompt": json.dumps([Q], indent=1), "completion": json.dumps([A], indent=1)}, "A¶"),
        ({"prompt": "Q", "completion": json.dumps([A])}, json.dumps([A]) + "¶"),
        (chat(Q, assistant("", refusal="No")), "No¶"),
        (chat(Q, assistant("", tool_call=CALL)), CALLED),
        (chat(Q, {"from": "function_call", "value": f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"}), CALLED),
        (
            chat(Q, {"from": "function_call", "value": f"<think>hm</think>\n{json.dumps(CALL)}"}),
            "<think>hm</think>" + CALLED,
        ),
    ],
)
def test_an_answer_is_found_where_it_was_stored(record, answer):
    result = packed([record])
    assert (result.shown(), result.stats.records_noted) == ([f"user: Q¶\nassistant: «{answer}»\n"], {})


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        *((chat(Q, A, label=label), "rating-not-applied") for label in (-1, "bad", [False], 0.2)),
        ({"prompt": "Q", "completion": "A", "input": "A passage."}, "field-unused"),
        ({"prompt": "Q", "completion": "A", "chosen": "good", "rejected": "bad"}, "field-unused"),
        (chat(Q, A, reasoning="Because."), "field-unused"),
        (chat(Q, A, system="One", system_prompt="Two"), "field-unused"),
        (chat(Q, assistant("A", refusal="No")), "field-unused"),
        (chat(Q, A, reasoning_effort="high"), "variable-unread"),
        (chat(SYSTEM | {"tools": [function("tide", "port")]}, Q, A), "text-lost"),
        (chat(Q, A, A), "answers-in-a-row"),
        ({"prompt": "Sum up: A passage.", "completion": "A", "input": "A passage."}, None),
    ],
)
def test_what_is_not_used_is_noted(record, kind):
    assert packed([record]).stats.records_noted == ({kind: 1} if kind else {})


def test_arguments_that_are_no_json_are_noted_where_they_are_trained():
    template = template_of("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}")
    result = packed([chat(Q, assistant("", tool_calls=[CALL | {"arguments": "{x"}]))], template)
    assert (result.shown(), result.stats.records_noted) == (["user: Q¶\nassistant: «{x¶»\n"], {"arguments-not-json": 1})


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (chat(Q, assistant("", function_calls="f(x=1)")), "template-omits-tool-call"),
        (chat(Q, assistant("", tool_calls=[{"name": "f", "argument": "x"}])), "missing-field"),
        (chat(Q, assistant("A", label=False)), "nothing-to-train"),
        (chat(Q, A, chosen=False, rejected=True), "rated-false"),
        ({"prompt": "Q", "completion": "bad", "chosen": "good", "rejected": "bad"}, "preference-pair"),
    ],
)
def test_what_cannot_be_trained_as_meant_is_left_out(record, reason):
    assert packed([chat(Q, A), record], on_error="skip").stats.records_dropped == {reason: 1}


def test_a_fault_in_chosen_names_the_field():
    with pytest.raises(stream.DataError, match=r"in 'chosen'.*ignore_fields='chosen'"):
        packed([chat(Q, A, chosen=["x"], rejected=["y"])])


@pytest.mark.parametrize("result", [{"name": "a.txt", "content": "hi", "size": 2}, [{"type": "file", "name": "a.txt"}]])
def test_a_tools_own_json_stays_whole(result):
    [text] = packed([chat(Q, CALLING, user([{"type": "tool_result", "content": result}]), A)]).shown()
    assert f"tool: {json.dumps(result)}¶" in text


def test_a_null_argument_stays_where_the_tool_takes_any():
    tool = function("f", "x")
    tool["parameters"]["additionalProperties"] = True
    calling = assistant("", tool_calls=[{"name": "f", "arguments": '{"y": null}'}])
    assert 'f {"y": null}' in packed([chat(Q, calling, tools=[wrapped(tool)])]).shown()[0]


def test_parquet_ratings_are_read_beside_an_empty_column_of_another_shape():
    pq.write_table(
        pa.Table.from_pylist([chat(Q, A, input_ids=None, label=each) for each in (True, False)]), "in.parquet"
    )
    assert packed("in.parquet").stats.records_dropped == {"rated-false": 1}


def test_inline_reasoning_is_looked_for_in_its_own_turn():
    template = template_of("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    same = assistant("<think>same</think>A")
    assert packed([chat(Q, same, Q, same)], template).stats.records_noted == {"earlier-reasoning-lost": 1}
