"""What makes rendering fast leaves no trace in the output, so these tests look inside."""

import datetime

import pytest
from chat_kit import dialogue, encode, model_in, record_of, shown
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stream.encoding.chat import planner
from stream.encoding.chat.jinja.sandbox import Sandbox
from stream.encoding.chat.jinja.template import Template


@pytest.mark.parametrize("value", [{"a": {"a": " x "}, "first": 1, "get": 2}, " a b ", ["a"], None, {}], ids=repr)
def test_inlined_look_ups_give_what_jinjas_own_sandbox_does(value):
    def outcome(environment, source):
        try:
            return environment.from_string(source).render(value=value)
        except Exception as error:
            return type(error), str(error)

    ends = [
        ".a",
        "['a']",
        ".a.a.strip()",
        ".b",
        ".b.c",
        ".b is defined",
        ".first",
        "['get']",
        ".get('a', 3)",
        ".items()",
    ]
    ends += [".split(' ', 1)", ".strip(value.a)", ".startswith(1)", ".a.get('a').replace('x', \"'\")", ".pop('a')"]
    sources = [f"{{{{ value{end} }}}}" for end in ends]
    sources += ["{% for v in value %}{{ loop.index0 }}{{ loop.last }}{{ loop['first'] }}{{ loop.a }}{% endfor %}"]
    for source in sources:
        assert outcome(Sandbox(datetime.date.today()), source) == outcome(ImmutableSandboxedEnvironment(), source)


def answers_trained(folder, conversations):
    results = encode(model_in(folder), list(map(record_of, conversations)))
    return [shown(result).count("<|im_end|>»") for result in results]


def test_the_layouts_of_long_conversations_are_kept_up_to_a_bound(tmp_path, monkeypatch):
    planned, plan = [], planner.Planner._in_runs
    monkeypatch.setattr(planner, "_MOST_PLANNED_TURNS", 500)
    monkeypatch.setattr(planner.Planner, "_in_runs", lambda *given: planned.append(len(given[1].turns)) or plan(*given))
    answers = [100, 100, 50, 100, 300, 300, 100]
    assert answers_trained(tmp_path, [dialogue(*["q", "a"] * count) for count in answers]) == answers
    assert [turns for turns in planned if turns > 2] == [200, 100, 600, 200]


@pytest.fixture
def rendered(monkeypatch):
    chats, run = [], Template._run
    monkeypatch.setattr(Template, "_run", lambda self, chat, *more: chats.append(chat) or run(self, chat, *more))
    return chats


def test_renderings_do_not_grow_in_number_with_the_turns(tmp_path, rendered):
    assert answers_trained(tmp_path, [dialogue(*["x"] * 2000)]) == [1000]
    assert sum(len(chat.messages) for chat in rendered) <= 4 * 2000


def test_each_further_conversation_of_an_outline_is_rendered_once(tmp_path, rendered):
    answers_trained(tmp_path, [dialogue("q", "a")])
    for_one = len(rendered)
    rendered.clear()
    answers_trained(tmp_path, [dialogue("q", str(number)) for number in range(51)])
    assert len(rendered) == for_one + 50
