"""The `Chat` that a stage of the user's gets, however the turns were stored."""

import copy
import json
import subprocess
import sys

import pytest
from chat_kit import calling, dialogue, parsed, record_of
from hypothesis import given
from hypothesis import strategies as st

from stream import DataError, Reject


def read_chat(turns, tools=None, system=None, **options):
    return parsed(record_of(turns, tools, system=system), **options)


def test_sharegpt_turns_become_messages():
    turns = [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Oslo"}}'},
        {"from": "observation", "value": "wet"},
        {"role": "assistant", "content": "Yes."},
    ]
    before = copy.deepcopy(turns)
    chat = read_chat(turns, '[{"name": "weather"}]', "Be brief.")
    call = {"id": "Call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    assert chat.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "wet", "name": "weather", "tool_call_id": "Call00001"},
        {"role": "assistant", "content": "Yes."},
    ]
    assert chat.tools == [{"type": "function", "function": {"name": "weather"}}]
    assert turns == before


@pytest.mark.parametrize("tools", [None, "", " ", "[]", "null", []])
def test_empty_tools_are_none(tools):
    assert read_chat(dialogue("q"), tools).tools is None


def test_nulls_and_empty_calls_go_and_reasoning_gets_its_usual_names():
    turn = {"role": "assistant", "content": "a", "tool_calls": [], "name": None, "reasoning": "r"}
    reasoning = {"reasoning": "r", "reasoning_content": "r", "thinking": "r"}
    assert read_chat([turn]).messages == [{"role": "assistant", "content": "a", **reasoning}]


def test_a_lone_function_call_is_a_tool_call():
    turn = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}}
    assert read_chat([turn]).messages[0]["tool_calls"] == [
        {"id": "Call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
    ]


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        ("hello", "wrong-type"),
        ({"content": "a"}, "missing-field"),
        ({"role": "assistant", "content": None}, "missing-field"),
        ({"from": "gpt"}, "missing-field"),
        ({"role": ["user"], "content": "a"}, "unknown-role"),
        ({"from": "narrator", "value": "a"}, "unknown-role"),
        ({"role": "user", "content": True}, "wrong-type"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}, "non-text-content"),
        ({"role": "user", "content": "a", "extra": json.loads("[" * 101 + "]" * 101)}, "wrong-type"),
        ({"role": "assistant", "content": "a", "thinking": 1}, "wrong-type"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "missing-field"),
        (calling([1]), "wrong-type"),
        ({"from": "function_call", "value": "weather(Oslo)"}, "invalid-json"),
        ({"from": "function_call", "value": '{"name": "\\ud800"}'}, "invalid-json"),
        ({"from": "function_call", "value": "[" * 101 + "]" * 101}, "invalid-json"),
        ({"from": "function_call", "value": "[" * 100_000}, "invalid-json"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_turn_is_named(turn, reason):
    reject = read_chat([*dialogue("q"), turn])
    assert (reject.reason, reject.detail[:8]) == (reason, "turn 2: ")
    with pytest.raises(DataError, match="record 1: turn 2: "):
        read_chat([*dialogue("q"), turn], on_error="fail")


_WORDS = st.sampled_from(
    "role content from value tool_calls function function_call name arguments type text user assistant gpt".split()  # noqa: SIM905
)
_JSON = st.recursive(
    st.none() | st.integers() | _WORDS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner)
)


@given(st.fixed_dictionaries({"role": st.just("assistant")}, optional={"content": _JSON, "tool_calls": _JSON}) | _JSON)
def test_any_json_is_a_chat_or_a_bad_record(turn):
    chat = read_chat([turn])
    assert isinstance(chat, Reject) or read_chat([turn], normalize=str) == chat


def test_normalizing_changes_text_and_leaves_structure():
    question, answer = dialogue([{"type": "text", "text": "q"}] * 2), calling({"city": "oslo"}, "a", thinking="r")
    changed = parsed({"prompt": question, "completion": [answer]}, normalize=str.upper)
    expected = calling({"city": "oslo"}, "A", thinking="R", reasoning_content="R", reasoning="R")
    assert changed.messages == [*dialogue([{"type": "text", "text": "Q"}] * 2), expected]
    assert changed.prompt_turns == 1


def test_reading_imports_no_heavy_library():
    code = "import sys, stream.parsing.parser; print({'jinja2', 'numpy', 'tokenizers'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
